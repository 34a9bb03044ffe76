/* Repeats an all-reduce that Python has already checked, dispatched and prepared, with no Python in between.
 * It decides nothing: whatever it has not seen, or finds unusual, it declines and leaves to Python.
 * It also holds the lock that keeps one communicator's calls in order. */
#include "native.h"

#include <stdatomic.h>
#include <string.h>
#include <structmember.h>

enum { SLOT_BITS = 10, ALGORITHMS = SC_PUSH_TWO_SHOT + 1 };

typedef struct {
    int64_t count;
    uint32_t dtype;
    int counter;
    PyObject *op, *algorithm; /* compared by identity, and so kept alive */
    Prepared *prepared;
} Slot;

typedef struct {
    PyObject_HEAD
    PyThread_type_lock lock;
    char paused;
    int32_t device_type, device_index;
    const _Atomic uint64_t *abort, *faults;
    unsigned long long calls[ALGORITHMS], bytes[ALGORITHMS];
    Slot slots[1 << SLOT_BITS];
} Shortcut;

static Slot *slot_for(Shortcut *self, const Dense *tensor, PyObject *op, PyObject *algorithm) {
    uint64_t key = (uint64_t)tensor->count + ((uint64_t)tensor->dtype << 40) + (uintptr_t)op * 3 + (uintptr_t)algorithm;
    return &self->slots[key * 0x9E3779B97F4A7C15u >> (64 - SLOT_BITS)];
}

static void fill_slot(Slot *slot, Slot content) {
    Slot old = *slot;
    *slot = content;
    Py_XDECREF(old.op);
    Py_XDECREF(old.algorithm);
    Py_XDECREF(old.prepared);
}

static bool on_device(const Shortcut *self, const Dense *tensor) {
    return tensor->device_type == self->device_type && tensor->device_index == self->device_index;
}

static bool fits_as_output(const Dense *source, const Dense *target) {
    uintptr_t bytes = (uintptr_t)source->count * (uintptr_t)source->element_bytes;
    if (source->data != target->data && source->data < target->data + bytes && target->data < source->data + bytes)
        return false;
    if (source->dtype != target->dtype || source->dimensions != target->dimensions) return false;
    for (int i = 0; i < source->dimensions; ++i)
        if (source->shape[i] != target->shape[i]) return false;
    return true;
}

static bool healthy(const Shortcut *self) {
    uint64_t trouble = atomic_load_explicit(self->abort, memory_order_relaxed);
    for (int fault = 1; fault < SC_FAULT_POISONED; ++fault)
        trouble |= atomic_load_explicit(self->faults + fault, memory_order_relaxed);
    return !trouble;
}

static PyObject *shortcut_all_reduce(Shortcut *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "expected tensor, op, out and algorithm");
    PyObject *op = args[1], *out = args[2], *algorithm = args[3];
    Dense source, target;
    if (self->paused || !dense_tensor(args[0], &source) || !on_device(self, &source)) Py_RETURN_NONE;
    target.data = source.data;
    if (out != Py_None && !(dense_tensor(out, &target) && on_device(self, &target) && fits_as_output(&source, &target)))
        Py_RETURN_NONE;
    const Slot *slot = slot_for(self, &source, op, algorithm);
    if (slot->count != source.count || slot->dtype != source.dtype || slot->op != op || slot->algorithm != algorithm)
        Py_RETURN_NONE;
    Prepared *prepared = slot->prepared;
    void *stream = NULL;
    if (prepared->ready && !(current_stream(&source, &stream) && prepared->ready(prepared, stream))) Py_RETURN_NONE;
    if (!healthy(self) || !PyThread_acquire_lock(self->lock, NOWAIT_LOCK)) Py_RETURN_NONE;
    self->calls[slot->counter] += 1;
    self->bytes[slot->counter] += (unsigned long long)(source.count * source.element_bytes);
    Py_INCREF(prepared);
    int status = prepared->run(prepared, source.data, target.data, stream);
    Py_DECREF(prepared);
    PyThread_release_lock(self->lock);
    return status < 0 ? NULL : PyLong_FromLong(status);
}

static PyObject *shortcut_remember(Shortcut *self, PyObject *args) {
    PyObject *object, *op, *algorithm, *prepared;
    unsigned char counter;
    if (!PyArg_ParseTuple(args, "OOOO!b", &object, &op, &algorithm, &PreparedType, &prepared, &counter)) return NULL;
    if (counter >= ALGORITHMS) return PyErr_Format(PyExc_ValueError, "no algorithm has code %d", counter);
    Dense tensor;
    if (dense_tensor(object, &tensor))
        fill_slot(slot_for(self, &tensor, op, algorithm), (Slot){tensor.count, tensor.dtype, counter, Py_NewRef(op),
                                                                 Py_NewRef(algorithm), (Prepared *)Py_NewRef(prepared)});
    Py_RETURN_NONE;
}

static PyObject *shortcut_counts(Shortcut *self, PyObject *Py_UNUSED(unused)) {
    PyObject *counts = PyList_New(ALGORITHMS);
    for (int i = 0; counts && i < ALGORITHMS; ++i) {
        PyObject *pair = Py_BuildValue("KK", self->calls[i], self->bytes[i]);
        if (pair) PyList_SET_ITEM(counts, i, pair);
        else Py_CLEAR(counts);
    }
    return counts;
}

static PyObject *shortcut_acquire(Shortcut *self, PyObject *args) {
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds)) return NULL;
    bool acquired = PyThread_acquire_lock(self->lock, NOWAIT_LOCK);
    if (!acquired) {
        Py_BEGIN_ALLOW_THREADS
        acquired = PyThread_acquire_lock_timed(self->lock, (PY_TIMEOUT_T)(seconds * 1e6), 0) == PY_LOCK_ACQUIRED;
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(acquired);
}

static PyObject *shortcut_release(Shortcut *self, PyObject *Py_UNUSED(unused)) {
    PyThread_release_lock(self->lock);
    Py_RETURN_NONE;
}

static PyObject *shortcut_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int cuda_index;
    unsigned long long abort, faults;
    if (!PyArg_ParseTuple(args, "iKK", &cuda_index, &abort, &faults)) return NULL;
    Shortcut *self = (Shortcut *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->device_type = cuda_index < 0 ? DEVICE_CPU : DEVICE_CUDA;
    self->device_index = cuda_index < 0 ? 0 : cuda_index;
    self->abort = (const _Atomic uint64_t *)(uintptr_t)abort;
    self->faults = (const _Atomic uint64_t *)(uintptr_t)faults;
    self->lock = PyThread_allocate_lock();
    if (self->lock) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void shortcut_free(Shortcut *self) {
    for (size_t i = 0; i < Py_ARRAY_LENGTH(self->slots); ++i) fill_slot(&self->slots[i], (Slot){0});
    if (self->lock) PyThread_free_lock(self->lock);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"all_reduce", (PyCFunction)(void (*)(void))shortcut_all_reduce, METH_FASTCALL, NULL},
    {"remember", (PyCFunction)shortcut_remember, METH_VARARGS, NULL},
    {"counts", (PyCFunction)shortcut_counts, METH_NOARGS, NULL},
    {"acquire", (PyCFunction)shortcut_acquire, METH_VARARGS, NULL},
    {"release", (PyCFunction)shortcut_release, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {{"paused", T_BOOL, offsetof(Shortcut, paused), 0, NULL}, {0}};

PyTypeObject ShortcutType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Shortcut",
    .tp_basicsize = sizeof(Shortcut),
    .tp_new = shortcut_new,
    .tp_dealloc = (destructor)shortcut_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = methods,
    .tp_members = members,
};
