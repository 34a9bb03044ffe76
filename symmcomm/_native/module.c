/* symmcomm._C: the parts of a call that are too slow, or impossible, in Python. _C.pyi describes them. */
#include "native.h"

#include <stdatomic.h>

_Atomic uint64_t *word_in(const Py_buffer *memory, Py_ssize_t offset) {
    if (offset >= 0 && offset % 8 == 0 && offset + 8 <= memory->len) return (_Atomic uint64_t *)((char *)memory->buf + offset);
    PyErr_Format(PyExc_ValueError, "there is no word at offset %zd", offset);
    return NULL;
}

static PyObject *compare_and_swap(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer memory;
    Py_ssize_t offset;
    unsigned long long expected, desired;
    if (!PyArg_ParseTuple(args, "w*nKK", &memory, &offset, &expected, &desired)) return NULL;
    _Atomic uint64_t *word = word_in(&memory, offset);
    uint64_t found = expected;
    if (word) atomic_compare_exchange_strong(word, &found, desired);
    PyBuffer_Release(&memory);
    return word ? PyLong_FromUnsignedLongLong(found) : NULL;
}

static PyMethodDef functions[] = {{"compare_and_swap", compare_and_swap, METH_VARARGS, NULL}, {0}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "symmcomm._C", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__C(void) {
    PyObject *module = PyModule_Create(&definition);
    PyTypeObject *types[] = {&ArenaType, &BackendMethodType, &CallTableType, &ClockType, &CpuEngineType,
                             &EventType, &GraphsType, &LauncherType, &LaunchesType};
    for (size_t i = 0; module && i < Py_ARRAY_LENGTH(types); ++i)
        if (PyModule_AddType(module, types[i]) < 0) Py_CLEAR(module);
    if (module && (PyModule_AddFunctions(module, torch_functions) || PyModule_AddFunctions(module, cpu_functions) ||
                   PyModule_AddFunctions(module, arena_functions) || PyModule_AddFunctions(module, clock_functions) ||
                   PyModule_AddFunctions(module, arrival_functions) || PyModule_AddIntMacro(module, SUSPENDED)))
        Py_CLEAR(module);
    return module;
}
