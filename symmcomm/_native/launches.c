/* The Python face of an engine's launches. */
#include "native.h"

Launches *launches_new(PyObject *engine, size_t size) {
    Launches *launches = PyObject_Calloc(1, size);
    if (!launches) return (Launches *)PyErr_NoMemory();
    PyObject_Init((PyObject *)launches, &LaunchesType);
    launches->engine = Py_NewRef(engine);
    return launches;
}

static void launches_free(PyObject *self) {
    Py_DECREF(((Launches *)self)->engine);
    PyObject_Free(self);
}

bool use_buffer(Launches *launches, Py_ssize_t index) {
    if (index < 0 || index >= MAX_BUFFERS) {
        PyErr_Format(PyExc_ValueError, "a call has no buffer %zd", index);
        return false;
    }
    launches->buffers = Py_MAX(launches->buffers, index + 1);
    return true;
}

bool addresses_for(const Launches *launches, PyObject *tensors, uintptr_t *addresses) {
    Py_ssize_t count = read_addresses(tensors, addresses);
    if (count >= 0 && count < launches->buffers)
        PyErr_Format(PyExc_TypeError, "these launches take %zd buffers, not %zd", launches->buffers, count);
    return count >= launches->buffers;
}

static PyObject *launches_run(Launches *self, PyObject *args) {
    PyObject *tensors;
    unsigned long long timeout_ns = 0;
    uintptr_t addresses[MAX_BUFFERS];
    if (!PyArg_ParseTuple(args, "O|K", &tensors, &timeout_ns) || !addresses_for(self, tensors, addresses)) return NULL;
    int status = self->run(self, addresses, (Terms){.timeout_ns = timeout_ns});
    return status == RAISED ? NULL : PyLong_FromLong(status);
}

static PyMethodDef methods[] = {{"run", (PyCFunction)launches_run, METH_VARARGS, NULL}, {0}};

PyTypeObject LaunchesType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Launches",
    .tp_basicsize = sizeof(Launches),
    .tp_dealloc = launches_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = methods,
};
