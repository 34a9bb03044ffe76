/* Events on PyTorch's current stream. One of PyTorch's own costs several times as much as the call that it follows. */
#include "driver.h"

enum { MOST_SPARE = 256, NOT_READY = 600 };

/* Makes the events of one device. It keeps those that are done with, since making one costs more than recording it. */
typedef struct {
    PyObject_HEAD
    void *context;
    PyObject *current_stream; /* a function that returns its handle */
    PyObject *error;          /* makes an exception from a driver function's name and its CUresult */
    unsigned flags;
    int spare_count, most_spare;
    void *spare[MOST_SPARE];
} Events;

typedef struct {
    PyObject_HEAD
    Events *events;
    void *handle;
    uint64_t capture; /* in which it was recorded, or 0 */
} Event;

static PyObject *raise_error(const Events *events, const char *function, int code) {
    PyObject *error = PyObject_CallFunction(events->error, "si", function, code);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

static PyObject *events_record(Events *self, PyObject *Py_UNUSED(unused)) {
    void *stream;
    Event *event = read_stream(self->current_stream, &stream) ? PyObject_New(Event, &EventType) : NULL;
    if (!event) return NULL;
    event->events = (Events *)Py_NewRef(self);
    event->handle = self->spare_count ? self->spare[--self->spare_count] : NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS /* like a launch, it blocks while the device's queue is full */
    bool pushed;
    if (!(error = enter_context(self->context, &pushed))) error = capture_of(stream, &event->capture);
    if (!error && !event->handle) error = driver.create_event(&event->handle, self->flags);
    if (!error) error = driver.record_event(event->handle, stream);
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    if (!error) return (PyObject *)event;
    Py_DECREF(event);
    return raise_error(self, "cuEventRecord", error);
}

/* Has the current stream wait. If it `forks`, the stream enters the event's capture; otherwise none is crossed. */
static PyObject *wait_for(const Event *self, bool forks) {
    void *stream;
    if (!read_stream(self->events->current_stream, &stream)) return NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS
    bool pushed;
    uint64_t capture = self->capture;
    if (!(error = enter_context(self->events->context, &pushed)) && !forks) error = capture_of(stream, &capture);
    if (!error && capture == self->capture) error = driver.wait_for_event(stream, self->handle, 0);
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    return error ? raise_error(self->events, "cuStreamWaitEvent", error) : Py_NewRef(Py_None);
}

static PyObject *event_fork(Event *self, PyObject *Py_UNUSED(unused)) { return wait_for(self, true); }

static PyObject *event_join(Event *self, PyObject *Py_UNUSED(unused)) { return wait_for(self, false); }

static PyObject *events_divert(Events *self, PyObject *const *args, Py_ssize_t given) {
    enum { STREAM, FUNCTION, ARGUMENTS };
    if (given != ARGUMENTS + 1 || !PyTuple_Check(args[ARGUMENTS]))
        return PyErr_Format(PyExc_TypeError, "expected a stream, a function and a tuple");
    void *stream = PyLong_AsVoidPtr(args[STREAM]);
    PyObject *start = PyErr_Occurred() ? NULL : events_record(self, NULL);
    if (!start) return NULL;
    Diversion before = diversion;
    diversion = (Diversion){self->current_stream, stream};
    PyObject *answer = wait_for((Event *)start, true);
    Py_DECREF(start);
    if (answer) Py_SETREF(answer, PyObject_Call(args[FUNCTION], args[ARGUMENTS], NULL));
    diversion = before;
    return answer;
}

static PyObject *event_reached(Event *self, PyObject *Py_UNUSED(unused)) {
    int status = 0;
    Py_BEGIN_ALLOW_THREADS
    if (!self->capture) status = query(self->events->context, driver.query_event, self->handle);
    Py_END_ALLOW_THREADS
    return status && status != NOT_READY ? raise_error(self->events, "cuEventQuery", status) : PyBool_FromLong(!status);
}

/* A stream that has been told to wait for the event is not affected when it is recorded again. */
static void event_free(Event *self) {
    Events *events = self->events;
    if (self->handle && events->spare_count < events->most_spare) events->spare[events->spare_count++] = self->handle;
    else if (self->handle) driver.destroy_event(self->handle);
    PyObject_Free(self);
    Py_DECREF(events);
}

static PyObject *events_release(Events *self, PyObject *Py_UNUSED(unused)) {
    self->most_spare = 0;
    while (self->spare_count) driver.destroy_event(self->spare[--self->spare_count]);
    Py_RETURN_NONE;
}

/* It makes no call of the driver, since this may be a forked child. */
static void events_free(Events *self) {
    Py_XDECREF(self->current_stream);
    Py_XDECREF(self->error);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *events_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    unsigned long long context;
    PyObject *current_stream, *error;
    int timed;
    if (!PyArg_ParseTuple(args, "KOOp", &context, &current_stream, &error, &timed) || !open_driver()) return NULL;
    Events *self = (Events *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->context = (void *)(uintptr_t)context;
    self->current_stream = Py_NewRef(current_stream);
    self->error = Py_NewRef(error);
    self->most_spare = MOST_SPARE;
    self->flags = timed ? 0 : EVENT_DISABLE_TIMING;
    return (PyObject *)self;
}

static PyMethodDef events_methods[] = {
    {"record", (PyCFunction)events_record, METH_NOARGS, NULL},
    {"divert", FASTCALL(events_divert), NULL},
    {"release", (PyCFunction)events_release, METH_NOARGS, NULL},
    {0},
};

static PyMethodDef event_methods[] = {
    {"fork", (PyCFunction)event_fork, METH_NOARGS, NULL},
    {"join", (PyCFunction)event_join, METH_NOARGS, NULL},
    {"reached", (PyCFunction)event_reached, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef event_members[] = {
    {"handle", T_ULONGLONG, offsetof(Event, handle), READONLY, NULL},
    {"capture", T_ULONGLONG, offsetof(Event, capture), READONLY, NULL},
    {0},
};

PyTypeObject EventsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Events",
    .tp_basicsize = sizeof(Events),
    .tp_new = events_new,
    .tp_dealloc = (destructor)events_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = events_methods,
};

PyTypeObject EventType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Event",
    .tp_basicsize = sizeof(Event),
    .tp_dealloc = (destructor)event_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = event_methods,
    .tp_members = event_members,
};
