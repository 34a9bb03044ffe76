// Push one-shot all-reduce: one link crossing and no barrier. Link bytes per rank: (W-1) N.
//   1. Write the input to this rank's slot of every peer's inbox.
//   2. Poll the own inbox until no word is the marker, restore the marker, reduce, write the output.
// Calls alternate between two inboxes: a peer reuses one only after hearing from this rank's next call.
#include "reduce.cuh"
#include "sync.cuh"

KERNEL(push_one_shot) {
    Call call(args);
    call.announce();
    const u32 bytes = ARG(BYTES), slot = round_up(bytes, SC_SHARD_ALIGNMENT);

    if (call.ok()) FOR_OWN_OFFSETS(offset, bytes) {
        Vector input = escape_marker(load_tensor(args, ARG(SOURCE), offset));
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step)
            store_vector_relaxed_sys(call.inbox(call.peer_after(step), SC_SCATTER_REGION) + (call.rank * slot + offset), input);
    }
    call.agree();
    if (call.ok()) FOR_OWN_OFFSETS(offset, bytes) {
        Vector inputs[SC_WORLD];
        splat(inputs, escape_marker(load_tensor(args, ARG(SOURCE), offset)));
        call.receive(inputs, call.inbox(call.rank, SC_SCATTER_REGION) + offset, slot, call.all_peers());
        if (!call.ok()) break;
        store_tensor(args, ARG(TARGET), offset, reduce(inputs, ARG(OP)));
    }
    call.leave();
}
