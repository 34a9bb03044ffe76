"""Ways in from other software: torch.distributed and the inference servers."""
