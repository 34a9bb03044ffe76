"""The CUDA engine. Nothing here is imported until a CUDA communicator is built."""
