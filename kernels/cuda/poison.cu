// Closes the communicator on the device: every block that enters from now on fails at once, touching
// only the state. The sequence word goes to the host, which sees from it whether a call is still running.
#include "message.cuh"

KERNEL(poison) {
    wait_for_previous_kernel();
    if (threadIdx.x) return;
    u64 sequence = fetch_or_relaxed_gpu(ARG(STATE) + SC_STATE_SEQUENCE, SC_SEQUENCE_POISONED);
    store_relaxed_sys(ARG(CONTROL) + SC_CONTROL_RECORDS + ARG(RANK) * SC_RECORD_BYTES + SC_RECORD_SEQUENCE, sequence);
}
