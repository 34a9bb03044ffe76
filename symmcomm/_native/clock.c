/* The clock by which GPU kernels time their waits: a word of host memory that a thread advances.
 *
 * A GPU runs on while its process is stopped, so by its own timer a suspended job would blame a healthy peer.
 * The thread is not Python's, since a deadline must pass even while something holds the GIL. */
#include "native.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

enum { TICK_NS = SC_CLOCK_STEP_NS / 4, SECOND_NS = 1000000000 };

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    _Atomic uint64_t *word;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pid_t process; /* that has the thread, or 0 */
    bool stopping;
} Clock;

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND_NS + (uint64_t)now.tv_nsec;
}

static void *tick(void *argument) {
    Clock *self = argument;
    pthread_mutex_lock(&self->mutex);
    for (uint64_t before = now_ns(), now; !self->stopping; before = now) {
        struct timespec until = {(time_t)((before + TICK_NS) / SECOND_NS), (long)((before + TICK_NS) % SECOND_NS)};
        pthread_cond_timedwait(&self->wake, &self->mutex, &until);
        now = now_ns();
        atomic_fetch_add_explicit(self->word, Py_MIN(now - before, SC_CLOCK_STEP_NS), memory_order_relaxed);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

static int start(Clock *self) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self->wake, &monotonic);
    pthread_mutex_init(&self->mutex, NULL);
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&self->thread, NULL, tick, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) self->process = getpid();
    return error;
}

static void clock_free(Clock *self) {
    if (self->process == getpid()) {
        pthread_mutex_lock(&self->mutex);
        self->stopping = true;
        pthread_cond_signal(&self->wake);
        pthread_mutex_unlock(&self->mutex);
        pthread_join(self->thread, NULL);
    }
    PyBuffer_Release(&self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *clock_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Clock *self = (Clock *)type->tp_alloc(type, 0);
    Py_ssize_t offset;
    if (self && PyArg_ParseTuple(args, "w*n", &self->memory, &offset) && (self->word = word_in(&self->memory, offset))) {
        atomic_store(self->word, 1); /* a wait takes 0 for "not read yet" */
        if (!(errno = start(self))) return (PyObject *)self;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_XDECREF(self);
    return NULL;
}

PyTypeObject ClockType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Clock",
    .tp_basicsize = sizeof(Clock),
    .tp_new = clock_new,
    .tp_dealloc = (destructor)clock_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
};
