/* What the files of the extension share. Every function here needs the GIL unless it says otherwise. */
#ifndef SYMMCOMM_NATIVE_H
#define SYMMCOMM_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <structmember.h>

#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

enum { MAX_BUFFERS = SC_MAX_SEGMENTS };

/* --- torch.c --- */

typedef struct {
    PyObject *dtype;
    uintptr_t data;
    int64_t count, bytes, dimensions;
    const int64_t *shape;
    int device; /* a CUDA device's index, or -1 for the CPU */
} Tensor;

/* Describes a plain tensor whose address a kernel may take. Returns false, with no exception, for anything else. */
bool read_tensor(PyObject *object, Tensor *tensor);
/* Gives only its `device`. Returns false, with no exception, for anything but a plain tensor on a CPU or a GPU. */
bool read_device(PyObject *object, int *device);
/* Makes a new tensor like one that `read_tensor` takes. Returns NULL for any other, and then an exception may be set. */
PyObject *new_like(PyObject *model);
/* Whether C may take a call: it can read this torch, and nothing traces this thread. */
bool is_eager(void);
bool is_profiling(void);

/* --- buffers.c --- */

enum { MAX_SCHEMA_BUFFERS = 8 };

/* What a collective asks of its tensors. Python packs it. */
typedef struct {
    bool batched;    /* it takes any number of them, each in place */
    bool sizes_only; /* only their sizes must fit, not their shapes */
    bool mixed;      /* their dtypes, or None for one left out, are part of the key; a result may lie on an input */
    uint8_t count;
    uint8_t shapes[MAX_SCHEMA_BUFFERS]; /* SC_SHAPE_* */
    uint8_t written[MAX_SCHEMA_BUFFERS];
    int8_t like[MAX_SCHEMA_BUFFERS]; /* the buffer whose shape and dtype a new result has, or -1 */
} Schema;

typedef struct {
    int device, rank, world;
} Member;

/* Puts a new tensor into a list for each result that is None, if it is like an input. Returns false on an interrupt. */
bool add_results(const Schema *schema, PyObject *list);
/* Whether the objects are dense tensors that fit the schema and each other. Adds their dtypes and sizes to the key. */
bool match_buffers(const Schema *schema, const Member *member, PyObject *const *objects, Py_ssize_t count,
                   Tensor *tensors, uint64_t *key);
/* Adds a number to a call's key, which is a digest. Calls that differ in one number never have the same. */
static inline uint64_t add_to_key(uint64_t key, double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    key = (key ^ bits ^ bits >> 32) * 0xBF58476D1CE4E5B9u + 1;
    return (key ^ key >> 29) * 0x94D049BB133111EBu;
}

/* --- launches.c --- */

enum { SUSPENDED = -1, RAISED = -2 };

typedef struct {
    uint64_t timeout_ns; /* the call's own, or 0 for the communicator's */
    bool impatient;      /* return SUSPENDED rather than wait long on this thread */
} WaitOptions;

/* All of a call's launches, with everything worked out but their buffers' addresses. Each engine extends it.
 * The functions return 0, a positive code of the engine's own, SUSPENDED, or RAISED with an exception set. */
typedef struct Launches {
    PyObject_HEAD
    PyObject *engine;
    Py_ssize_t buffers; /* how many addresses `run` reads */
    bool is_short;      /* an impatient run takes microseconds at most */
    int (*run)(struct Launches *, const uintptr_t *addresses, WaitOptions options);
    int (*wait)(struct Launches *, WaitOptions options); /* for the peers, after SUSPENDED */
} Launches;

/* Makes a Launches followed by `size - sizeof(Launches)` zeroed bytes for the engine's use. */
Launches *launches_new(PyObject *engine, size_t size, Py_ssize_t buffers);

/* --- clock.c --- */

/* Makes a Clock, which keeps the process's clock exact for as long as it lives. */
PyObject *clock_start(void);
/* The nanoseconds for which the process has run since some moment. It needs no GIL. */
uint64_t clock_read(void);

/* --- the others --- */

/* Finds a word in a buffer. Returns NULL, with an exception set, if the offset is not that of a whole one. */
_Atomic uint64_t *word_in(const Py_buffer *memory, Py_ssize_t offset);

extern PyMethodDef arena_functions[], arrival_functions[], clock_functions[], cpu_functions[], torch_functions[];
extern PyTypeObject ArenaType, BackendMethodType, CallTableType, ClockType, CpuEngineType, EventType,
    GraphsType, LauncherType, LaunchesType;

#endif
