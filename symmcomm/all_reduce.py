"""`symmcomm.all_reduce`: the drop-in for `torch.distributed.all_reduce`."""

from ._api import all_reduce

__all__ = ["all_reduce"]
