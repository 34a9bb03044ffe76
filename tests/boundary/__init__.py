"""The promises at the boundary with PyTorch, by every way in."""
