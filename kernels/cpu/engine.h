/* The CPU engine: collectives over shared memory, in plain C with no Python in it.
 * The SC_* macros come from kernels/layout.py through the compiler's command line. */
#ifndef SYMMCOMM_ENGINE_H
#define SYMMCOMM_ENGINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct sc_engine sc_engine;

typedef struct {
    uint64_t signature; /* with a zero tag */
    size_t count;       /* elements of one rank's piece: the input of all_gather, the output of reduce_scatter */
    int collective;     /* SC_ALL_REDUCE, SC_ALL_GATHER or SC_REDUCE_SCATTER */
    int algorithm;      /* SC_HANDSHAKE, SC_ONE_SHOT or SC_TWO_SHOT; the last two differ for all_reduce only */
    int dtype;
    int op;
} sc_call;

/* How a call shares its thread with the program that made it. */
typedef struct sc_host {
    /* The call is about to take more than a few microseconds. May be called repeatedly. */
    void (*will_block)(struct sc_host *);
    /* Asked every few tens of milliseconds of waiting, after will_block. True ends the call. */
    bool (*interrupted)(struct sc_host *);
} sc_host;

/* The size of each rank's shared segment: at most `workspace_bytes`, or the default if that is 0.
 * Returns 0 if `workspace_bytes` is too small. */
size_t sc_segment_bytes(int world, size_t workspace_bytes);

/* `segments` holds every rank's zeroed segment. Returns NULL when out of memory. */
sc_engine *sc_open(int rank, int world, void *const *segments, size_t segment_bytes, void *control);
void sc_close(sc_engine *engine);
void sc_set_timeout(sc_engine *engine, uint64_t timeout_ns);

/* Runs one call; `source` and `target` are contiguous and aligned to their element. They are
 * disjoint, or the same buffer, or one is this rank's piece of the other.
 * Returns 0, or an SC_FAULT_* code after recording it and filling `target` with NaN. */
int sc_run(sc_engine *engine, const sc_call *call, const void *source, void *target, sc_host *host);

/* The name of the vector code in use, such as "avx2". */
const char *sc_vector_path(void);

#endif
