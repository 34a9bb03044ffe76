// Push two-shot all-reduce: two link crossings and no barrier. Rank r owns shard r of the message.
// Link bytes per rank: 2 N (W-1)/W.
//   1. Write each peer's shard of the input to that peer's scatter inbox.
//   2. Poll the own scatter inbox, reduce, write the result to every peer's gather inbox and the output.
//   3. Poll the own gather inbox and copy it to the output.
#include "reduce.cuh"
#include "sync.cuh"

KERNEL(push_two_shot) {
    Call call(args);
    call.announce();
    const u32 bytes = ARG(BYTES), shard = shard_bytes(bytes);

    if (call.ok()) FOR_OWN_OFFSETS(inside, shard) {
        Vector pieces[SC_WORLD];
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) {
            u32 offset = call.peer_after(step) * shard + inside;
            if (offset < bytes) pieces[step] = load_tensor(args, ARG(SOURCE), offset);
        }
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step) {
            u32 peer = call.peer_after(step);
            if (peer * shard + inside < bytes)
                store_vector_relaxed_sys(call.inbox(peer, SC_SCATTER_REGION) + (call.rank * shard + inside),
                                         escape_marker(pieces[step]));
        }
    }
    call.agree();
    if (call.ok()) FOR_OWN_OFFSETS(inside, shard) {
        u32 offset = call.rank * shard + inside;
        if (offset >= bytes) break;
        Vector inputs[SC_WORLD];
        splat(inputs, escape_marker(load_tensor(args, ARG(SOURCE), offset)));
        call.receive(inputs, call.inbox(call.rank, SC_SCATTER_REGION) + inside, shard, call.all_peers());
        if (!call.ok()) break;
        Vector result = escape_marker(reduce(inputs, ARG(OP)));
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step)
            store_vector_relaxed_sys(call.inbox(call.peer_after(step), SC_GATHER_REGION) + offset, result);
        store_tensor(args, ARG(TARGET), offset, result);
    }
    if (call.ok()) FOR_OWN_OFFSETS(inside, shard) {
        u32 senders = 0;
#pragma unroll
        for (u32 peer = 0; peer < SC_WORLD; ++peer) senders |= u32(peer * shard + inside < bytes) << peer;
        senders &= call.all_peers();
        Vector results[SC_WORLD] = {};
        call.receive(results, call.inbox(call.rank, SC_GATHER_REGION) + inside, shard, senders);
        if (!call.ok()) break;
#pragma unroll
        for (u32 peer = 0; peer < SC_WORLD; ++peer)
            if (senders >> peer & 1) store_tensor(args, ARG(TARGET), peer * shard + inside, results[peer]);
    }
    call.leave();
}
