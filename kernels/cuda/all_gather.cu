// All-gather of N bytes from each rank. Link bytes per rank: (W-1) N.
//   1. Copy the input to this rank's buffer.
//   2. Entry barrier: every peer's copy is complete.
//   3. Copy every rank's buffer to its piece of the output.
//   4. Exit barrier: no peer still reads this buffer when the next call refills it.
#include "sync.cuh"

KERNEL(all_gather) {
    Call call(args);
    const u32 bytes = ARG(BYTES);

    call.stage();
    call.entry_barrier();
    if (call.ok()) FOR_OWN_OFFSETS(offset, bytes) {
        Vector pieces[SC_WORLD];
        call.read_buffers(pieces, offset);
#pragma unroll
        for (u32 peer = 0; peer < SC_WORLD; ++peer) store_tensor(args, ARG(TARGET) + peer * ARG(STRIDE), offset, pieces[peer]);
    }
    call.exit_barrier();
    call.leave();
}
