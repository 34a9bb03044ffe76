"""A test double for a machine with NVIDIA GPUs. docs/virtual-node.md describes it."""
