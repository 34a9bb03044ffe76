/* The one launcher, for kernels of both languages. It runs a call's launches on PyTorch's current stream, after
 * the communicator's last call, whichever stream that was on. */
#include "driver.h"

#include <string.h>

enum {
    PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    /* Triton takes each word as a parameter and appends a few null pointers. CUDA takes them as one struct. */
    PARAMETERS = SC_ARGUMENT_COUNT + 16,
    MAX_WORDS = SC_ARGUMENT_COUNT + 3 * SC_MAX_SEGMENTS,
};

typedef struct {
    PyObject_HEAD
    void *context;
    int device;
    int dependent_launch;
    /* The ends of the last eager call and the last captured one. The stream itself would not do for them: by the
     * next call it may hold long work that has nothing to do with us. */
    Event *last, *last_captured;
} Launcher;

/* Adds a buffer's address to a word. */
typedef struct {
    uint8_t word, buffer;
} Patch;

typedef struct {
    size_t size; /* with its words and patches */
    void *function;
    unsigned blocks, threads, shared_bytes;
    unsigned word_count, patch_count;
    uint64_t words[];
} Launch;

typedef struct {
    Launches base;
    size_t size;
    uint64_t packed[]; /* one Launch after the other */
} GpuLaunches;

static int start(const Launcher *launcher, const Launch *launch, const uintptr_t *addresses, Terms terms, void *stream) {
    uint64_t words[MAX_WORDS];
    void *parameters[PARAMETERS];
    memcpy(words, launch->words, launch->word_count * sizeof *words);
    const Patch *patches = (const Patch *)(launch->words + launch->word_count);
    for (unsigned i = 0; i < launch->patch_count; ++i) words[patches[i].word] += addresses[patches[i].buffer];
    words[SC_ARG_TIMEOUT_NS] = terms.timeout_ns;
    for (int i = 0; i < PARAMETERS; ++i) parameters[i] = &words[i];
    LaunchAttribute attribute = {PROGRAMMATIC_STREAM_SERIALIZATION, {.allowed = 1}};
    LaunchConfig config = {
        {launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, stream, &attribute,
        (unsigned)launcher->dependent_launch,
    };
    return driver.launch(&config, launch->function, parameters, NULL);
}

static int start_all(const GpuLaunches *launches, const uintptr_t *addresses, Terms terms, void *stream) {
    int error = 0;
    for (size_t at = 0; !error && at < launches->size;) {
        const Launch *launch = (const Launch *)((const char *)launches->packed + at);
        error = start((Launcher *)launches->base.engine, launch, addresses, terms, stream);
        at += launch->size;
    }
    return error;
}

/* Runs any `launches` after the last call, and makes their end the last call's. */
static int extend(Launcher *self, const GpuLaunches *launches, const uintptr_t *addresses, Terms terms, Event **end) {
    void *stream;
    if (!current_stream(self->device, &stream)) return RAISED;
    bool pushed;
    uint64_t capture = 0;
    int error = enter_context(self->context, &pushed);
    if (!error) error = capture_of(stream, &capture);
    Event **last = capture ? &self->last_captured : &self->last, *before = *last;
    /* An event that a Work holds must keep its meaning. */
    Event *after = before && Py_REFCNT(before) == 1 ? (Event *)Py_NewRef(before) : event_new(self->context, self->device);
    if (!after) error = RAISED;
    if (!error) {
        Py_XINCREF(before);
        /* A launch blocks while the device's queue is full, and the watchdog must be able to run then. */
        Py_BEGIN_ALLOW_THREADS
        if (before && before->stream != stream && before->capture == capture)
            error = driver.wait_for_event(stream, before->handle, 0);
        if (!error && launches) error = start_all(launches, addresses, terms, stream);
        if (!error) error = event_record(after, stream, capture);
        Py_END_ALLOW_THREADS
        Py_XDECREF(before);
    }
    leave_context(pushed);
    if (!error) Py_XSETREF(*last, (Event *)Py_NewRef(after));
    if (!error && end) *end = after;
    else Py_XDECREF(after);
    return error;
}

static int run(Launches *base, const uintptr_t *addresses, Terms terms) {
    return extend((Launcher *)base->engine, (GpuLaunches *)base, addresses, terms, NULL);
}

/* With no `launch`, it only works out the size. */
static size_t pack(PyObject *description, Launches *owner, Launch *launch) {
    unsigned long long function;
    Launch head;
    const char *words, *patches;
    Py_ssize_t word_bytes, patch_bytes;
    if (!PyArg_ParseTuple(description, "KIIIy#y#", &function, &head.blocks, &head.threads, &head.shared_bytes, &words,
                          &word_bytes, &patches, &patch_bytes))
        return 0;
    if ((size_t)word_bytes > MAX_WORDS * sizeof(uint64_t))
        return (size_t)PyErr_Format(PyExc_ValueError, "%zd bytes are not a kernel's arguments", word_bytes);
    head.function = (void *)(uintptr_t)function;
    head.word_count = (unsigned)Py_MAX((size_t)word_bytes / sizeof(uint64_t), (size_t)PARAMETERS);
    head.patch_count = (unsigned)((size_t)patch_bytes / sizeof(Patch));
    head.size = sizeof head + (head.word_count + (size_t)patch_bytes / sizeof(uint64_t) + 1) * sizeof(uint64_t);
    if (!launch) return head.size;
    *launch = head;
    memcpy(launch->words, words, (size_t)word_bytes);
    Patch *copied = memcpy(launch->words + head.word_count, patches, (size_t)patch_bytes);
    for (unsigned i = 0; i < head.patch_count; ++i) {
        if (copied[i].word >= head.word_count) return (size_t)PyErr_Format(PyExc_ValueError, "a patch lies beyond the words");
        if (!use_buffer(owner, copied[i].buffer)) return 0;
    }
    return head.size;
}

static PyObject *launcher_prepare(PyObject *self, PyObject *args) {
    PyObject *descriptions;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &descriptions)) return NULL;
    size_t total = 0, size;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(descriptions); ++i, total += size)
        if (!(size = pack(PyList_GET_ITEM(descriptions, i), NULL, NULL))) return NULL;
    GpuLaunches *launches = (GpuLaunches *)launches_new(self, sizeof *launches + total);
    if (!launches) return NULL;
    launches->base.run = run;
    launches->base.brief = true;
    for (Py_ssize_t i = 0; launches->size < total; ++i, launches->size += size) {
        Launch *launch = (Launch *)((char *)launches->packed + launches->size);
        if (!(size = pack(PyList_GET_ITEM(descriptions, i), &launches->base, launch))) {
            Py_DECREF(launches);
            return NULL;
        }
    }
    return (PyObject *)launches;
}

