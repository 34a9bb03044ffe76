"""The `symmcomm` backend of `torch.distributed`."""

NAME = "symmcomm"
