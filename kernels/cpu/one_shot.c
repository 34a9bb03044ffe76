/* All-reduce in one step per chunk, for small messages.
 *
 * 1. Copy the chunk into this rank's outbox.
 * 2. Step.
 * 3. Reduce every peer's copy and this rank's own input into the target.
 *
 * Each rank reads (W - 1) N bytes from its peers. */
#include "reduce.h"
#include "sync.h"

int sc_one_shot(sc_engine *engine, const sc_call *call, const char *source, char *target, size_t bytes) {
    size_t place = bytes <= NOTE_BYTES ? offsetof(sc_mailbox, note) : offsetof(sc_mailbox, data);
    const char *inputs[SC_MAX_CPU_RANKS];
    for (size_t done = 0; done < bytes; done += engine->data_bytes) {
        size_t chunk = smaller(bytes - done, engine->data_bytes);
        sc_copy((char *)outbox(engine) + place, source + done, chunk);
        int fault = sc_step(engine);
        if (fault) return fault;
        for (int peer = 0; peer < engine->world; peer++) inputs[peer] = (char *)inbox(engine, peer) + place;
        inputs[engine->rank] = source + done;
        sc_reduce(call, inputs, engine->world, chunk, target + done, NULL);
    }
    return 0;
}
