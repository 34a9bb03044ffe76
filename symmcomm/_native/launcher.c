/* The one launcher, for kernels of both languages. The driver is opened at run time, so the
 * extension builds and loads without CUDA. The structs restate the driver's CUlaunchConfig ABI. */
#include "native.h"

#include <dlfcn.h>
#include <string.h>
#include <structmember.h>

enum {
    PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    /* Triton takes each word as a parameter and appends a few null pointers. CUDA takes them as one struct. */
    PARAMETERS = SC_ARGUMENT_COUNT + 16,
    MAX_WORDS = SC_ARGUMENT_COUNT + 3 * SC_MAX_SEGMENTS,
};

typedef struct {
    int id;
    union {
        int allowed;
        uint64_t words[8];
    } value;
} LaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    LaunchAttribute *attributes;
    unsigned attribute_count;
} LaunchConfig;

typedef struct {
    PyObject_HEAD
    int (*launch)(const LaunchConfig *, void *function, void **parameters, void **extra);
    int (*is_capturing)(void *stream, int *status);
    int (*get_context)(void **);
    int (*push_context)(void *);
    int (*pop_context)(void **);
    void *context;
    int dependent_launch;
    long long stream; /* of the last eager call, or -1 */
} Launcher;

typedef struct {
    Prepared base;
    void *function;
    unsigned blocks, threads, shared_bytes;
    size_t word_count;
    uint64_t words[];
} PreparedLaunch;

/* Makes the launcher's context current. Sets `*pushed` if the caller must pop it. */
static int enter_context(const Launcher *launcher, bool *pushed) {
    void *current = NULL;
    int error = launcher->get_context(&current);
    if (error || current == launcher->context) return error;
    error = launcher->push_context(launcher->context);
    *pushed = !error;
    return error;
}

static void leave_context(const Launcher *launcher, bool pushed) {
    void *popped;
    if (pushed) launcher->pop_context(&popped);
}

/* A change of stream needs an event, and a capture must be noted: Python does both. */
static bool ready(Prepared *prepared, void *stream) {
    const Launcher *launcher = (Launcher *)prepared->engine;
    if ((long long)(uintptr_t)stream != launcher->stream) return false;
    int capturing = 0;
    /* The default stream cannot be captured. */
    return !stream || (!launcher->is_capturing(stream, &capturing) && !capturing);
}

static int run(Prepared *base, uintptr_t source, uintptr_t target, void *stream) {
    const PreparedLaunch *prepared = (PreparedLaunch *)base;
    const Launcher *launcher = (Launcher *)base->engine;
    uint64_t words[MAX_WORDS];
    void *parameters[PARAMETERS];
    memcpy(words, prepared->words, prepared->word_count * sizeof *words);
    words[SC_ARG_SOURCE] += source;
    words[SC_ARG_TARGET] += target;
    words[SC_ARG_RESULT] += target;
    for (int i = 0; i < PARAMETERS; ++i) parameters[i] = &words[i];
    LaunchAttribute attribute = {PROGRAMMATIC_STREAM_SERIALIZATION, {.allowed = 1}};
    LaunchConfig config = {
        {prepared->blocks, 1, 1}, {prepared->threads, 1, 1}, prepared->shared_bytes, stream, &attribute,
        (unsigned)launcher->dependent_launch,
    };
    int error;
    /* A launch blocks while the device's queue is full, and the watchdog must be able to run then. */
    Py_BEGIN_ALLOW_THREADS
    bool pushed = false;
    error = enter_context(launcher, &pushed);
    if (!error) error = launcher->launch(&config, prepared->function, parameters, NULL);
    leave_context(launcher, pushed);
    Py_END_ALLOW_THREADS
    return error;
}

static PyObject *launcher_prepare(PyObject *self, PyObject *args) {
    unsigned long long function;
    unsigned blocks, threads, shared_bytes;
    const char *words;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "KIIIy#", &function, &blocks, &threads, &shared_bytes, &words, &bytes)) return NULL;
    size_t count = (size_t)bytes / sizeof(uint64_t);
    if (bytes % sizeof(uint64_t) || count > MAX_WORDS)
        return PyErr_Format(PyExc_ValueError, "%zd bytes are not a kernel's arguments", bytes);
    count = Py_MAX(count, (size_t)PARAMETERS);
    PreparedLaunch *prepared = (PreparedLaunch *)prepared_new(self, sizeof *prepared + count * sizeof(uint64_t));
    if (!prepared) return NULL;
    prepared->base.ready = ready;
    prepared->base.run = run;
    prepared->function = (void *)(uintptr_t)function;
    prepared->blocks = blocks;
    prepared->threads = threads;
    prepared->shared_bytes = shared_bytes;
    prepared->word_count = count;
    memcpy(prepared->words, words, (size_t)bytes);
    return (PyObject *)prepared;
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long context;
    int dependent_launch;
    if (!PyArg_ParseTuple(args, "Kp", &context, &dependent_launch)) return NULL;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return PyErr_Format(PyExc_OSError, "cannot open the CUDA driver: %s", dlerror());
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->launch = dlsym(driver, "cuLaunchKernelEx");
    self->is_capturing = dlsym(driver, "cuStreamIsCapturing");
    self->get_context = dlsym(driver, "cuCtxGetCurrent");
    self->push_context = dlsym(driver, "cuCtxPushCurrent_v2");
    self->pop_context = dlsym(driver, "cuCtxPopCurrent_v2");
    self->context = (void *)(uintptr_t)context;
    self->dependent_launch = dependent_launch;
    self->stream = -1;
    if (self->launch && self->is_capturing && self->get_context && self->push_context && self->pop_context)
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Format(PyExc_OSError, "the CUDA driver has no cuLaunchKernelEx; one for CUDA 12 or later is needed");
}

static PyMethodDef methods[] = {{"prepare", launcher_prepare, METH_VARARGS, NULL}, {0}};
static PyMemberDef members[] = {{"stream", T_LONGLONG, offsetof(Launcher, stream), 0, NULL}, {0}};

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_new = launcher_new,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = methods,
    .tp_members = members,
};
