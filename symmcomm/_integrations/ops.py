"""The collectives as custom ops, for compiled graphs.

Each is out of place and declares an ordered effect, so that a compiler neither drops nor reorders it,
forward or backward; effects are ignored on ops that work in place. A graph cannot hold a communicator,
so it holds a handle: a communicator's own, or a process group's, which is looked up at each call.
"""

import torch
import torch.distributed as dist
from torch._library.effects import EffectType
from torch.distributed.distributed_c10d import _resolve_process_group, _world

from .._communicator import Communicator, by_handle
from .._shared import communicators, get_communicator

_DEFAULT_GROUP = "default group"
_NAMED_GROUP = "group "


def handle_of(owner: Communicator | dist.ProcessGroup | None) -> str:
    if isinstance(owner, Communicator):
        return owner._handle
    return _DEFAULT_GROUP if owner is None else _NAMED_GROUP + owner.group_name


def resolve(handle: str, device: torch.device) -> Communicator:
    if handle in by_handle:
        return by_handle[handle]
    if handle == _DEFAULT_GROUP:
        group = _world.default_pg
    elif handle.startswith(_NAMED_GROUP):
        group = _resolve_process_group(handle.removeprefix(_NAMED_GROUP))  # type: ignore[arg-type]
    else:
        raise RuntimeError("this communicator is closed, or belongs to another process")
    return communicators.get((group, device)) or get_communicator(group, device)


def _all_reduce(tensor: torch.Tensor, op: str, algorithm: str, handle: str) -> torch.Tensor:
    out = tensor.new_empty(tensor.shape)
    return resolve(handle, tensor.device).all_reduce(tensor, op, out=out, algorithm=algorithm)


def _all_reduce_coalesced(tensors: list[torch.Tensor], op: str, handle: str) -> list[torch.Tensor]:
    results = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    resolve(handle, tensors[0].device).all_reduce_coalesced(results, op)
    return results


def _resolve_sized(handle: str, device: torch.device, world: int) -> Communicator:
    """The graph's shapes were derived from `world`, and the default group may have changed since."""
    communicator = resolve(handle, device)
    if communicator.world_size != world:
        raise ValueError(f"this call was made for {world} ranks, but its group has {communicator.world_size}")
    return communicator


def _all_gather(tensor: torch.Tensor, world: int, handle: str) -> torch.Tensor:
    return _resolve_sized(handle, tensor.device, world).all_gather(tensor)


def _reduce_scatter(tensor: torch.Tensor, op: str, world: int, handle: str) -> torch.Tensor:
    return _resolve_sized(handle, tensor.device, world).reduce_scatter(tensor, op)


def _all_reduce_rmsnorm(
    tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, handle: str
) -> torch.Tensor:
    """Both results lie in one allocation, and an op's outputs may not share one, so they come stacked."""
    return resolve(handle, tensor.device)._all_reduce_rmsnorm(tensor, residual, weight, eps)


def _gathered(tensor: torch.Tensor, world: int, handle: str) -> torch.Tensor:
    rows, *rest = tensor.shape or (1,)
    return tensor.new_empty((rows * world, *rest))


def _scattered(tensor: torch.Tensor, op: str, world: int, handle: str) -> torch.Tensor:
    rows, *rest = tensor.shape or (0,)  # the real call refuses a shape that does not divide
    return tensor.new_empty((rows // world, *rest))


_library = torch.library.Library("symmcomm", "DEF")
for _real, _fake in (
    (_all_reduce, lambda tensor, *_: tensor.new_empty(tensor.shape)),
    (_all_reduce_coalesced, lambda tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors]),
    (_all_gather, _gathered),
    (_reduce_scatter, _scattered),
    (_all_reduce_rmsnorm, lambda tensor, *_: tensor.new_empty((2, *tensor.shape))),
):
    _name = _real.__name__.removeprefix("_")
    _library.define(
        _name + torch.library.infer_schema(_real, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag]
    )
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"symmcomm::{_name}", _fake, lib=_library)
    _library._register_effectful_op(f"symmcomm::{_name}", EffectType.ORDERED)
