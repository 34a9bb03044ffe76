/* Reads tensors, options and the thread's tracing state without linking against torch. Through Python, each of those
 * reads would cost a tenth of a call.
 *
 * Most comes from libtorch's stable C interface. The rest leans on private layouts, so _torch/native.py tests all of
 * it at import, and leaves it switched off unless every answer is right. */
#include "native.h"

#include <dlfcn.h>

enum { CPU = 0, CUDA = 1, STRIDED = 0, SCALAR_TYPES = 256 }; /* as c10 numbers them */

/* The object of a torch.Tensor starts with its at::Tensor, which is one pointer. */
typedef struct {
    PyObject_HEAD
    void *implementation;
} TensorObject;

typedef int32_t (*Getter)(const void *tensor, void *value); /* returns 0 for success */

static struct {
    bool on;
    PyObject *tensor_type, *parameter_type, *empty_like;
    PyObject *profiler, *enabled;    /* that module's variables, and the name of the one that says if it runs */
    unsigned long long tracing_keys; /* as the bits of a key set */
    void *library;
    Getter device_type, device_index, layout, dtype, stored, offset, dimensions, shape, count, contiguous, data;
    bool (*is_neg)(const void *tensor), (*is_conj)(const void *tensor);
    size_t (*element_bytes)(int32_t dtype);
    struct {
        PyObject *object;
        int64_t bytes;
    } dtypes[SCALAR_TYPES]; /* filled as they are met */
} torch;

/* A thread-local whose first word is the dispatch keys that the thread has turned on. */
static const char LOCAL_KEYS[] = "_ZN3c104impl26raw_local_dispatch_key_setE";
static _Thread_local const uint64_t *local_keys;

static PyObject *bind_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    const struct {
        void *address;
        const char *name;
    } symbols[] = {
        {&torch.device_type, "aoti_torch_get_device_type"},
        {&torch.device_index, "aoti_torch_get_device_index"},
        {&torch.layout, "aoti_torch_get_layout"},
        {&torch.dtype, "aoti_torch_get_dtype"},
        {&torch.stored, "aoti_torch_get_storage_size"},
        {&torch.offset, "aoti_torch_get_storage_offset"},
        {&torch.dimensions, "aoti_torch_get_dim"},
        {&torch.shape, "aoti_torch_get_sizes"},
        {&torch.count, "aoti_torch_get_numel"},
        {&torch.contiguous, "aoti_torch_is_contiguous"},
        {&torch.data, "aoti_torch_get_data_ptr"},
        {&torch.element_bytes, "aoti_torch_dtype_element_size"},
        {&torch.is_neg, "_ZN2at6native6is_negERKNS_6TensorE"},
        {&torch.is_conj, "_ZN2at6native7is_conjERKNS_6TensorE"},
        {&local_keys, LOCAL_KEYS},
    };
    torch.on = false;
    if (!PyTuple_GET_SIZE(args)) Py_RETURN_NONE;
    TensorObject *sample;
    unsigned long long implementation;
    if (!PyArg_ParseTuple(args, "OKOOKO!U", &sample, &implementation, &torch.parameter_type, &torch.empty_like,
                          &torch.tracing_keys, &PyDict_Type, &torch.profiler, &torch.enabled))
        return NULL;
    if ((uintptr_t)sample->implementation != implementation)
        return PyErr_Format(PyExc_RuntimeError, "its tensors have another layout");
    if (!(torch.library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD)))
        return PyErr_Format(PyExc_RuntimeError, "libtorch_cpu.so is not loaded");
    for (size_t i = 0; i < Py_ARRAY_LENGTH(symbols); ++i)
        if (!(*(void **)symbols[i].address = dlsym(torch.library, symbols[i].name)))
            return PyErr_Format(PyExc_RuntimeError, "it lacks %s", symbols[i].name);
    Py_INCREF(args); /* for good, with all that it holds */
    torch.tensor_type = (PyObject *)Py_TYPE(sample);
    torch.on = true;
    Py_RETURN_NONE;
}

inline __attribute__((always_inline)) bool read_device(PyObject *object, int *device) {
    PyObject *type = (PyObject *)Py_TYPE(object); /* any other subclass may be a wrapper */
    if (!torch.on || (type != torch.tensor_type && type != torch.parameter_type)) return false;
    const void *handle = &((TensorObject *)object)->implementation;
    int32_t kind;
    *device = -1;
    return !torch.device_type(handle, &kind) && (kind == CPU || (kind == CUDA && !torch.device_index(handle, device)));
}

