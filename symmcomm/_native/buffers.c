/* Decides whether a call's tensors can go to the launches as they are. It knows no collective, only their schemas.
 * It never says what is wrong: Python then looks at them, and stages them or raises. */
#include "native.h"

static bool overlap(const Tensor *a, const Tensor *b) {
    return a->data < b->data + (uintptr_t)b->bytes && b->data < a->data + (uintptr_t)a->bytes;
}

static bool has_shape(const Schema *schema, int shape, const Tensor *tensor, const Tensor *piece, int world) {
    if (shape == SC_SHAPE_ROW)
        return piece->dimensions && tensor->dimensions == 1 && tensor->count == piece->shape[piece->dimensions - 1];
    if (shape == SC_SHAPE_ONE) return tensor->count == 1;
    int64_t pieces = shape == SC_SHAPE_WHOLE ? world : 1;
    if (schema->sizes_only) return tensor->count == piece->count * pieces;
    if (tensor->dimensions != piece->dimensions || (shape == SC_SHAPE_WHOLE && !piece->dimensions)) return false;
    for (int i = 0; i < piece->dimensions; ++i)
        if (shape == SC_SHAPE_COLUMN && i == piece->dimensions - 1 ? tensor->shape[i] != 1
                                                                   : tensor->shape[i] != piece->shape[i] * (i ? 1 : pieces))
            return false;
    return true;
}

static uintptr_t own_piece(const Schema *schema, const Tensor *tensors, int index, const Tensor *piece, int rank) {
    return tensors[index].data + (schema->shapes[index] == SC_SHAPE_WHOLE ? (uintptr_t)(rank * piece->bytes) : 0);
}

/* Whether a kernel can take these two of its buffers where they lie. */
static bool are_apart(const Schema *schema, const Tensor *tensors, int i, int j, const Tensor *piece, int rank) {
    if (!(schema->written[i] || schema->written[j]) || !overlap(&tensors[i], &tensors[j])) return true;
    if (own_piece(schema, tensors, i, piece, rank) != own_piece(schema, tensors, j, piece, rank)) return false;
    if (!schema->mixed) return true;
    bool pieces = schema->shapes[i] == SC_SHAPE_PIECE && schema->shapes[j] == SC_SHAPE_PIECE;
    return pieces && schema->written[i] != schema->written[j] && tensors[i].dtype == tensors[j].dtype;
}

bool add_results(const Schema *schema, PyObject *list) {
    for (int i = 0; i < schema->count && PyList_GET_SIZE(list) == schema->count; ++i) {
        if (schema->like[i] < 0 || PyList_GET_ITEM(list, i) != Py_None) continue;
        PyObject *model = PyList_GET_ITEM(list, schema->like[i]);
        PyObject *result = new_like(model == Py_None ? PyList_GET_ITEM(list, 0) : model);
        if (result) PyList_SetItem(list, i, result);
        else if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
        else return PyErr_Clear(), true; /* Python tries again, and tells the peers if it fails */
    }
    return true;
}

static bool match_batch(const Tensor *tensors, Py_ssize_t count, uint64_t *key) {
    for (Py_ssize_t i = 0; i < count; ++i) {
        *key = add_to_key(*key, (double)tensors[i].count);
        for (Py_ssize_t j = 0; j < i; ++j)
            if (overlap(&tensors[i], &tensors[j])) return false;
    }
    return count;
}

bool match_buffers(const Schema *schema, const Member *member, PyObject *const *objects, Py_ssize_t count,
                   Tensor *tensors, uint64_t *key) {
    if (schema->batched ? count > MAX_BUFFERS : count != schema->count) return false;
    for (Py_ssize_t i = 0; i < count; ++i) {
        if (i && objects[i] == objects[0]) tensors[i] = tensors[0];
        else if (schema->mixed && i && !schema->written[i] && objects[i] == Py_None) tensors[i] = (Tensor){.dtype = Py_None};
        else if (!read_tensor(objects[i], &tensors[i]) || tensors[i].device != member->device) return false;
        /* torch has one object for each dtype. */
        if (!i || schema->mixed) *key = add_to_key(*key, (double)(uintptr_t)tensors[i].dtype);
        else if (tensors[i].dtype != tensors[0].dtype) return false;
    }
    if (schema->batched) return match_batch(tensors, count, key);
    if (!count) return true;

    /* The first two are the source and the target, and one of them is a piece. */
    const Tensor *piece = &tensors[schema->shapes[0] != SC_SHAPE_PIECE];
    *key = add_to_key(*key, (double)piece->count);
    if (count == 2 && objects[0] == objects[1] && schema->shapes[0] == schema->shapes[1]) return true; /* in place */
    for (int i = 0; i < count; ++i) {
        if (objects[i] == Py_None) continue;
        if (!has_shape(schema, schema->shapes[i], &tensors[i], piece, member->world)) return false;
        if (schema->shapes[i] == SC_SHAPE_ROW) *key = add_to_key(*key, (double)tensors[i].count);
        for (int j = 0; j < i; ++j)
            if (!are_apart(schema, tensors, i, j, piece, member->rank)) return false;
    }
    return true;
}
