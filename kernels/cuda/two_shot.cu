// Two-shot all-reduce. Rank r owns shard r of the message. Link bytes per rank: 2 N (W-1)/W.
//   1. Copy the peers' shards of the input to this rank's buffer.
//   2. Entry barrier: every peer's copy is complete.
//   3. Read the own shard from every peer, reduce, and write the result back over what was read.
//   4. Exit barrier: every peer's result has arrived, and no peer still reads this buffer.
//   5. Copy the peers' shards from this rank's buffer to the output.
#include "reduce.cuh"
#include "sync.cuh"

KERNEL(two_shot) {
    Call call(args);
    const u32 bytes = ARG(BYTES), shard = shard_bytes(bytes);
    const u64 buffer = call.buffer(call.rank);

    if (call.ok()) FOR_OWN_OFFSETS(inside, shard) {
        Vector pieces[SC_WORLD];
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) {
            u32 offset = call.peer_after(step) * shard + inside;
            if (offset < bytes) pieces[step] = load_tensor(args, ARG(SOURCE), offset);
        }
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) {
            u32 offset = call.peer_after(step) * shard + inside;
            if (offset < bytes) store_vector(buffer + offset, pieces[step]);
        }
    }
    call.entry_barrier();
    if (call.ok()) FOR_OWN_OFFSETS(inside, shard) {
        u32 offset = call.rank * shard + inside;
        if (offset >= bytes) break;
        Vector inputs[SC_WORLD];
        call.read_peers(inputs, offset, ARG(SOURCE), offset);
        Vector result = reduce(inputs, ARG(OP));
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) store_vector(call.buffer(call.peer_after(step)) + offset, result);
        store_tensor(args, ARG(TARGET), offset, result);
    }
    call.exit_barrier();
    if (call.ok()) FOR_OWN_OFFSETS(inside, shard) {
        Vector pieces[SC_WORLD] = {};
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) {
            u32 offset = call.peer_after(step) * shard + inside;
            load_vector_if(pieces[step], buffer + offset, offset < bytes);
        }
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) {
            u32 offset = call.peer_after(step) * shard + inside;
            if (offset < bytes) store_tensor(args, ARG(TARGET), offset, pieces[step]);
        }
    }
    call.leave();
}
