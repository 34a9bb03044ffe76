/* All-reduce as a pipeline over chunks, for large messages. Each rank owns one shard of a chunk.
 *
 * 1. Stage: copy each peer's shard into that peer's slot of this rank's outbox.
 * 2. After a step, reduce: combine this rank's shard, into the target and its own slot of the outbox.
 * 3. After another, collect: copy the peers' results into the target.
 *
 * Three chunks are under way at once, so C chunks take C + 1 steps.
 * Each rank reads 2 N (W - 1) / W bytes from its peers. */
#include "reduce.h"
#include "state.h"

/* Shards are whole cache lines, so the last ones of a short chunk may be empty. */
static sc_span shard_of(const sc_engine *engine, size_t bytes, size_t chunk, int owner) {
    size_t start = chunk * engine->data_bytes, left = bytes - start, width = engine->slot_bytes;
    if (left < engine->data_bytes) {
        size_t row = (size_t)engine->world * LINE_BYTES;
        width = (left + row - 1) / row * LINE_BYTES;
    }
    size_t offset = smaller((size_t)owner * width, left);
    return (sc_span){start + offset, smaller(width, left - offset)};
}

static char *slot(const sc_engine *engine, sc_mailbox *mailbox, int owner) {
    return mailbox->data + (size_t)owner * engine->slot_bytes;
}

static void stage(sc_engine *engine, const char *source, size_t bytes, size_t chunk) {
    for (int peer = 0; peer < engine->world; peer++) {
        sc_span shard = shard_of(engine, bytes, chunk, peer);
        if (peer != engine->rank) sc_copy(slot(engine, outbox(engine), peer), source + shard.start, shard.bytes);
    }
}

static void reduce(sc_engine *engine, const sc_call *call, const char *source, char *target, sc_span shard) {
    const char *inputs[SC_MAX_CPU_RANKS];
    for (int peer = 0; peer < engine->world; peer++) inputs[peer] = slot(engine, inbox(engine, peer), engine->rank);
    inputs[engine->rank] = source + shard.start;
    char *result = slot(engine, outbox(engine), engine->rank);
    sc_reduce(call, inputs, engine->world, shard.bytes, target + shard.start, result);
}

static void collect(sc_engine *engine, char *target, size_t bytes, size_t chunk) {
    for (int peer = 0; peer < engine->world; peer++) {
        sc_span shard = shard_of(engine, bytes, chunk, peer);
        if (peer != engine->rank) sc_copy(target + shard.start, slot(engine, inbox(engine, peer), peer), shard.bytes);
    }
}

static bool has_chunk(const sc_engine *engine, const sc_message *message, size_t chunk) {
    return chunk * engine->data_bytes < message->bytes;
}

static void send(sc_engine *engine, const sc_call *call, const sc_message *message, size_t turn) {
    if (has_chunk(engine, message, turn)) stage(engine, message->source, message->bytes, turn);
    if (turn == 0) return;
    reduce(engine, call, message->source, message->target, shard_of(engine, message->bytes, turn - 1, engine->rank));
}

static bool receive(sc_engine *engine, UNUSED const sc_call *call, const sc_message *message, size_t turn) {
    if (turn > 0) collect(engine, message->target, message->bytes, turn - 1);
    return has_chunk(engine, message, turn);
}

KERNEL(two_shot)
