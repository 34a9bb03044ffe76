/* A prepared call, the tally that counts it, and the bounded cache that holds it by value. */
#include "native.h"

#include <string.h>

static PyMemberDef tally_members[] = {
    {"calls", T_ULONGLONG, offsetof(Tally, calls), READONLY, NULL},
    {"bytes", T_ULONGLONG, offsetof(Tally, bytes), READONLY, NULL},
    {0},
};

PyTypeObject TallyType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Tally",
    .tp_basicsize = sizeof(Tally),
    .tp_new = PyType_GenericNew,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_members = tally_members,
};

static PyObject *prepared_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *launches, *tally;
    unsigned long long bytes;
    if (!PyArg_ParseTuple(args, "OO!K", &launches, &TallyType, &tally, &bytes)) return NULL;
    if (launches != Py_None && Py_TYPE(launches) != &LaunchesType)
        return PyErr_Format(PyExc_TypeError, "expected Launches or None");
    Prepared *self = (Prepared *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->launches = launches == Py_None ? NULL : (Launches *)Py_NewRef(launches);
    self->tally = (Tally *)Py_NewRef(tally);
    self->bytes = bytes;
    return (PyObject *)self;
}

static void prepared_free(Prepared *self) {
    Py_XDECREF(self->launches);
    Py_DECREF(self->tally);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef prepared_members[] = {{"complete", T_BOOL, offsetof(Prepared, complete), 0, NULL}, {0}};

PyTypeObject PreparedType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Prepared",
    .tp_basicsize = sizeof(Prepared),
    .tp_new = prepared_new,
    .tp_dealloc = (destructor)prepared_free,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_members = prepared_members,
};

static Prepared **set_for(Cache *cache, const Key *key) {
    uint64_t mixed = ((uint64_t)key->count + (key->codes << 36) + key->detail + (uintptr_t)key->dtype) * 0x9E3779B97F4A7C15u;
    /* One multiplication would crowd sizes of some strides into few sets. */
    return cache->sets[(mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9u >> (64 - SET_BITS)];
}

static bool same(const Key *a, const Key *b) {
    return a->count == b->count && a->codes == b->codes && a->dtype == b->dtype && a->detail == b->detail;
}

/* The way that holds the key, or else the first empty one, or else the last. */
static int way_for(Prepared *const *set, const Key *key) {
    int way = 0;
    while (way < WAYS - 1 && set[way] && !same(&set[way]->key, key)) ++way;
    return way;
}

static void put_first(Prepared **set, int way, Prepared *prepared) {
    for (; way; --way) set[way] = set[way - 1];
    set[0] = prepared;
}

Prepared *cache_find(Cache *cache, const Key *key) {
    Prepared **set = set_for(cache, key);
    int way = way_for(set, key);
    Prepared *found = set[way];
    if (!found || !same(&found->key, key)) return NULL;
    put_first(set, way, found);
    return found;
}

void cache_add(Cache *cache, Prepared *prepared) {
    Prepared **set = set_for(cache, &prepared->key);
    int way = way_for(set, &prepared->key);
    Prepared *evicted = set[way];
    put_first(set, way, (Prepared *)Py_NewRef(prepared));
    Py_XDECREF(evicted);
}

void cache_clear(Cache *cache) {
    for (int set = 0; set < 1 << SET_BITS; ++set)
        for (int way = 0; way < WAYS; ++way) Py_CLEAR(cache->sets[set][way]);
}

PyObject *cache_list(const Cache *cache) {
    PyObject *list = PyList_New(0);
    for (int set = 0; set < 1 << SET_BITS; ++set)
        for (int way = 0; list && way < WAYS && cache->sets[set][way]; ++way)
            if (PyList_Append(list, (PyObject *)cache->sets[set][way])) Py_CLEAR(list);
    return list;
}
