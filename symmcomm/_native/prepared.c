/* The Python face of a prepared call. */
#include "native.h"

Prepared *prepared_new(PyObject *engine, size_t size) {
    Prepared *prepared = PyObject_Calloc(1, size);
    if (!prepared) return (Prepared *)PyErr_NoMemory();
    PyObject_Init((PyObject *)prepared, &PreparedType);
    prepared->engine = Py_NewRef(engine);
    return prepared;
}

static void prepared_free(PyObject *self) {
    Py_DECREF(((Prepared *)self)->engine);
    PyObject_Free(self);
}

static PyObject *prepared_run(PyObject *self, PyObject *args) {
    unsigned long long source, target, stream = 0;
    if (!PyArg_ParseTuple(args, "KK|K", &source, &target, &stream)) return NULL;
    Prepared *prepared = (Prepared *)self;
    int status = prepared->run(prepared, source, target, (void *)(uintptr_t)stream);
    return status < 0 ? NULL : PyLong_FromLong(status);
}

static PyMethodDef methods[] = {{"run", prepared_run, METH_VARARGS, NULL}, {0}};

PyTypeObject PreparedType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Prepared",
    .tp_basicsize = sizeof(Prepared),
    .tp_dealloc = prepared_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = methods,
};
