/* The one launcher, for kernels of both languages. It runs a call's launches on PyTorch's current stream, after
 * the communicator's last call, whichever stream that was on. */
#include "driver.h"

enum {
    CLUSTER_DIMENSION = 4,
    PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    MEMORY_SYNCHRONISATION_DOMAIN = 10,
    REMOTE_DOMAIN = 1,
    /* Triton takes each word as a parameter and appends a few null pointers. CUDA takes them as one struct. */
    PARAMETERS = SC_ARGUMENT_COUNT + 16,
    MAX_WORDS = SC_ARGUMENT_COUNT + 3 * SC_MAX_SEGMENTS,
};

/* One launch, as Python packs it: this head, the argument words, and then a word for each relocation. */
typedef struct {
    void *function;
    uint64_t blocks, cluster, threads, shared_bytes, word_count, relocation_count;
    uint64_t words[];
} Launch;

/* Adds a buffer's address to an argument word. */
typedef struct {
    uint32_t word, buffer;
} Relocation;

typedef struct {
    Launches base;
    size_t size; /* in words */
    uint64_t packed[]; /* one Launch after the other */
} GpuLaunches;

static int start(const Launcher *launcher, const Launch *launch, const uintptr_t *addresses, WaitOptions options, void *stream) {
    uint64_t words[MAX_WORDS];
    void *parameters[PARAMETERS];
    memset(words, 0, PARAMETERS * sizeof *words);
    memcpy(words, launch->words, launch->word_count * sizeof *words);
    const Relocation *relocations = (const Relocation *)(launch->words + launch->word_count);
    for (unsigned i = 0; i < launch->relocation_count; ++i) words[relocations[i].word] += addresses[relocations[i].buffer];
    words[SC_ARG_TIMEOUT_NS] = options.timeout_ns;
    for (int i = 0; i < PARAMETERS; ++i) parameters[i] = &words[i];
    LaunchAttribute attributes[3];
    unsigned count = 0;
    if (launcher->dependent_launch) { /* both came with sm_90 */
        attributes[count++] = (LaunchAttribute){PROGRAMMATIC_STREAM_SERIALIZATION, {.allowed = 1}};
        /* As in NCCL, so that a kernel beside ours does not wait for our writes over the links, nor we for its writes. */
        attributes[count++] = (LaunchAttribute){MEMORY_SYNCHRONISATION_DOMAIN, {.domain = REMOTE_DOMAIN}};
    }
    if (launch->cluster > 1) attributes[count++] = (LaunchAttribute){CLUSTER_DIMENSION, {.cluster = {launch->cluster, 1, 1}}};
    LaunchConfig config = {{launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, stream, attributes, count};
    return driver.launch(&config, launch->function, parameters, NULL);
}

static int start_all(const GpuLaunches *launches, const uintptr_t *addresses, WaitOptions options, void *stream) {
    int error = 0;
    for (const uint64_t *at = launches->packed; !error && at < launches->packed + launches->size;) {
        const Launch *launch = (const Launch *)at;
        error = start((Launcher *)launches->base.engine, launch, addresses, options, stream);
        at = launch->words + launch->word_count + launch->relocation_count;
    }
    return error;
}

/* Runs any `launches` after the last call, and makes their end the last call's. */
static int extend(Launcher *self, const GpuLaunches *launches, const uintptr_t *addresses, WaitOptions options) {
    void *stream;
    if (!read_stream(self, &stream)) return RAISED;
    int error;
    /* A launch blocks while the device's queue is full, and the watchdog must be able to run then. */
    Py_BEGIN_ALLOW_THREADS
    bool pushed;
    uint64_t capture = 0;
    if (!(error = enter_context(self->context, &pushed))) error = capture_of(stream, &capture);
    End *last = capture ? &self->last_captured : &self->last;
    if (!error && !last->event) error = driver.create_event(&last->event, EVENT_DISABLE_TIMING);
    else if (!error && last->stream != stream && last->capture == capture) error = driver.wait_for_event(stream, last->event, 0);
    if (!error && last->capture != capture) add_graph(self->graphs, stream);
    if (!error && launches) error = start_all(launches, addresses, options, stream);
    if (!error && !(error = driver.record_event(last->event, stream))) last->stream = stream, last->capture = capture;
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    return error;
}

static int run(Launches *base, const uintptr_t *addresses, WaitOptions options) {
    return extend((Launcher *)base->engine, (GpuLaunches *)base, addresses, options);
}

static PyObject *launcher_prepare(PyObject *self, PyObject *args) {
    const char *packed;
    Py_ssize_t size, buffers;
    if (!PyArg_ParseTuple(args, "y#n", &packed, &size, &buffers)) return NULL;
    GpuLaunches *launches = (GpuLaunches *)launches_new(self, sizeof *launches + (size_t)size, buffers);
    if (!launches) return NULL;
    launches->base.run = run;
    launches->base.is_short = true;
    launches->size = (size_t)size / sizeof(uint64_t);
    memcpy(launches->packed, packed, (size_t)size);
    return (PyObject *)launches;
}

static PyObject *launcher_run_on(Launcher *self, PyObject *args) {
    GpuLaunches *launches;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "O!K", &LaunchesType, &launches, &stream)) return NULL;
    if (launches->base.engine != (PyObject *)self || launches->base.buffers)
        return PyErr_Format(PyExc_ValueError, "only this launcher's launches with no buffers can run out of order");
    int error;
    Py_BEGIN_ALLOW_THREADS
    bool pushed;
    if (!(error = enter_context(self->context, &pushed)))
        error = start_all(launches, NULL, (WaitOptions){0}, (void *)(uintptr_t)stream);
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(error);
}

