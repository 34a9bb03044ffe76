"""What the public calls become under `torch.compile`. Only tracing imports this, and with it the compiler.

As in eager mode, autograd does not see the collectives.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._communicator import Communicator, Op
from .._dispatch.calls import OPS
from .._tensors import op_name
from .ops import handle_of

_ops = torch.ops.symmcomm
_REDUCE_OPS = [(name, getattr(dist.ReduceOp, name.upper())) for name in OPS if name != "premul_sum"]


@torch.compiler.disable(reason="a graph cannot hold a Work, so call the collective without async_op")
def eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _checked_name(op: Op, dtype: torch.dtype) -> str:
    return op_name(op, dtype)


def _name(op: Op, dtype: torch.dtype) -> str:
    """Older compilers can compare a `ReduceOp`, but cannot take it for a constant."""
    for name, known in _REDUCE_OPS:
        if op is known:
            return _checked_name(name, dtype)
    return _checked_name(op, dtype)


def _deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """The compiler removes the copy unless `out` outlives the graph."""
    if out is None:
        return result
    # A copy would broadcast or convert.
    if out.dtype != result.dtype:
        raise TypeError("out must have the input's dtype")
    if out.shape != result.shape:
        raise ValueError("out must have the result's shape")
    out.detach().copy_(result)
    return out


def all_reduce(
    owner: Communicator | dist.ProcessGroup | None,
    tensor: torch.Tensor,
    op: Op,
    out: torch.Tensor | None = None,
    algorithm: str = "auto",
) -> torch.Tensor:
    result = _ops.all_reduce(tensor.detach(), _name(op, tensor.dtype), algorithm, handle_of(owner))
    return _deliver(result, tensor if out is None else out)


def all_reduce_coalesced(owner: Communicator, tensors: Iterable[torch.Tensor], op: Op) -> list[torch.Tensor]:
    tensors = list(tensors)
    if not tensors:
        return tensors
    sources = [tensor.detach() for tensor in tensors]
    results = _ops.all_reduce_coalesced(sources, _name(op, tensors[0].dtype), handle_of(owner))
    return [_deliver(result, tensor) for result, tensor in zip(results, tensors, strict=True)]


def all_gather(owner: Communicator, tensor: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return _deliver(_ops.all_gather(tensor.detach(), owner.world_size, handle_of(owner)), out)


def reduce_scatter(
    owner: Communicator, tensor: torch.Tensor, op: Op, out: torch.Tensor | None
) -> torch.Tensor:
    name = _name(op, tensor.dtype)
    return _deliver(_ops.reduce_scatter(tensor.detach(), name, owner.world_size, handle_of(owner)), out)


def all_reduce_rmsnorm(
    owner: Communicator, tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    both = _ops.all_reduce_rmsnorm(tensor.detach(), residual.detach(), weight.detach(), eps, handle_of(owner))
    return both[0], both[1]
