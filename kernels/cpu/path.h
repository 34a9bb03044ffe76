/* A path is all the arithmetic, compiled for one instruction set. Every path gives the same bits, but for NaN
 * payloads, and all are built from one source. A path's file holds only what the compiler cannot write itself:
 *
 * 1. It defines VECTOR_BYTES and TARGET, and includes vectors.h.
 * 2. It defines the functions that vectors.h declares.
 * 3. It includes path_copy.h, path_norm.h and path_reduce.h, and ends with PATH(name, whether this CPU has it). */
#ifndef SYMMCOMM_PATH_H
#define SYMMCOMM_PATH_H

#include "engine.h"

enum { DTYPES = SC_INT64 + 1, OPS = SC_MIN + 1, LINE_BYTES = 64 };

/* Two copies: from `through` to `to`, and then from `from` into those same lines. */
typedef struct {
    char *to, *through;
    const char *from;
} sc_relay;

typedef void sc_reducer(const char *const *inputs, int world, size_t bytes, char *target, char *copy, int streams);
/* Reduces whole cache lines of two inputs, and relays as many in the same loop. */
typedef void sc_relayer(const char *const *inputs, size_t bytes, char *target, char *copy, sc_relay relay);
/* The inputs are the terms of `count` elements of the sum, from element `first` on. */
typedef void sc_normaliser(const sc_norm *norm, const char *const *inputs, int world, size_t first, size_t count);

/* Its functions need the default floating-point mode. */
struct sc_path {
    const char *name;
    bool (*is_supported)(void);
    sc_reducer *reducers[DTYPES][OPS];
    sc_relayer *relayers[DTYPES][OPS];
    sc_normaliser *normalisers[DTYPES];
    void (*copy)(char *to, const char *from, size_t bytes, int streams);
    void (*stream)(char *to, const char *from, size_t bytes, char *copy);
};

extern const sc_path sc_avx512_path, sc_avx2_path, sc_neon_path, sc_portable_path;

static inline size_t element_bytes(int dtype) {
    if (dtype == SC_FLOAT16 || dtype == SC_BFLOAT16) return 2;
    return dtype == SC_FLOAT64 || dtype == SC_INT64 ? 8 : 4;
}

#define PATH(stem, condition)                               \
    static bool is_supported(void) { return condition; }    \
    const sc_path sc_##stem##_path = {#stem, is_supported, {REDUCERS}, {RELAYERS}, {NORMALISERS}, copy_bytes, stream_bytes}

#endif
