"""Adapters for torch.distributed, torch.compile and inference servers."""
