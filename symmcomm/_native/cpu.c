/* Binds the CPU engine: gives up the GIL when a call turns out long, and lets Ctrl-C end a wait. */
#include "native.h"

#include "engine.h"

typedef struct {
    PyObject_HEAD
    sc_engine *engine;
} CpuEngine;

typedef struct {
    Prepared base;
    sc_call call;
} PreparedCall;

typedef struct {
    sc_host base;
    PyThreadState *released;
} Host;

static void will_block(sc_host *base) {
    Host *host = (Host *)base;
    if (!host->released) host->released = PyEval_SaveThread();
}

static void take_gil(Host *host) {
    if (host->released) PyEval_RestoreThread(host->released);
    host->released = NULL;
}

static bool interrupted(sc_host *base) {
    take_gil((Host *)base);
    bool raised = PyErr_CheckSignals() < 0;
    will_block(base);
    return raised;
}

static sc_engine *open_engine(PyObject *self) {
    sc_engine *engine = ((CpuEngine *)self)->engine;
    if (!engine) PyErr_SetString(PyExc_RuntimeError, "the CPU engine is closed");
    return engine;
}

static int run(Prepared *prepared, uintptr_t source, uintptr_t target, void *Py_UNUSED(stream)) {
    sc_engine *engine = open_engine(prepared->engine);
    if (!engine) return -1;
    Host host = {{will_block, interrupted}, NULL};
    int fault = sc_run(engine, &((PreparedCall *)prepared)->call, (const void *)source, (void *)target, &host.base);
    take_gil(&host);
    return fault && PyErr_Occurred() ? -1 : fault;
}

static PyObject *engine_prepare(PyObject *self, PyObject *args) {
    unsigned long long signature, count;
    sc_call call = {0};
    if (!PyArg_ParseTuple(args, "KKiiii", &signature, &count, &call.collective, &call.algorithm, &call.dtype, &call.op))
        return NULL;
    call.signature = signature;
    call.count = count;
    PreparedCall *prepared = (PreparedCall *)prepared_new(self, sizeof *prepared);
    if (!prepared) return NULL;
    prepared->base.run = run;
    prepared->call = call;
    return (PyObject *)prepared;
}

static PyObject *engine_set_timeout(PyObject *self, PyObject *args) {
    unsigned long long timeout_ns;
    sc_engine *engine = open_engine(self);
    if (!engine || !PyArg_ParseTuple(args, "K", &timeout_ns)) return NULL;
    sc_set_timeout(engine, timeout_ns);
    Py_RETURN_NONE;
}

static void release_engine(CpuEngine *self) {
    if (self->engine) sc_close(self->engine);
    self->engine = NULL;
}

static PyObject *engine_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    release_engine((CpuEngine *)self);
    Py_RETURN_NONE;
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int rank;
    PyObject *addresses;
    unsigned long long bytes, control;
    if (!PyArg_ParseTuple(args, "iO!KK", &rank, &PyList_Type, &addresses, &bytes, &control)) return NULL;
    Py_ssize_t world = PyList_GET_SIZE(addresses);
    if (world > SC_MAX_CPU_RANKS || rank < 0 || rank >= world)
        return PyErr_Format(PyExc_ValueError, "the CPU engine cannot be rank %d of %zd", rank, world);
    void *segments[SC_MAX_CPU_RANKS];
    for (Py_ssize_t i = 0; i < world; ++i) segments[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(addresses, i));
    CpuEngine *self = PyErr_Occurred() ? NULL : (CpuEngine *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->engine = sc_open(rank, (int)world, segments, bytes, (void *)(uintptr_t)control);
    if (self->engine) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void engine_free(PyObject *self) {
    release_engine((CpuEngine *)self);
    Py_TYPE(self)->tp_free(self);
}

PyObject *segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int world;
    unsigned long long workspace_bytes;
    if (!PyArg_ParseTuple(args, "iK", &world, &workspace_bytes)) return NULL;
    return PyLong_FromSize_t(sc_segment_bytes(world, workspace_bytes));
}

PyObject *vector_path(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyUnicode_FromString(sc_vector_path());
}

static PyMethodDef methods[] = {
    {"prepare", engine_prepare, METH_VARARGS, NULL},
    {"set_timeout", engine_set_timeout, METH_VARARGS, NULL},
    {"close", engine_close, METH_NOARGS, NULL},
    {0},
};

PyTypeObject CpuEngineType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.CpuEngine",
    .tp_basicsize = sizeof(CpuEngine),
    .tp_new = engine_new,
    .tp_dealloc = engine_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = methods,
};
