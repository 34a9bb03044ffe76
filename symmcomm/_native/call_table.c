/* Runs a call that has been prepared before, straight from a public method's arguments.
 *
 * It decides nothing: what it has not seen, or cannot take as it is, it declines. Python then checks, prepares and
 * stages that call, and runs the same launches. The table is also the lock that keeps the calls in order. */
#include "native.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { SCHEMAS = 32, RECENT_BITS = 4, RECENT = 1 << RECENT_BITS, LOCK_POLL_US = 200 };
/* The items of an entry, which is a list. It has those after the first only if its launches are the whole call. */
enum { PREPARED, LAUNCHES, TALLY, BYTES, ITEMS };

/* A complete entry, as a call needs it. After a matmul each Python object on the way to these would be a cache miss. */
typedef struct {
    uint64_t key;
    Launches *launches; /* or NULL, if this holds nothing */
    uint64_t *tally, bytes;
    PyObject *items; /* a tuple, which keeps all of that alive */
} Recent;

/* Names, or ReduceOps, and their codes. */
typedef struct {
    PyObject *codes; /* a dict, by name or by hash */
    PyObject *types; /* that go by their hash */
    PyObject *last;  /* the string that was looked up last, and its code */
    long last_code;
} Names;

typedef struct {
    PyObject_HEAD
    PyObject *executor;   /* has the methods that `call` hands its outcomes to; NULL once released */
    PyObject *queue;      /* a deque of calls that another thread has yet to finish */
    PyObject *entry_for;  /* a function from a key to its entry, which is new and empty if there was none */
    PyObject *before;     /* a function to call ahead of each call, or None */
    Py_buffer control;
    const _Atomic uint64_t *abort, *faults;
    /* The GIL guards the lock's state, so taking it costs a store. */
    unsigned long holder; /* the thread that has the lock, or 0 */
    int waiters;          /* which come before any new call */
    unsigned long long accepted; /* calls so far */
    char closed;
    Member member;
    Names ops, algorithms;
    Schema schemas[SCHEMAS];
    Recent recent[RECENT]; /* by key */
} CallTable;

static PyObject *failed_name, *issued_name, *suspended_name;

/* Looks up a name's code. Returns -1, with no exception set, for an unknown name. */
static long code_of(Names *names, PyObject *name) {
    if (name == names->last) return names->last_code;
    bool text = PyUnicode_CheckExact(name);
    if (!text && PySequence_Contains(names->types, (PyObject *)Py_TYPE(name)) < 1) return -1;
    /* A ReduceOp's hash is its kind. Comparing two would cost as much as the rest of a call. */
    PyObject *key = text ? Py_NewRef(name) : PyLong_FromSsize_t(PyObject_Hash(name));
    PyObject *code = key ? PyDict_GetItem(names->codes, key) : NULL;
    Py_XDECREF(key);
    if (!code) return -1;
    if (text) {
        Py_XSETREF(names->last, Py_NewRef(name));
        names->last_code = PyLong_AsLong(code);
    }
    return PyLong_AsLong(code);
}

/* Returns a new reference to an entry, or NULL with an exception set. */
static PyObject *find_entry(CallTable *self, uint64_t key) {
    PyObject *number = PyLong_FromUnsignedLongLong(key);
    PyObject *entry = number ? PyObject_CallOneArg(self->entry_for, number) : NULL;
    Py_XDECREF(number);
    return entry;
}

static void forget(Recent *recent) {
    recent->launches = NULL;
    Py_CLEAR(recent->items);
}

/* Copies a complete entry to `recent`. Returns false if there is none, and then an exception may be set. */
static bool recall(CallTable *self, uint64_t key, Recent *recent) {
    PyObject *entry = find_entry(self, key);
    PyObject *items = entry && PyList_GET_SIZE(entry) == ITEMS ? PyList_AsTuple(entry) : NULL;
    Py_XDECREF(entry);
    if (!items) return false;
    PyObject *before = recent->items;
    *recent = (Recent){key, (Launches *)PyTuple_GET_ITEM(items, LAUNCHES),
                       PyMemoryView_GET_BUFFER(PyTuple_GET_ITEM(items, TALLY))->buf,
                       PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(items, BYTES)), items};
    Py_XDECREF(before); /* which may run any code */
    return recent->launches && recent->key == key;
}

