/* Reduce-scatter in one step per chunk.
 *
 * 1. Copy a chunk of each peer's piece into that peer's slot of this rank's outbox.
 * 2. Step.
 * 3. Reduce this rank's slot of every inbox, and its own input, into the target.
 *
 * Each rank reads (W - 1) N bytes from its peers, for pieces of N bytes. */
#include <string.h>

#include "reduce.h"
#include "sync.h"

int sc_reduce_scatter(sc_engine *engine, const sc_call *call, const char *source, char *target, size_t bytes) {
    size_t rank = (size_t)engine->rank, world = (size_t)engine->world, slot = engine->slot_bytes;
    const char *inputs[SC_MAX_CPU_RANKS];
    for (size_t done = 0; done < bytes; done += slot) {
        size_t chunk = smaller(bytes - done, slot);
        for (size_t peer = 0; peer < world; peer++)
            if (peer != rank) memcpy(outbox(engine)->data + peer * slot, source + peer * bytes + done, chunk);
        int fault = sc_step(engine);
        if (fault) return fault;
        for (int peer = 0; peer < engine->world; peer++) inputs[peer] = inbox(engine, peer)->data + rank * slot;
        inputs[rank] = source + rank * bytes + done;
        sc_reduce(call, inputs, engine->world, chunk, target + done, NULL);
    }
    return 0;
}