static PyObject *launcher_extend(Launcher *self, PyObject *Py_UNUSED(unused)) {
    int error = extend(self, NULL, NULL, (WaitOptions){0});
    return error == RAISED ? NULL : PyLong_FromLong(error);
}

static PyObject *launcher_capture(Launcher *self, PyObject *Py_UNUSED(unused)) {
    void *stream;
    if (!read_stream(self, &stream)) return NULL;
    bool pushed = false;
    uint64_t capture = 0;
    int error = stream ? enter_context(self->context, &pushed) : 0;
    if (!error) error = capture_of(stream, &capture);
    leave_context(pushed);
    return error ? PyErr_Format(PyExc_RuntimeError, "cuStreamGetCaptureInfo returned CUDA error %d", error)
                 : PyLong_FromUnsignedLongLong(capture);
}

static PyObject *launcher_query(Launcher *self, PyObject *args) {
    unsigned long long stream = 0;
    int status = 0;
    if (!PyArg_ParseTuple(args, "|K", &stream)) return NULL;
    void *handle = stream ? (void *)(uintptr_t)stream : self->last.event;
    Py_BEGIN_ALLOW_THREADS
    if (handle) status = query(self->context, stream ? driver.query_stream : driver.query_event, handle);
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(status);
}

static PyObject *launcher_release(Launcher *self, PyObject *Py_UNUSED(unused)) {
    if (self->last.event) driver.destroy_event(self->last.event);
    if (self->last_captured.event) driver.destroy_event(self->last_captured.event);
    self->last = self->last_captured = (End){0};
    self->is_released = true;
    for (Spares *each = self->spares; each < self->spares + Py_ARRAY_LENGTH(self->spares); ++each)
        while (each->count) driver.destroy_event(each->handles[--each->count]);
    Py_RETURN_NONE;
}

/* It makes no call of the driver, since this may be a forked child. */
static void launcher_free(Launcher *self) {
    Py_XDECREF(self->error);
    Py_XDECREF(self->current_stream);
    Py_XDECREF(self->graphs);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long context;
    PyObject *current_stream, *error;
    int dependent_launch;
    if (!PyArg_ParseTuple(args, "KOOp", &context, &current_stream, &error, &dependent_launch) || !open_driver()) return NULL;
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->context = (void *)(uintptr_t)context;
    self->current_stream = Py_NewRef(current_stream);
    self->error = Py_NewRef(error);
    self->dependent_launch = dependent_launch;
    if (!(self->graphs = PyObject_CallNoArgs((PyObject *)&GraphsType))) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"prepare", launcher_prepare, METH_VARARGS, NULL},
    {"run_on", (PyCFunction)launcher_run_on, METH_VARARGS, NULL},
    {"extend", (PyCFunction)launcher_extend, METH_NOARGS, NULL},
    {"event", FASTCALL(launcher_event), NULL},
    {"divert", FASTCALL(launcher_divert), NULL},
    {"capture", (PyCFunction)launcher_capture, METH_NOARGS, NULL},
    {"query", (PyCFunction)launcher_query, METH_VARARGS, NULL},
    {"release", (PyCFunction)launcher_release, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"last_capture", T_ULONGLONG, offsetof(Launcher, last_captured.capture), READONLY, NULL},
    {"graphs", T_OBJECT_EX, offsetof(Launcher, graphs), READONLY, NULL},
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