/* What PyThread_get_thread_ident returns, with one page of code less to fetch. */
static unsigned long this_thread(void) { return (unsigned long)pthread_self(); }

static bool ready(const CallTable *self) {
    if (self->closed) return false;
    uint64_t trouble = atomic_load_explicit(self->abort, memory_order_relaxed);
    for (int fault = 1; fault < SC_FAULT_POISONED; ++fault)
        trouble |= atomic_load_explicit(self->faults + fault, memory_order_relaxed);
    return !trouble;
}

static PyObject *list_tensors(const Schema *schema, PyObject *const *tensors, Py_ssize_t count, bool results_only) {
    PyObject *list = PyList_New(0);
    for (Py_ssize_t i = 0; list && i < count; ++i)
        if ((!results_only || schema->batched || schema->written[i]) && PyList_Append(list, tensors[i])) Py_CLEAR(list);
    return list;
}

/* Tells the executor of any outcome but a plain success, and returns what it makes of that. */
static PyObject *report(PyObject *executor, int status, PyObject *prepared, const Schema *schema, PyObject *const *tensors,
                        Py_ssize_t count) {
    PyObject *cause = NULL, *answer = NULL;
    if (status == RAISED) {
        PyObject *type, *traceback;
        PyErr_Fetch(&type, &cause, &traceback);
        PyErr_NormalizeException(&type, &cause, &traceback);
        if (traceback) PyException_SetTraceback(cause, traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
    } else if (status > 0 && !(cause = PyLong_FromLong(status))) {
        return NULL;
    }
    PyObject *list = list_tensors(schema, tensors, count, status != SUSPENDED);
    if (list) {
        PyObject *arguments[] = {executor, list, prepared, cause};
        PyObject *name = cause ? failed_name : status ? suspended_name : issued_name;
        answer = PyObject_VectorcallMethod(name, arguments, cause ? 4 : status ? 3 : 2, NULL);
    }
    Py_XDECREF(list);
    Py_XDECREF(cause);
    return answer;
}

/* Adds numbers to a key. Returns false, with no exception set, for anything else. */
static bool add_numbers(PyObject *const *numbers, Py_ssize_t count, uint64_t *key) {
    for (Py_ssize_t i = 0; i < count; ++i) {
        PyObject *number = numbers[i];
        if (!PyLong_CheckExact(number) && !PyFloat_Check(number)) return false;
        *key = add_to_key(*key, PyFloat_Check(number) ? PyFloat_AS_DOUBLE(number) : PyLong_AsDouble(number));
        if (PyErr_Occurred()) return PyErr_Clear(), false;
    }
    return true;
}

static PyObject *table_entry(CallTable *self, PyObject *numbers) {
    uint64_t key = 0;
    if (!PyTuple_Check(numbers) || !add_numbers(PySequence_Fast_ITEMS(numbers), PyTuple_GET_SIZE(numbers), &key))
        return PyErr_Format(PyExc_TypeError, "%R are not numbers", numbers);
    forget(&self->recent[key >> (64 - RECENT_BITS)]); /* the caller may change the entry */
    return find_entry(self, key);
}

/* A public method's arguments. Its caller holds them, and nothing else changes them. */
typedef struct {
    long code; /* of the schema */
    PyObject *op, *algorithm, *async_op;
    PyObject *const *details, *const *tensors;
    Py_ssize_t detail_count, tensor_count;
} Arguments;

static inline __attribute__((always_inline)) PyObject *make_call(CallTable *self, Arguments given) {
    const Schema *schema = &self->schemas[given.code];
    PyObject *const *objects = given.tensors;
    Py_ssize_t count = given.tensor_count;
    bool async_op = given.async_op == Py_True;
    long op = code_of(&self->ops, given.op), algorithm = code_of(&self->algorithms, given.algorithm);
    if (op < 0 || algorithm < 0 || (!async_op && given.async_op != Py_False) || !is_eager()) Py_RETURN_NONE;
    if (!ready(self)) Py_RETURN_NONE;
    if (self->before != Py_None) {
        PyObject *before = Py_NewRef(self->before), *answer = PyObject_CallNoArgs(before); /* it may unset itself */
        Py_DECREF(before);
        if (!answer) return NULL;
        Py_DECREF(answer);
    }

    Tensor tensors[MAX_BUFFERS];
    uint64_t key = add_to_key(0, (double)(given.code % (SCHEMAS / 2) | op << 8 | algorithm << 16));
    if (!match_buffers(schema, &self->member, objects, count, tensors, &key)) Py_RETURN_NONE;
    if (!add_numbers(given.details, given.detail_count, &key)) Py_RETURN_NONE;
    Recent *recent = &self->recent[key >> (64 - RECENT_BITS)];
    if ((!recent->launches || recent->key != key) && !recall(self, key, recent))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Launches *launches = recent->launches;
    if (self->closed || self->holder || self->waiters || Py_SIZE(self->queue)) Py_RETURN_NONE;
    if (count < launches->buffers || (async_op && !launches->is_short)) Py_RETURN_NONE;

    self->holder = this_thread();
    self->accepted += 1;
    recent->tally[0] += 1;
    recent->tally[1] += recent->bytes;
    uintptr_t addresses[MAX_BUFFERS];
    for (Py_ssize_t i = 0; i < count; ++i) addresses[i] = tensors[i].data;
    /* Another thread may close the table while this one waits. */
    PyObject *executor = Py_NewRef(self->executor), *items = Py_NewRef(recent->items);
    PyObject *prepared = PyTuple_GET_ITEM(items, PREPARED);
    PyObject *event = NULL; /* the profiler's, which ends when this object does */
    int status = RAISED;
    if (!is_profiling() ||
        (event = PyObject_CallMethod(executor, "open_event", "ON", prepared, list_tensors(schema, objects, count, false))))
        status = launches->run(launches, addresses, (WaitOptions){.impatient = async_op});
    PyObject *answer = status || async_op ? report(executor, status, prepared, schema, objects, count) : Py_NewRef(Py_True);
    self->holder = 0;
    Py_XDECREF(event);
    Py_DECREF(items);
    Py_DECREF(executor);
    return answer;
}

static PyObject *table_call(CallTable *self, PyObject *const *args, Py_ssize_t given) {
    enum { SCHEMA, HOW, ASYNC_OP, TENSORS };
    enum { OP, ALGORITHM, DETAILS }; /* the items of HOW */
    if (given != TENSORS + 1 || !PyTuple_Check(args[HOW]) || PyTuple_GET_SIZE(args[HOW]) < DETAILS ||
        !(PyTuple_Check(args[TENSORS]) || PyList_Check(args[TENSORS])))
        return PyErr_Format(PyExc_TypeError, "expected a code, a tuple, async_op, and tensors");
    long code = PyLong_AsLong(args[SCHEMA]);
    if (code < 0 || code >= SCHEMAS) return PyErr_Format(PyExc_ValueError, "no collective has code %ld", code);
    if (PyList_Check(args[TENSORS]) && !add_results(&self->schemas[code], args[TENSORS])) return NULL;
    PyObject **how = PySequence_Fast_ITEMS(args[HOW]);
    return make_call(self, (Arguments){code, how[OP], how[ALGORITHM], args[ASYNC_OP], how + DETAILS,
                                       PySequence_Fast_ITEMS(args[TENSORS]), PyTuple_GET_SIZE(args[HOW]) - DETAILS,
                                       PySequence_Fast_GET_SIZE(args[TENSORS])});
}

/* The same call, with no tuple to make and free. */
static PyObject *table_all_reduce(CallTable *self, PyObject *const *args, Py_ssize_t given) {
    enum { SOURCE, TARGET, OP, ALGORITHM, ASYNC_OP };
    if (given != ASYNC_OP + 1) return PyErr_Format(PyExc_TypeError, "expected two tensors, op, algorithm and async_op");
    return make_call(self, (Arguments){SC_ALL_REDUCE_CODE, args[OP], args[ALGORITHM], args[ASYNC_OP], NULL, args, 0, 2});
}

/* Takes the lock. The holder's own waits are bounded, so this one is too. */
static PyObject *table_enter(CallTable *self, PyObject *Py_UNUSED(unused)) {
    if (self->holder == this_thread())
        return PyErr_Format(PyExc_RuntimeError, "this thread is already inside a call on this communicator");
    while (self->holder) {
        if (self->closed) return PyErr_Format(PyExc_RuntimeError, "this communicator is closed");
        if (PyErr_CheckSignals()) return NULL;
        self->waiters += 1;
        Py_BEGIN_ALLOW_THREADS
        usleep(LOCK_POLL_US);
        Py_END_ALLOW_THREADS
        self->waiters -= 1;
    }
    self->holder = this_thread();
    Py_RETURN_NONE;
}

static PyObject *table_exit(CallTable *self, PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count)) {
    self->holder = 0;
    Py_RETURN_NONE;
}