bool read_tensor(PyObject *object, Tensor *tensor) {
    const void *handle = &((TensorObject *)object)->implementation;
    int32_t layout, dtype;
    int64_t stored, offset;
    bool contiguous;
    /* In this order, since libtorch logs each question that a tensor cannot answer. */
    if (!read_device(object, &tensor->device) || torch.layout(handle, &layout) ||
        layout != STRIDED || torch.contiguous(handle, &contiguous) || !contiguous || torch.stored(handle, &stored) ||
        torch.shape(handle, &tensor->shape) || torch.dimensions(handle, &tensor->dimensions) ||
        torch.count(handle, &tensor->count) || torch.offset(handle, &offset) || torch.dtype(handle, &dtype) ||
        torch.data(handle, &tensor->data))
        return false;
    __auto_type known = &torch.dtypes[(uint8_t)dtype];
    if (!known->object) {
        known->bytes = (int64_t)torch.element_bytes(dtype);
        if (!(known->object = PyObject_GetAttrString(object, "dtype"))) return PyErr_Clear(), false;
    }
    int64_t element = known->bytes;
    tensor->dtype = known->object;
    tensor->bytes = tensor->count * element;
    if (!tensor->count) return true;
    bool backed = offset * element + tensor->bytes <= stored && tensor->data != (uintptr_t)(offset * element);
    return backed && !(tensor->data & (uintptr_t)(element - 1)) && !torch.is_neg(handle) && !torch.is_conj(handle);
}

static bool is_tracing(void) {
    if (!local_keys) local_keys = dlsym(torch.library, LOCAL_KEYS);
    return *local_keys & torch.tracing_keys;
}

bool is_eager(void) { return torch.on && !is_tracing(); }

PyObject *new_like(PyObject *model) {
    Tensor found;
    return is_eager() && read_tensor(model, &found) ? PyObject_CallOneArg(torch.empty_like, model) : NULL;
}

bool is_profiling(void) { return PyDict_GetItemWithError(torch.profiler, torch.enabled) == Py_True; }

static PyObject *python_read_tensor(PyObject *Py_UNUSED(module), PyObject *object) {
    Tensor found;
    if (!read_tensor(object, &found)) Py_RETURN_NONE;
    return Py_BuildValue("OKLLi", found.dtype, (unsigned long long)found.data, (long long)found.bytes,
                         (long long)(found.dimensions ? found.shape[found.dimensions - 1] : 0), found.device);
}

static PyObject *python_is_tracing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(is_tracing());
}

/* pybind11's object starts with the address of its value. This is the start of c10d::AllreduceOptions. */
typedef struct {
    PyObject_HEAD
    const struct {
        void *table;
        uint64_t references;
        uint8_t op;
        void *factor;
        int64_t timeout_ms;
        uint8_t async_op;
    } *value;
} OptionsObject;

static long digest(PyObject *object) {
    const OptionsObject *options = (OptionsObject *)object;
    return options->value->timeout_ms == -1 ? options->value->op * 2 + options->value->async_op : -1;
}

static PyObject *digest_options(PyObject *Py_UNUSED(module), PyObject *object) { return PyLong_FromLong(digest(object)); }

static PyObject *look_up_options(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    enum { TYPE, KNOWN, OTHERWISE, OPTIONS };
    if (given != OPTIONS + 1 || !PyTuple_Check(args[KNOWN]))
        return PyErr_Format(PyExc_TypeError, "expected a type, a tuple, a function and options");
    Py_ssize_t count = PyTuple_GET_SIZE(args[KNOWN]);
    long index = count && (PyObject *)Py_TYPE(args[OPTIONS]) == args[TYPE] ? digest(args[OPTIONS]) : -1;
    PyObject *known = index >= 0 && index < count ? PyTuple_GET_ITEM(args[KNOWN], index) : Py_None;
    return known == Py_None ? PyObject_CallOneArg(args[OTHERWISE], args[OPTIONS]) : Py_NewRef(known);
}

PyMethodDef torch_functions[] = {
    {"bind_torch", bind_torch, METH_VARARGS, NULL},
    {"read_tensor", python_read_tensor, METH_O, NULL},
    {"is_tracing", python_is_tracing, METH_NOARGS, NULL},
    {"digest_options", digest_options, METH_O, NULL},
    {"look_up_options", FASTCALL(look_up_options), NULL},
    {0},
};
