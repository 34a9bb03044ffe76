/* What the files of the extension share. Every function here needs the GIL. */
#ifndef SYMMCOMM_NATIVE_H
#define SYMMCOMM_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

/* A call with everything worked out but its two addresses and its stream. Each engine extends it. */
typedef struct Prepared {
    PyObject_HEAD
    PyObject *engine;
    /* Whether `run` may go ahead on this stream with no help from Python. NULL means always. */
    bool (*ready)(struct Prepared *, void *stream);
    /* Returns 0, a positive code of the engine's own, or -1 with an exception set. */
    int (*run)(struct Prepared *, uintptr_t source, uintptr_t target, void *stream);
} Prepared;

/* A Prepared followed by `size - sizeof(Prepared)` zeroed bytes for the engine's use. */
Prepared *prepared_new(PyObject *engine, size_t size);

/* A contiguous tensor, aligned to its element. */
typedef struct {
    uintptr_t data;
    int64_t count;
    const int64_t *shape;
    int dimensions;
    int element_bytes;
    uint32_t dtype; /* equal exactly when the dtypes are */
    int32_t device_type, device_index;
} Dense;

enum { DEVICE_CPU = 1, DEVICE_CUDA = 2 }; /* as DLPack numbers them */

/* False, with no exception set, for anything else and for an empty tensor. */
bool dense_tensor(PyObject *object, Dense *dense);
bool current_stream(const Dense *dense, void **stream);
PyObject *use_tensor_types(PyObject *module, PyObject *args);

PyObject *segment_bytes(PyObject *module, PyObject *args);
PyObject *vector_path(PyObject *module, PyObject *unused);

extern PyTypeObject PreparedType, ShortcutType, CpuEngineType, LauncherType;

#endif
