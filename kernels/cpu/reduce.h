/* Copies buffers, and combines them in rank order. Every path gives the same bits, but for NaN payloads. */
#ifndef SYMMCOMM_REDUCE_H
#define SYMMCOMM_REDUCE_H

#include "engine.h"

static inline size_t element_bytes(int dtype) {
    if (dtype == SC_FLOAT16 || dtype == SC_BFLOAT16) return 2;
    return dtype == SC_FLOAT64 || dtype == SC_INT64 ? 8 : 4;
}

/* Writes the result to `target`, and to `copy` unless that is NULL. Either may be one of the inputs.
 * The caller's rounding, flushing and trapping modes have no effect. */
void sc_reduce(const sc_call *call, const char *const *inputs, int world, size_t bytes, char *target, char *copy);

/* Like memcpy, for memory that another core has just used or is about to. */
void sc_copy(char *to, const char *from, size_t bytes);

/* A path reduces the bytes from `start` to `end`, in the default floating-point mode. */
typedef void sc_reducer(const char *const *inputs, int world, size_t start, size_t end, char *target, char *copy);

enum { DTYPES = SC_INT64 + 1, OPS = SC_MIN + 1 };
extern sc_reducer *const sc_portable_reducers[DTYPES][OPS];
#if defined(__x86_64__)
extern sc_reducer *const sc_avx2_reducers[DTYPES][OPS];
void *sc_avx2_copy(void *to, const void *from, size_t bytes);
#endif

/* Defines a path's table from its `reduce`, which is inlined once for each dtype and op. */
#define DEFINE_REDUCERS(table, attributes)                                                            \
    FOR_EACH_DTYPE(DEFINE_DTYPE, attributes)                                                          \
    sc_reducer *const table[DTYPES][OPS] = {FOR_EACH_DTYPE(LIST_DTYPE, )}

#define FOR_EACH_DTYPE(apply, attributes)                                                             \
    apply(FLOAT32, attributes) apply(FLOAT16, attributes) apply(BFLOAT16, attributes)                 \
    apply(FLOAT64, attributes) apply(INT32, attributes) apply(INT64, attributes)

#define DEFINE_DTYPE(dtype, attributes)                                                               \
    DEFINE_REDUCER(dtype, SUM, attributes) DEFINE_REDUCER(dtype, AVG, attributes)                     \
    DEFINE_REDUCER(dtype, MAX, attributes) DEFINE_REDUCER(dtype, MIN, attributes)

#define DEFINE_REDUCER(dtype, op, attributes)                                                         \
    static attributes void reduce_##dtype##_##op(const char *const *inputs, int world, size_t start,  \
                                                 size_t end, char *target, char *copy) {              \
        reduce(SC_##dtype, SC_##op, inputs, world, start, end, target, copy);                         \
    }

#define LIST_DTYPE(dtype, unused)                                                                     \
    [SC_##dtype] = {[SC_SUM] = reduce_##dtype##_SUM, [SC_AVG] = reduce_##dtype##_AVG,                 \
                    [SC_MAX] = reduce_##dtype##_MAX, [SC_MIN] = reduce_##dtype##_MIN},

#endif