static int table_clear(CallTable *self) {
    self->closed = true;
    Py_CLEAR(self->executor);
    Py_CLEAR(self->queue);
    for (int i = 0; i < RECENT; ++i) forget(&self->recent[i]);
    Py_XSETREF(self->before, Py_NewRef(Py_None));
    PyBuffer_Release(&self->control);
    return 0;
}

static PyObject *table_release(CallTable *self, PyObject *Py_UNUSED(unused)) {
    table_clear(self);
    Py_RETURN_NONE;
}

static int table_traverse(CallTable *self, visitproc visit, void *arg) {
    Py_VISIT(self->executor);
    Py_VISIT(self->queue);
    Py_VISIT(self->before);
    return 0;
}

static void table_free(CallTable *self) {
    PyObject_GC_UnTrack(self);
    table_clear(self);
    Py_XDECREF(self->before);
    Py_XDECREF(self->entry_for);
    Names *all[] = {&self->ops, &self->algorithms};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(all); ++i) {
        Py_XDECREF(all[i]->codes);
        Py_XDECREF(all[i]->types);
        Py_XDECREF(all[i]->last);
    }
    Py_TYPE(self)->tp_free(self);
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *executor, *queue, *entry_for, *control, *ops, *op_types, *algorithms;
    const char *schemas;
    Py_ssize_t schema_bytes;
    Member member;
    if (!PyArg_ParseTuple(args, "OOOO(iii)y#OOO", &executor, &queue, &entry_for, &control, &member.device, &member.rank,
                          &member.world, &schemas, &schema_bytes, &ops, &op_types, &algorithms))
        return NULL;
    if (!issued_name && !((failed_name = PyUnicode_InternFromString("failed")) &&
                          (suspended_name = PyUnicode_InternFromString("suspended")) &&
                          (issued_name = PyUnicode_InternFromString("issued"))))
        return NULL;
    CallTable *self = (CallTable *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->executor = Py_NewRef(executor);
    self->queue = Py_NewRef(queue);
    self->entry_for = Py_NewRef(entry_for);
    self->before = Py_NewRef(Py_None);
    self->member = member;
    self->ops = (Names){.codes = Py_NewRef(ops), .types = Py_NewRef(op_types)};
    self->algorithms = (Names){.codes = Py_NewRef(algorithms), .types = PyTuple_New(0)};
    memcpy(self->schemas, schemas, Py_MIN(sizeof self->schemas, (size_t)schema_bytes));
    if (PyObject_GetBuffer(control, &self->control, PyBUF_SIMPLE)) {
        Py_DECREF(self);
        return NULL;
    }
    char *record = (char *)self->control.buf + SC_CONTROL_RECORDS + member.rank * SC_RECORD_BYTES;
    self->abort = (const _Atomic uint64_t *)((char *)self->control.buf + SC_CONTROL_ABORT);
    self->faults = (const _Atomic uint64_t *)(record + SC_RECORD_FAULTS);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"call", FASTCALL(table_call), NULL},
    {"all_reduce", FASTCALL(table_all_reduce), NULL},
    {"entry", (PyCFunction)table_entry, METH_O, NULL},
    {"release", (PyCFunction)table_release, METH_NOARGS, NULL},
    {"__enter__", (PyCFunction)table_enter, METH_NOARGS, NULL},
    {"__exit__", FASTCALL(table_exit), NULL},
    {0},
};

static PyMemberDef members[] = {
    {"closed", T_BOOL, offsetof(CallTable, closed), 0, NULL},
    {"accepted", T_ULONGLONG, offsetof(CallTable, accepted), 0, NULL},
    {"before", T_OBJECT, offsetof(CallTable, before), 0, NULL},
    {"holder", T_ULONG, offsetof(CallTable, holder), READONLY, NULL},
    {0},
};

PyTypeObject CallTableType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "symmcomm._C.CallTable",
    .tp_basicsize = sizeof(CallTable),
    .tp_new = table_new,
    .tp_dealloc = (destructor)table_free,
    .tp_traverse = (traverseproc)table_traverse,
    .tp_clear = (inquiry)table_clear,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_methods = methods,
    .tp_members = members,
};
