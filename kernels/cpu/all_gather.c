/* All-gather in one step per chunk.
 *
 * 1. Copy the chunk into this rank's outbox.
 * 2. Step.
 * 3. Copy every rank's chunk into that rank's piece of the target.
 *
 * Each rank reads (W - 1) N bytes from its peers, for pieces of N bytes. */
#include "reduce.h"
#include "sync.h"

int sc_all_gather(sc_engine *engine, const sc_call *call, const char *source, char *target, size_t bytes) {
    (void)call;
    for (size_t done = 0; done < bytes; done += engine->data_bytes) {
        size_t chunk = smaller(bytes - done, engine->data_bytes);
        sc_copy(outbox(engine)->data, source + done, chunk);
        int fault = sc_step(engine);
        if (fault) return fault;
        for (int peer = 0; peer < engine->world; peer++) {
            const char *from = peer == engine->rank ? source + done : inbox(engine, peer)->data;
            char *to = target + (size_t)peer * bytes + done;
            if (to != from) sc_copy(to, from, chunk);
        }
    }
    return 0;
}
