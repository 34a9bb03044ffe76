"""The fallback: a process group's own collectives, usually NCCL's or Gloo's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._dispatch.calls import Call

# Newer releases of torch deprecate the longer names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Fallback:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        # A group of our own backend would send the call back to us.
        self._group = group = getattr(group, "_native_group", group)
        try:
            self.name = str(group._get_backend(device).name())
        except RuntimeError:  # a group written in Python, or one that will refuse this device itself
            self.name = str(group.name())
        self.stream_ordered = self.name.startswith("nccl")

    def start(self, call: Call, op: Any, source: torch.Tensor, target: torch.Tensor) -> Callable[[], None]:
        """Issues the call on contiguous tensors, and returns what completes it.

        `op` is the caller's own, since a `ReduceOp` may carry a factor.
        """
        divides = call.op == "avg" and not self.stream_ordered  # Gloo's average is missing or partial
        if divides or isinstance(op, str):
            op = getattr(dist.ReduceOp, "SUM" if divides else call.op.upper())
        source, target = source.view(-1), target.view(-1)
        # By position: given `group=`, torch's error logging fails on a group that it did not register.
        options = self._group, not self.stream_ordered
        if call.collective == "all_gather":
            work = _all_gather(target, source, *options)
        elif call.collective == "reduce_scatter":
            work = _reduce_scatter(target, source, op, *options)
        else:
            if target.data_ptr() != source.data_ptr():
                target.copy_(source)
            work = dist.all_reduce(target, op, *options)

        def finish() -> None:
            if work is not None:
                work.wait()
            if divides:
                target.div_(self._group.size())

        return finish
