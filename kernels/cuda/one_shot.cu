// One-shot all-reduce. Link bytes per rank: (W-1) N.
//   1. Copy the input to this rank's buffer.
//   2. Entry barrier: every peer's copy is complete.
//   3. Read every peer's buffer, reduce, write the output.
//   4. Exit barrier: no peer still reads this buffer when the next call refills it.
#include "reduce.cuh"
#include "sync.cuh"

KERNEL(one_shot) {
    Call call(args);
    const u32 bytes = ARG(BYTES);

    call.stage();
    call.entry_barrier();
    if (call.ok()) FOR_OWN_OFFSETS(offset, bytes) {
        Vector inputs[SC_WORLD];
        call.read_buffers(inputs, offset);
        store_tensor(args, ARG(TARGET), offset, reduce(inputs, ARG(OP)));
    }
    call.exit_barrier();
    call.leave();
}
