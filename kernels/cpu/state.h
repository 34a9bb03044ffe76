/* What the engine's files share: the layout of a segment, one rank's state and the algorithms.
 *
 * A segment is a doorbell and two mailboxes. Step s uses mailbox s % 2 of every rank.
 *
 * Two ranks instead have one mailbox each, and swap them at every step. A rank then writes to lines
 * that it has just read, so they are already in its cache, which halves the traffic between cores.
 * So an algorithm must be done with a part of an inbox before it writes that part of its outbox. */
#ifndef SYMMCOMM_STATE_H
#define SYMMCOMM_STATE_H

#include <stdatomic.h>

#include "engine.h"

enum {
    LINE_BYTES = 64,
    APART_BYTES = 128, /* x86 prefetches lines in pairs, and some Arm cores have lines this long */
    NOTE_BYTES = 48,
    BRIEF_BYTES = 32 << 10, /* a rank gets through this much in a few microseconds */
};

/* Rarely written, so that reading it costs no cache miss. */
typedef struct {
    _Alignas(APART_BYTES) _Atomic uint32_t ring; /* a futex; odd while a peer sleeps on it */
    _Atomic int core;                            /* where the owner last ran, plus 1 */
} sc_doorbell;

typedef struct {
    _Atomic uint64_t step; /* the last step posted here */
    uint64_t signature;    /* of the call which that step belongs to */
    char note[NOTE_BYTES]; /* a payload this short arrives in the same cache line as its flag */
    _Alignas(APART_BYTES) char data[];
} sc_mailbox;

struct sc_engine {
    int rank;
    int world;
    size_t data_bytes; /* of one mailbox */
    size_t slot_bytes; /* the part of that for one peer */
    uint64_t step;     /* the last step this rank posted */
    uint64_t signature;
    uint64_t timeout_ns;
    uint64_t wary_until_ns; /* waits do not yield before then */
    sc_host *host;
    char *control;
    char *record;
    sc_doorbell *doorbells[SC_MAX_CPU_RANKS];
    sc_mailbox *mailboxes[2][SC_MAX_CPU_RANKS];
};

static inline _Atomic uint64_t *word_at(char *base, size_t offset) {
    return (_Atomic uint64_t *)(base + offset);
}

/* The mailbox that this rank may fill before its next step. */
static inline sc_mailbox *outbox(const sc_engine *engine) {
    return engine->mailboxes[(engine->step + 1) % 2][engine->rank];
}

/* The mailbox that `peer` posted in the last step, which this rank may use until its next one. */
static inline sc_mailbox *inbox(const sc_engine *engine, int peer) {
    return engine->mailboxes[engine->step % 2][peer];
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* `bytes` is the size of one rank's piece, and not 0. Returns 0 or a fault. */
typedef int sc_algorithm(sc_engine *engine, const sc_call *call, const char *source, char *target, size_t bytes);
sc_algorithm sc_one_shot, sc_two_shot, sc_all_gather, sc_reduce_scatter;

#endif
