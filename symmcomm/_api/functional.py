"""The drop-in for `torch.distributed.all_reduce`."""

from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from .._plan.collectives import ALL_REDUCE, FOREIGN, PLAIN
from .._runtime.overlap import check_writable
from .._runtime.work import join_works
from .._torch.distributed import HAS_HOOKS, world
from .._torch.modes import outside_the_graph
from .._torch.native import is_tracing
from .._torch.tensors import has_plain_memory, is_fake
from . import calls, tracing
from .checks import check_tensor, op_name
from .communicator import Op
from .options import resolve_group
from .registry import entry_of, get_communicator, group_handle, latest


def all_reduce(
    tensor: torch.Tensor, op: Op = "sum", group: dist.ProcessGroup | None = None, async_op: bool = False
) -> dist.Work | None:
    """Combines `tensor` across the group's ranks, in place. Returns `None`, or with `async_op` a `Work`.

    The first call on each group and device builds a `Communicator` with default options, which takes a
    moment and cannot happen during CUDA graph capture. `op` is `"sum"`, `"avg"`, `"max"`, `"min"` or a
    `ReduceOp`.
    """
    if not (is_dynamo_compiling() or async_op):
        # The table checks the tensor's device in a fraction of the time that Python takes to ask for it.
        communicator = latest.get(id(world.default_pg if group is None else group))
        if communicator and communicator._all_reduce(tensor, tensor, op, "auto", False):
            return None
    elif async_op and is_dynamo_compiling():
        return outside_the_graph(all_reduce, tensor, op, group, async_op)
    if not isinstance(tensor, torch.Tensor):
        raise _refuse(group, TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}"))
    is_member = is_dynamo_compiling() or group is not dist.GroupMember.NON_GROUP_MEMBER
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    if is_dynamo_compiling() or (is_tracing() and is_member and is_strided):
        done = tracing.record(group_handle(group), 0, ALL_REDUCE, [tensor, tensor], async_op, (op, "auto"))
    elif is_member and (tensor.is_cpu or tensor.is_cuda) and not is_fake(tensor):
        done = _eagerly(tensor, op, resolve_group(group), async_op)
    else:
        done = dist.all_reduce(tensor, _reduce_op(op, tensor, group), group, async_op)
    return done if async_op else None


def _refuse(group: Any, error: Exception) -> Exception:
    """Notes a refusal for the peers, who may be in the call, most likely on the device of the last one."""
    communicator = not is_dynamo_compiling() and latest.get(id(world.default_pg if group is None else group))
    return communicator._refuse(error) if communicator else error


def _reduce_op(op: Op, tensor: torch.Tensor, group: Any) -> Any:
    try:
        name = op_name(op, tensor.dtype)
    except (TypeError, ValueError) as error:
        raise _refuse(group, error) from None
    return getattr(dist.ReduceOp, name.upper()) if isinstance(op, str) else op


def _eagerly(tensor: torch.Tensor, op: Op, group: dist.ProcessGroup, async_op: bool) -> Any:
    entry, device, is_plain = entry_of(group), tensor.device, has_plain_memory(tensor)
    ordering, communicator = entry.ordering, entry.communicators.get(device)
    has_our_backend = entry.has_our_backend(device)  # which sees the group's calls itself
    if not communicator or ordering.starter.is_behind():
        reduce_op = _reduce_op(op, tensor, group)  # a bad op must not cost a set-up
        if async_op and tensor.is_cpu and has_our_backend:  # which defers the call
            return dist.all_reduce(tensor, reduce_op, group, async_op)
        if async_op and is_plain and tensor.is_cpu and HAS_HOOKS:
            check_tensor("tensor", tensor, device)
            check_writable("tensor", tensor)
            latest.pop(id(group), None)  # so that no later call overtakes it
            memory = tensor.data

            def issue() -> dist.Work:
                return get_communicator(group, device).all_reduce(memory, op, async_op=True)

            ordering.hook()
            return ordering.keep_ahead(ordering.starter.defer([tensor], issue))
        communicator = get_communicator(group, device)
    latest[id(group)], executor = communicator, communicator._executor
    if not is_plain:
        reduce_op, handshake = _reduce_op(op, tensor, group), None
        if not has_our_backend:
            calls.refuse_if_exact(executor, FOREIGN.name)
            handshake = communicator._submit(FOREIGN, PLAIN, async_op)
        theirs = dist.all_reduce(tensor, reduce_op, group, async_op)
        notifier = executor.notifier if tensor.is_cpu else None
        return join_works([tensor], [handshake, theirs], notifier) if handshake and theirs else theirs
    call = ALL_REDUCE, [tensor, tensor], async_op, (op, "auto")
    if not (async_op and HAS_HOOKS):
        return communicator._run(*call)
    run = communicator._run
    work = executor.side_stream.run([tensor], run, call) if tensor.is_cuda else run(*call)
    return work if has_our_backend else ordering.keep_ahead(work)
