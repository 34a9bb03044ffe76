"""The engines that run a call: CUDA, CPU and the fallback."""
