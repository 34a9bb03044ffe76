/* Reads a tensor through DLPack's exchange API, which needs no linking against torch.
 * The structs restate the part of DLPack 1.x's ABI that is used here. */
#include "native.h"

#include <string.h>

typedef struct {
    void *data;
    int32_t device_type, device_index;
    int32_t dimensions;
    struct {
        uint8_t code, bits;
        uint16_t lanes;
    } dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Described;

typedef struct {
    uint32_t major, minor;
    void *previous_version, *allocate, *export_owned, *import_owned;
    int (*describe)(void *object, Described *described);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} Exchange;

static const Exchange *exchange; /* NULL where torch has none, and then every call takes the Python path */
static PyTypeObject *tensor_type, *parameter_type;

PyObject *use_tensor_types(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensor, *parameter, *capsule;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyType_Type, &tensor, &PyType_Type, &parameter, &capsule)) return NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const Exchange *offered = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (offered->major == 1 && offered->describe) {
            exchange = offered;
            tensor_type = (PyTypeObject *)Py_NewRef(tensor);
            parameter_type = (PyTypeObject *)Py_NewRef(parameter);
        }
    }
    return PyBool_FromLong(exchange != NULL);
}

bool dense_tensor(PyObject *object, Dense *dense) {
    /* Other subclasses may be wrappers with no memory of their own. */
    if (Py_TYPE(object) != tensor_type && Py_TYPE(object) != parameter_type) return false;
    Described described;
    if (exchange->describe(object, &described)) {
        PyErr_Clear();
        return false;
    }
    int64_t count = 1;
    for (int i = described.dimensions - 1; i >= 0; --i) {
        if (described.strides && described.shape[i] != 1 && described.strides[i] != count) return false;
        count *= described.shape[i];
    }
    *dense = (Dense){
        .data = (uintptr_t)described.data + described.byte_offset,
        .count = count,
        .shape = described.shape,
        .dimensions = described.dimensions,
        .element_bytes = described.dtype.bits / 8,
        .device_type = described.device_type,
        .device_index = described.device_type == DEVICE_CPU ? 0 : described.device_index,
    };
    memcpy(&dense->dtype, &described.dtype, sizeof dense->dtype);
    return described.data && count && !(dense->data & (uintptr_t)(dense->element_bytes - 1));
}

bool current_stream(const Dense *dense, void **stream) {
    if (!exchange->current_stream(dense->device_type, dense->device_index, stream)) return true;
    PyErr_Clear();
    return false;
}
