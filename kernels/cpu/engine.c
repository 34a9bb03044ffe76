/* Lays out the segments, numbers and records each call, and hands it to its algorithm. */
#include <stdlib.h>
#include <string.h>

#include "reduce.h"
#include "sync.h"

enum {
    PAGE_BYTES = 4096,
    SLOT_BYTES = 64 << 10, /* by default: a chunk is still in cache when its result comes back */
    MAX_DATA_BYTES = 1 << 20,
};

static size_t mailboxes_per_rank(int world) { return world == 2 ? 1 : 2; }

static size_t mailbox_bytes(int world, size_t segment_bytes) {
    return (segment_bytes - sizeof(sc_doorbell)) / mailboxes_per_rank(world) / APART_BYTES * APART_BYTES;
}

static size_t slot_bytes(int world, size_t segment_bytes) {
    size_t room = mailbox_bytes(world, segment_bytes) - sizeof(sc_mailbox);
    return smaller(room / (size_t)world / LINE_BYTES * LINE_BYTES, SLOT_BYTES);
}

size_t sc_segment_bytes(int world, size_t workspace_bytes) {
    size_t bytes = PAGE_BYTES + mailboxes_per_rank(world) * smaller((size_t)world * SLOT_BYTES, MAX_DATA_BYTES);
    if (workspace_bytes) bytes = smaller(bytes, workspace_bytes / PAGE_BYTES * PAGE_BYTES);
    return bytes && slot_bytes(world, bytes) ? bytes : 0;
}

sc_engine *sc_open(int rank, int world, void *const *segments, size_t segment_bytes, void *control) {
    sc_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return NULL;
    engine->rank = rank;
    engine->world = world;
    engine->slot_bytes = slot_bytes(world, segment_bytes);
    engine->data_bytes = engine->slot_bytes * (size_t)world;
    engine->timeout_ns = UINT64_MAX;
    engine->control = control;
    engine->record = engine->control + SC_CONTROL_RECORDS + (size_t)rank * SC_RECORD_BYTES;
    for (int peer = 0; peer < world; peer++) {
        char *even = (char *)segments[peer] + sizeof(sc_doorbell);
        char *odd = world == 2 ? (char *)segments[1 - peer] + sizeof(sc_doorbell)
                               : even + mailbox_bytes(world, segment_bytes);
        engine->doorbells[peer] = segments[peer];
        engine->mailboxes[0][peer] = (sc_mailbox *)even;
        engine->mailboxes[1][peer] = (sc_mailbox *)odd;
    }
    return engine;
}

void sc_close(sc_engine *engine) { free(engine); }

void sc_set_timeout(sc_engine *engine, uint64_t timeout_ns) { engine->timeout_ns = timeout_ns; }

static sc_algorithm *algorithm_of(const sc_call *call) {
    if (call->collective == SC_ALL_GATHER) return sc_all_gather;
    if (call->collective == SC_REDUCE_SCATTER) return sc_reduce_scatter;
    return call->algorithm == SC_TWO_SHOT ? sc_two_shot : sc_one_shot;
}

int sc_run(sc_engine *engine, const sc_call *call, const void *source, void *target, sc_host *host) {
    char *record = engine->record;
    uint64_t number = atomic_load_explicit(word_at(record, SC_RECORD_CALL), memory_order_relaxed) + 1;
    engine->signature = call->signature | number % (1 << SC_TAG_BITS);
    engine->host = host;
    atomic_store_explicit(word_at(record, SC_RECORD_SIGNATURE), engine->signature, memory_order_relaxed);
    atomic_store_explicit(word_at(record, SC_RECORD_CALL), number, memory_order_release);

    /* A handshake may stand for a dtype that the engine does not know. */
    bool moves_data = call->algorithm != SC_HANDSHAKE && call->count;
    size_t bytes = moves_data ? call->count * element_bytes(call->dtype) : 0;
    if (bytes * (size_t)engine->world > 2 * BRIEF_BYTES) host->will_block(host);
    int fault = moves_data ? algorithm_of(call)(engine, call, source, target, bytes) : sc_step(engine);
    if (!fault) {
        atomic_store_explicit(word_at(record, SC_RECORD_DONE), number, memory_order_release);
        return 0;
    }

    atomic_store_explicit(word_at(record, SC_RECORD_FAULTS) + fault, 1, memory_order_release);
    if (target && call->count && call->dtype <= SC_INT64) {
        size_t pieces = call->collective == SC_ALL_GATHER ? (size_t)engine->world : 1;
        memset(target, 0xFF, pieces * call->count * element_bytes(call->dtype));
    }
    return fault;
}
