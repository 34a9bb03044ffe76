/* The backend's one fast path. It hands a call from torch.distributed straight to the table of the tensors' device.
 * In Python these few steps take as long as two launches. c10d/methods.py has the subclass that does all the rest. */
#include "native.h"

typedef struct {
    PyObject_HEAD
    PyObject *code; /* of the collective's schema */
    PyObject *read_options, *registers_works;
    int in_place;
} Method;

enum { BACKEND, FIRST, SECOND };  /* a method's arguments; the last is always the options */
enum { HOW, ASYNC_OP, TIMEOUT };  /* the options, once they are read */
enum { CALLS, DEFERRED };         /* the backend's `_fast_path`, unless that is None */

static PyObject *fast_path_name;

static PyObject *only_item(PyObject *argument) {
    return PyList_Check(argument) && PyList_GET_SIZE(argument) == 1 ? PyList_GET_ITEM(argument, 0) : argument;
}

/* Lists the buffers in a collective's order. A method has no tensors, a list of them, or an output and an input. */
static PyObject *list_buffers(const Method *self, PyObject *args) {
    Py_ssize_t count = PyTuple_GET_SIZE(args) - 2;
    if (!count) return PyTuple_New(0);
    PyObject *first = PyTuple_GET_ITEM(args, FIRST), *source = count == 2 ? PyTuple_GET_ITEM(args, SECOND) : first;
    return count == 2 || self->in_place ? PyTuple_Pack(2, only_item(source), only_item(first)) : PySequence_Tuple(first);
}

/* Returns what the table does: None if it declines, and else True or a work. */
static PyObject *try_table(const Method *self, PyObject *fast_path, PyObject *buffers, PyObject *options) {
    int device = -1;
    if (fast_path == Py_None || Py_SIZE(PyTuple_GET_ITEM(fast_path, DEFERRED))) Py_RETURN_NONE;
    if (PyTuple_GET_ITEM(options, TIMEOUT) != Py_None) Py_RETURN_NONE;
    if (PyTuple_GET_SIZE(buffers) && !read_device(PyTuple_GET_ITEM(buffers, 0), &device)) Py_RETURN_NONE;
    PyObject *key = PyLong_FromLong(device), *async_op = PyTuple_GET_ITEM(options, ASYNC_OP);
    PyObject *calls = key ? PyDict_GetItemWithError(PyTuple_GET_ITEM(fast_path, CALLS), key) : NULL; /* never removed */
    Py_XDECREF(key);
    if (!calls) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *arguments[] = {self->code, PyTuple_GET_ITEM(options, HOW), async_op, buffers};
    return PyObject_Vectorcall(PyTuple_GET_ITEM(calls, async_op == Py_True), arguments, Py_ARRAY_LENGTH(arguments), NULL);
}

static PyObject *method_run(Method *self, PyObject *args) {
    Py_ssize_t given = PyTuple_GET_SIZE(args);
    if (given < 2 || given > 4) return PyErr_Format(PyExc_TypeError, "expected a backend, its tensors and options");
    PyObject *fast_path = PyObject_GetAttr(PyTuple_GET_ITEM(args, BACKEND), fast_path_name);
    PyObject *buffers = fast_path ? list_buffers(self, args) : NULL;
    PyObject *options = buffers ? PyObject_CallOneArg(self->read_options, PyTuple_GET_ITEM(args, given - 1)) : NULL;
    PyObject *done = options ? try_table(self, fast_path, buffers, options) : NULL;
    PyObject *needs_work = done == Py_True ? PyObject_CallNoArgs(self->registers_works) : Py_XNewRef(done ? Py_True : NULL);
    PyObject *answer = NULL;
    if (needs_work == Py_False) answer = Py_NewRef(Py_None);
    else if (needs_work) answer = PyObject_CallMethod((PyObject *)self, "finish", "OOOO", done, buffers, options, args);
    Py_XDECREF(needs_work);
    Py_XDECREF(done);
    Py_XDECREF(options);
    Py_XDECREF(buffers);
    Py_XDECREF(fast_path);
    return answer;
}

static PyObject *method_call(Method *self, PyObject *args, PyObject *keywords) {
    if (keywords && PyDict_GET_SIZE(keywords)) return PyErr_Format(PyExc_TypeError, "a backend takes no keyword arguments");
    if (is_eager() && !is_profiling()) return method_run(self, args);
    return PyObject_CallMethod((PyObject *)self, "show", "(O)", args);
}

static PyObject *method_bind(PyObject *self, PyObject *backend, PyObject *Py_UNUSED(type)) {
    return backend && backend != Py_None ? PyMethod_New(self, backend) : Py_NewRef(self);
}

static int method_init(Method *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    if (!fast_path_name && !(fast_path_name = PyUnicode_InternFromString("_fast_path"))) return -1;
    if (!PyArg_ParseTuple(args, "OOOp", &self->code, &self->read_options, &self->registers_works, &self->in_place)) return -1;
    Py_INCREF(args); /* for good, as the backend's class keeps its methods */
    return 0;
}

static PyMethodDef methods[] = {{"run", (PyCFunction)method_run, METH_VARARGS, NULL}, {0}};

PyTypeObject BackendMethodType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.BackendMethod",
    .tp_basicsize = sizeof(Method),
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)method_init,
    .tp_call = (ternaryfunc)method_call,
    .tp_descr_get = method_bind,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = methods,
};
