/* A launcher's events, and the stream that it works on. One of PyTorch's events costs as much as several calls. */
#include "driver.h"

enum { NOT_READY = 600 };

typedef struct {
    PyObject_HEAD
    Launcher *launcher;
    void *handle;
    uint64_t capture; /* in which it was recorded, or 0 */
    bool is_timed;
} Event;

/* While it is set, this thread's launches and events of that launcher go to `stream`. */
static _Thread_local struct Diversion {
    const Launcher *launcher;
    void *stream;
} diversion;

bool read_stream(const Launcher *launcher, void **stream) {
    if (launcher == diversion.launcher) return *stream = diversion.stream, true;
    PyObject *handle = PyObject_CallNoArgs(launcher->current_stream);
    *stream = handle ? PyLong_AsVoidPtr(handle) : NULL;
    Py_XDECREF(handle);
    return *stream || !PyErr_Occurred();
}

static PyObject *raise_error(const Launcher *launcher, const char *function, int code) {
    PyObject *error = PyObject_CallFunction(launcher->error, "si", function, code);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *launcher_event(Launcher *self, PyObject *const *args, Py_ssize_t given) {
    void *stream;
    Event *event = read_stream(self, &stream) ? PyObject_New(Event, &EventType) : NULL;
    if (!event) return NULL;
    event->launcher = (Launcher *)Py_NewRef(self);
    event->is_timed = given && args[0] == Py_True;
    Spares *spares = &self->spares[event->is_timed];
    event->handle = spares->count ? spares->handles[--spares->count] : NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS /* like a launch, it blocks while the device's queue is full */
    bool pushed;
    if (!(error = enter_context(self->context, &pushed))) error = capture_of(stream, &event->capture);
    if (!error && !event->handle) error = driver.create_event(&event->handle, event->is_timed ? 0 : EVENT_DISABLE_TIMING);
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
    if (!read_stream(self->launcher, &stream)) return NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS
    bool pushed;
    uint64_t capture = self->capture;
    if (!(error = enter_context(self->launcher->context, &pushed)) && !forks) error = capture_of(stream, &capture);
    if (!error && capture == self->capture) error = driver.wait_for_event(stream, self->handle, 0);
    leave_context(pushed);
    Py_END_ALLOW_THREADS
    return error ? raise_error(self->launcher, "cuStreamWaitEvent", error) : Py_NewRef(Py_None);
}

static PyObject *event_fork(Event *self, PyObject *Py_UNUSED(unused)) { return wait_for(self, true); }

static PyObject *event_join(Event *self, PyObject *Py_UNUSED(unused)) { return wait_for(self, false); }

PyObject *launcher_divert(Launcher *self, PyObject *const *args, Py_ssize_t given) {
    enum { STREAM, FUNCTION, ARGUMENTS };
    if (given != ARGUMENTS + 1 || !PyTuple_Check(args[ARGUMENTS]))
        return PyErr_Format(PyExc_TypeError, "expected a stream, a function and a tuple");
    void *stream = PyLong_AsVoidPtr(args[STREAM]);
    PyObject *start = PyErr_Occurred() ? NULL : launcher_event(self, NULL, 0);
    if (!start) return NULL;
    struct Diversion before = diversion;
    diversion = (struct Diversion){self, stream};
    PyObject *answer = wait_for((Event *)start, true);
    Py_DECREF(start);
    if (answer) Py_SETREF(answer, PyObject_Call(args[FUNCTION], args[ARGUMENTS], NULL));
    diversion = before;
    return answer;
}

static PyObject *event_reached(Event *self, PyObject *Py_UNUSED(unused)) {
    int status = 0;
    Py_BEGIN_ALLOW_THREADS
    if (!self->capture) status = query(self->launcher->context, driver.query_event, self->handle);
    Py_END_ALLOW_THREADS
    return status && status != NOT_READY ? raise_error(self->launcher, "cuEventQuery", status) : PyBool_FromLong(!status);
}

/* A stream that has been told to wait for the event is not affected when it is recorded again. */
static void event_free(Event *self) {
    Launcher *launcher = self->launcher;
    Spares *spares = &launcher->spares[self->is_timed];
    bool has_room = !launcher->is_released && spares->count < (int)Py_ARRAY_LENGTH(spares->handles);
    if (self->handle && has_room) spares->handles[spares->count++] = self->handle;
    else if (self->handle) driver.destroy_event(self->handle);
    PyObject_Free(self);
    Py_DECREF(launcher);
}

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

PyTypeObject EventType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.Event",
    .tp_basicsize = sizeof(Event),
    .tp_dealloc = (destructor)event_free,
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_methods = event_methods,
    .tp_members = event_members,
};
