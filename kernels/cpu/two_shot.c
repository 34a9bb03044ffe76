/* All-reduce as a pipeline over chunks, for large messages. Each rank owns one shard of a chunk.
 *
 * 1. Stage: copy each peer's shard into that peer's slot of this rank's outbox.
 * 2. After a step, reduce: combine this rank's shard, into the target and its own slot of the outbox.
 * 3. After another, collect: copy the peers' results into the target.
 *
 * A norm takes the sums in order, so all of them in phase 3. This rank's own wait for that in private memory.
 * An input in the heap is not staged, and a target in the heap gets the results straight from their owners.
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

static bool has_chunk(const sc_engine *engine, const sc_message *message, size_t chunk) {
    return chunk * engine->data_bytes < message->bytes;
}

/* Two ranks stage a chunk in the very lines from which they collect the one two before. The loop that reduces does
 * both as well, while each line is in the nearest cache. */
static bool relays(const sc_engine *engine, const sc_call *call, const sc_message *message, size_t turn) {
    bool is_plain = !call->norm && !offered_source(engine, engine->rank) && !offered_target(engine, engine->rank);
    bool is_whole = (turn + 1) * engine->data_bytes <= message->bytes;
    return engine->world == 2 && turn >= 2 && is_plain && is_whole && !call->tuning.uses_memcpy;
}

static sc_relay relay_for(sc_engine *engine, const sc_message *message, size_t turn) {
    int peer = 1 - engine->rank;
    size_t start = shard_of(engine, message->bytes, turn, peer).start;
    return (sc_relay){message->target + start - 2 * engine->data_bytes, slot(engine, outbox(engine), peer), message->source + start};
}

static void stage(sc_engine *engine, const sc_call *call, const char *source, size_t bytes, size_t chunk) {
    for (int peer = 0; peer < engine->world; peer++) {
        sc_span shard = shard_of(engine, bytes, chunk, peer);
        if (peer != engine->rank) sc_copy(call, slot(engine, outbox(engine), peer), source + shard.start, shard.bytes);
    }
}

static void reduce(sc_engine *engine, const sc_call *call, const sc_message *message, size_t turn) {
    sc_span shard = shard_of(engine, message->bytes, turn - 1, engine->rank);
    const char *inputs[SC_MAX_CPU_RANKS];
    char *copies[SC_MAX_CPU_RANKS];
    int count = 0;
    bool is_collected = false;
    for (int peer = 0; peer < engine->world; peer++) {
        const char *from = peer == engine->rank ? message->source : offered_source(engine, peer);
        inputs[peer] = from ? from + shard.start : slot(engine, inbox(engine, peer), engine->rank);
        if (peer == engine->rank) continue;
        if (offered_target(engine, peer)) copies[count++] = offered_target(engine, peer) + shard.start;
        else is_collected = true;
    }
    if (is_collected) copies[count++] = slot(engine, outbox(engine), engine->rank);
    char *result = call->norm ? engine->own_sums : message->target + shard.start;
    if (relays(engine, call, message, turn))
        sc_reduce_and_relay(call, inputs, shard.bytes, result, copies[0], relay_for(engine, message, turn));
    else
        sc_reduce(call, inputs, engine->world, shard.bytes, result, count ? copies[0] : NULL);
    for (int i = 1; i < count; i++) sc_copy(call, copies[i], result, shard.bytes);
}

static void collect(sc_engine *engine, const sc_call *call, char *target, size_t bytes, size_t chunk) {
    for (int peer = 0; peer < engine->world; peer++) {
        sc_span shard = shard_of(engine, bytes, chunk, peer);
        const char *sums = peer == engine->rank ? engine->own_sums : slot(engine, inbox(engine, peer), peer);
        if (call->norm) sc_normalise(call, &sums, 1, shard.start, shard.bytes);
        else if (peer != engine->rank) sc_copy(call, target + shard.start, sums, shard.bytes);
    }
}

static void send(sc_engine *engine, const sc_call *call, const sc_message *message, size_t turn) {
    if (has_chunk(engine, message, turn) && !offered_source(engine, engine->rank) && !relays(engine, call, message, turn))
        stage(engine, call, message->source, message->bytes, turn);
    if (turn > 0) reduce(engine, call, message, turn);
}

static bool receive(sc_engine *engine, const sc_call *call, const sc_message *message, size_t turn) {
    if (turn > 0 && !offered_target(engine, engine->rank) && !relays(engine, call, message, turn + 1))
        collect(engine, call, message->target, message->bytes, turn - 1);
    return has_chunk(engine, message, turn);
}

KERNEL(two_shot, .takes_sources = true, .takes_targets = true)
