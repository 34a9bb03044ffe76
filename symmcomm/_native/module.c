/* symmcomm._C: the parts of a call that are too slow, or impossible, in Python. _C.pyi describes them. */
#include "native.h"

#include <stdatomic.h>

static PyObject *compare_and_swap(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address, expected, desired;
    if (!PyArg_ParseTuple(args, "KKK", &address, &expected, &desired)) return NULL;
    uint64_t found = expected;
    atomic_compare_exchange_strong((_Atomic uint64_t *)(uintptr_t)address, &found, desired);
    return PyLong_FromUnsignedLongLong(found);
}

static PyMethodDef functions[] = {
    {"compare_and_swap", compare_and_swap, METH_VARARGS, NULL},
    {"segment_bytes", segment_bytes, METH_VARARGS, NULL},
    {"use_tensor_types", use_tensor_types, METH_VARARGS, NULL},
    {"vector_path", vector_path, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "symmcomm._C", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__C(void) {
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&PreparedType, &ShortcutType, &CpuEngineType, &LauncherType};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); ++i)
        if (PyModule_AddType(module, types[i]) < 0) Py_CLEAR(module);
    return module;
}
