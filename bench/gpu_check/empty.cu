// The floor under every kernel's time: it is launched as they are, and only waits for the one before it.
#include "../../kernels/cuda/message.cuh"

KERNEL(empty) { wait_for_previous_kernel(); }