static PyObject *launcher_run_aside(Launcher *self, PyObject *args) {
    GpuLaunches *launches;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "O!K", &LaunchesType, &launches, &stream)) return NULL;
    if (launches->base.engine != (PyObject *)self || launches->base.buffers)
        return PyErr_Format(PyExc_ValueError, "only this launcher's launches with no buffers can run aside");
    int error;
    Py_BEGIN_ALLOW_THREADS
    bool pushed;
    if (!(error = enter_context(self->context, &pushed))) error = start_all(launches, NULL, (Terms){0}, (void *)(uintptr_t)stream);
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(error);
}

static PyObject *launcher_mark(Launcher *self, PyObject *Py_UNUSED(unused)) {
    Event *end = NULL;
    int error = extend(self, NULL, NULL, (Terms){0}, &end);
    return error == RAISED ? NULL : error ? PyLong_FromLong(error) : (PyObject *)end;
}

static PyObject *launcher_here(Launcher *self, PyObject *Py_UNUSED(unused)) {
    void *stream;
    Event *event = current_stream(self->device, &stream) ? event_new(self->context, self->device) : NULL;
    if (!event) return NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS
    bool pushed;
    if (!(error = enter_context(self->context, &pushed))) error = event_record(event, stream, 0);
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    if (!error) return (PyObject *)event;
    Py_DECREF(event);
    return PyLong_FromLong(error);
}

static PyObject *launcher_query(Launcher *self, PyObject *stream) {
    void *handle = PyLong_AsVoidPtr(stream);
    if (PyErr_Occurred()) return NULL;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = query(self->context, driver.query_stream, handle);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(status);
}

static PyObject *launcher_release(Launcher *self, PyObject *Py_UNUSED(unused)) {
    Py_CLEAR(self->last);
    Py_CLEAR(self->last_captured);
    Py_RETURN_NONE;
}

static void launcher_free(Launcher *self) {
    Py_XDECREF(self->last);
    Py_XDECREF(self->last_captured);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long context;
    int device, dependent_launch;
    if (!PyArg_ParseTuple(args, "Kip", &context, &device, &dependent_launch) || !open_driver()) return NULL;
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->context = (void *)(uintptr_t)context;
    self->device = device;
    self->dependent_launch = dependent_launch;
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"prepare", launcher_prepare, METH_VARARGS, NULL},
    {"run_aside", (PyCFunction)launcher_run_aside, METH_VARARGS, NULL},
    {"mark", (PyCFunction)launcher_mark, METH_NOARGS, NULL},
    {"here", (PyCFunction)launcher_here, METH_NOARGS, NULL},
    {"query", (PyCFunction)launcher_query, METH_O, NULL},
    {"release", (PyCFunction)launcher_release, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"last", T_OBJECT, offsetof(Launcher, last), READONLY, NULL},
    {"last_captured", T_OBJECT, offsetof(Launcher, last_captured), READONLY, NULL},
    {0},
};

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_new = launcher_new,
    .tp_dealloc = (destructor)launcher_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = methods,
    .tp_members = members,
};
