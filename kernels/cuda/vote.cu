// Ends a kernel's self-test, in stream order, so that the host need not wait for it.
//   1. Compare what the kernel wrote (the source) with the known answer (the target).
//   2. Exchange signatures. A rank that found a difference sends none and fails, which poisons its next call.
//   3. Add the test's launches (the stride) to those that the user's count of calls leaves out.
#include "sync.cuh"

KERNEL(vote) {
    Call call(args);
    u32 difference = 0;
    if (call.ok()) FOR_OWN_OFFSETS(offset, u32(ARG(BYTES))) {
        Vector found = load_tensor(args, ARG(SOURCE), offset), known = load_tensor(args, ARG(TARGET), offset);
#pragma unroll
        for (int i = 0; i < 4; ++i) difference |= found.word[i] ^ known.word[i];
    }
    if (__syncthreads_or(difference)) call.fault = SC_FAULT_WRONG;
    call.announce();
    call.agree();
    if (call.ok() && threadIdx.x == 0) {
        u64 tests = call.record() + SC_RECORD_TESTS;
        store_relaxed_sys(tests, load_relaxed_sys(tests) + ARG(STRIDE));
    }
    call.leave();
}
