/* The rings in which ranks write when they came to each forwarded call. _health/arrivals.py says what for.
 *
 * A ring starts with the last call's number. Each word after it holds a call's time in microseconds, above the low
 * bits of that call's number. Only its own rank writes a ring. */
#include "native.h"

#include <stdatomic.h>

enum { TAGS = 1 << SC_ARRIVAL_TAG_BITS };

typedef struct {
    _Atomic uint64_t *last, *word; /* the ring's first word, and the call's */
} Place;

/* Finds a call's place in a rank's ring for a channel. Returns false, with an exception set, if there is none. */
static bool find_place(const Py_buffer *control, long world, long rank, long channel, uint64_t number, Place *place) {
    if (world > SC_MAX_CPU_RANKS || rank < 0 || rank >= world || channel < 0 || channel >= world) {
        PyErr_Format(PyExc_ValueError, "rank %ld of %ld has no channel %ld", rank, world, channel);
        return false;
    }
    Py_ssize_t words = channel == rank ? 1 + SC_ARRIVALS_IN_RING : (SC_ARRIVALS_BYTES - SC_ARRIVALS_SENDS) / 8 / world;
    Py_ssize_t start = SC_CONTROL_RECORDS + world * SC_RECORD_BYTES + rank * SC_ARRIVALS_BYTES;
    start += channel == rank ? SC_ARRIVALS_COLLECTIVES : SC_ARRIVALS_SENDS + 8 * words * channel;
    place->last = word_in(control, start);
    place->word = place->last ? word_in(control, start + 8 * (1 + (Py_ssize_t)(number % (uint64_t)(words - 1)))) : NULL;
    return place->word;
}

static PyObject *write_arrival(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer control;
    long world, rank, channel;
    unsigned long long number, time_ns;
    if (!PyArg_ParseTuple(args, "w*lllKK", &control, &world, &rank, &channel, &number, &time_ns)) return NULL;
    Place place;
    bool found = find_place(&control, world, rank, channel, number, &place);
    if (found) {
        atomic_store_explicit(place.word, time_ns / 1000 * TAGS + number % TAGS, memory_order_relaxed);
        atomic_store_explicit(place.last, number, memory_order_release);
    }
    PyBuffer_Release(&control);
    return found ? Py_NewRef(Py_None) : NULL;
}

static PyObject *find_last(const Py_buffer *control, long world, PyObject *ranks, long channel, uint64_t number) {
    long last = -1;
    unsigned long long last_ns = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(ranks); ++i) {
        long rank = PyLong_AsLong(PyTuple_GET_ITEM(ranks, i));
        Place place;
        if (!find_place(control, world, rank, channel < 0 ? rank : channel, number, &place)) return NULL;
        if (atomic_load_explicit(place.last, memory_order_acquire) < number) Py_RETURN_NONE;
        uint64_t word = atomic_load_explicit(place.word, memory_order_relaxed);
        /* With another tag, a later call has overwritten it. */
        if (word % TAGS == number % TAGS && word / TAGS * 1000 > last_ns) last = rank, last_ns = word / TAGS * 1000;
    }
    return Py_BuildValue("lK", last, last_ns);
}

static PyObject *last_arrival(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer control;
    long world, channel;
    PyObject *ranks;
    unsigned long long number;
    if (!PyArg_ParseTuple(args, "y*lO!lK", &control, &world, &PyTuple_Type, &ranks, &channel, &number)) return NULL;
    PyObject *answer = find_last(&control, world, ranks, channel, number);
    PyBuffer_Release(&control);
    return answer;
}

PyMethodDef arrival_functions[] = {
    {"write_arrival", write_arrival, METH_VARARGS, NULL},
    {"last_arrival", last_arrival, METH_VARARGS, NULL},
    {0},
};
