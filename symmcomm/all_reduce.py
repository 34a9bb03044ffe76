"""`symmcomm.all_reduce`: the drop-in for `torch.distributed.all_reduce`."""

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.distributed.distributed_c10d import _world

from ._communicator import Op
from ._shared import communicators, get_communicator, latest
from ._tensors import has_plain_memory, op_name

__all__ = ["all_reduce"]


def all_reduce(
    tensor: torch.Tensor, op: Op = "sum", group: dist.ProcessGroup | None = None, async_op: bool = False
) -> dist.Work | None:
    """Combines `tensor` across the group's ranks, in place. Returns `None`, or with `async_op` a `Work`.

    The first call on each group and device builds a `Communicator` with default options, which takes a
    moment and cannot happen during CUDA graph capture. `op` is `"sum"`, `"avg"`, `"max"`, `"min"` or a
    `ReduceOp`.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    if is_dynamo_compiling():
        from ._integrations import traced

        if async_op:
            return traced.eagerly(all_reduce, tensor, op, group, async_op)
        traced.all_reduce(group, tensor, op)
        return None
    key = _world.default_pg if group is None else group
    if not async_op and (communicator := latest.get(key)):
        # The C path checks the tensor's type and device itself, in a fraction of the time that Python takes.
        try:
            status = communicator._repeat(tensor, op, None, "auto")
        except BaseException:
            communicator._pipeline.interrupted()
            raise
        if status == 0:
            return None
        if status:
            communicator._pipeline.fail(status, tensor)
    communicator = communicators.get((key, tensor.device))
    if communicator is None or type(tensor) is not torch.Tensor or tensor.is_sparse:
        name = op_name(op, tensor.dtype)
        ours = tensor.device.type in ("cpu", "cuda") and has_plain_memory(tensor)
        if not ours or group is dist.GroupMember.NON_GROUP_MEMBER:
            reduce_op = getattr(dist.ReduceOp, name.upper()) if isinstance(op, str) else op
            return dist.all_reduce(tensor, reduce_op, group, async_op)
        communicator = get_communicator(group, tensor.device)
    latest[key] = communicator
    if async_op:
        return communicator.all_reduce(tensor, op, async_op=True)
    communicator.all_reduce(tensor, op)
    return None
