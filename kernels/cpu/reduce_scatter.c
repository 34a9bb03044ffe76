/* Reduce-scatter in one step per chunk.
 *
 * 1. Copy a chunk of each peer's piece into that peer's slot of this rank's outbox.
 * 2. Step.
 * 3. Reduce this rank's slot of every inbox, and its own input, into the target.
 *
 * Each rank reads (W - 1) N bytes from its peers, for pieces of N bytes. */
#include "reduce.h"
#include "sync.h"

/* A sender needs no slot for itself. Without that gap, two ranks reuse the same lines. */
static char *slot(const sc_engine *engine, sc_mailbox *mailbox, int sender, int receiver) {
    return mailbox->data + (size_t)(receiver - (receiver > sender)) * engine->slot_bytes;
}

int sc_reduce_scatter(sc_engine *engine, const sc_call *call, const char *source, char *target, size_t bytes) {
    int rank = engine->rank, world = engine->world;
    const char *inputs[SC_MAX_CPU_RANKS];
    for (size_t done = 0; done < bytes; done += engine->slot_bytes) {
        size_t chunk = smaller(bytes - done, engine->slot_bytes);
        for (int peer = 0; peer < world; peer++) {
            const char *piece = source + (size_t)peer * bytes + done;
            if (peer != rank) sc_copy(slot(engine, outbox(engine), rank, peer), piece, chunk);
        }
        int fault = sc_step(engine);
        if (fault) return fault;
        for (int peer = 0; peer < world; peer++) inputs[peer] = slot(engine, inbox(engine, peer), peer, rank);
        inputs[rank] = source + (size_t)rank * bytes + done;
        sc_reduce(call, inputs, world, chunk, target + done, NULL);
    }
    return 0;
}
