// Broadcast of N bytes from the root. Link bytes: N for each other rank, so (W-1) N out of the root.
//   1. The root copies the input to its buffer.
//   2. Entry barrier: that copy is complete.
//   3. The others copy the root's buffer to the output.
//   4. Exit barrier: no peer still reads that buffer when the next call refills it.
#include "sync.cuh"

KERNEL(broadcast) {
    Call call(args);
    const u32 bytes = ARG(BYTES), root = ARG(ROOT);

    if (call.rank == root) call.stage();
    call.entry_barrier();
    if (call.ok() && call.rank != root) FOR_OWN_OFFSETS(offset, bytes) {
        Vector piece = {};
        load_vector_if(piece, call.buffer(root) + offset, true);
        store_tensor(args, ARG(TARGET), offset, piece);
    }
    call.exit_barrier();
    call.leave();
}
