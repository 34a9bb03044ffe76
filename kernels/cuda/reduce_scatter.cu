// Reduce-scatter that leaves N bytes on each rank. Link bytes per rank: (W-1) N.
//   1. Copy the peers' pieces of the input to this rank's buffer.
//   2. Entry barrier: every peer's copy is complete.
//   3. Read the own piece from every peer, reduce, write the output.
//   4. Exit barrier: no peer still reads this buffer when the next call refills it.
#include "reduce.cuh"
#include "sync.cuh"

KERNEL(reduce_scatter) {
    Call call(args);
    const u32 bytes = ARG(BYTES), slot = round_up(bytes, SC_SHARD_ALIGNMENT);

    if (call.ok()) FOR_OWN_OFFSETS(offset, bytes) {
        Vector pieces[SC_WORLD];
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step)
            pieces[step] = load_tensor(args, ARG(SOURCE) + call.peer_after(step) * ARG(STRIDE), offset);
#pragma unroll
        for (u32 step = 1; step < SC_WORLD; ++step)
            store_vector(call.buffer(call.rank) + (call.peer_after(step) * slot + offset), pieces[step]);
    }
    call.entry_barrier();
    if (call.ok()) FOR_OWN_OFFSETS(offset, bytes) {
        Vector inputs[SC_WORLD];
        call.read_peers(inputs, call.rank * slot + offset, ARG(SOURCE) + call.rank * ARG(STRIDE), offset);
        store_tensor(args, ARG(TARGET), offset, reduce(inputs, ARG(OP)));
    }
    call.exit_barrier();
    call.leave();
}
