"""Checks, prepares and submits a public call that the table has declined."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._plan import planner
from .._plan.collectives import Call, Collective, How
from .._plan.planner import Plan, from_heap, plan_call
from .._runtime.executor import Executor
from .._runtime.request import Request, flatten
from .._runtime.work import new_work
from .._torch.tensors import Memory, memory_of
from ..errors import CollectiveError
from ..kernels.layout import SHAPE_WHOLE
from . import checks


@contextlib.contextmanager
def refusing(executor: Executor) -> Iterator[None]:
    """Notes an exception as this rank's refusal of a call, which its peers may be waiting in."""
    try:
        yield
    except CollectiveError:
        raise
    except Exception as error:
        executor.refusals.note(error)
        raise


def refuse_if_exact(executor: Executor, what: str) -> None:
    """Raises if `exact` forbids a reduction that a way in would hand to the process group by itself."""
    with refusing(executor):
        planner.refuse_if_exact(executor.policy, f"the kernels cannot make {what}")


def add_results(executor: Executor, collective: Collective, tensors: list[Any]) -> bool:
    """Allocates the results that are still left out, in their places. Returns whether there were any."""
    added = False
    for index, buffer in collective.results.items():
        if tensors[index] is not None:
            continue
        model, added = collective.model_for(buffer, tensors), True
        try:
            piece = checks.piece_shape(collective, model, executor.world)
            shape = checks.buffer_shape(buffer.shape, piece, executor.world)
            tensors[index] = model.new_empty(shape, dtype=buffer.dtype)
        except Exception:
            with refusing(executor):
                checks.check_kind("tensor" if model is tensors[0] else buffer.like, model, executor.device)
                raise
    return added


def _describe(
    collective: Collective, tensors: Sequence[torch.Tensor], elements: int, op: Any, agreed: tuple[float, ...]
) -> Call:
    if not tensors:
        return Call(collective)
    dtype = tensors[0].dtype
    dtypes = tuple(getattr(tensor, "dtype", None) for tensor in tensors if collective.normalises)
    return Call(collective, dtype, elements, checks.op_name(op, dtype), agreed, dtypes)


def _batch_call(collective: Collective, tensors: Sequence[torch.Tensor], op: Any) -> Call:
    sizes = tuple(tensor.numel() for tensor in tensors if tensor.numel())
    return _describe(collective, tensors, sum(sizes), op, sizes)


def _batches(executor: Executor, collective: Collective, op: Any, tensors: Sequence[Any]) -> list[Request]:
    checks.check_batch(tensors, executor.device)
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    return [
        executor.request(
            _batch_call(collective, group, op), "auto", [t for t in group if t.numel()] or group[:1], op
        )
        for group in by_dtype.values()
    ]


def _details(
    collective: Collective, given: Sequence[Any], tensors: Sequence[Any], world: int
) -> tuple[Any, ...]:
    """Checks a broadcast's root or a norm's eps and offset, and adds the norm's hidden size."""
    if collective.normalises:
        eps, *scale, offset, once = given
        return tensors[0].shape[-1], checks.check_eps(eps), *scale, checks.check_weight_offset(offset), once
    return tuple(checks.check_rank("src", each, world) for each in given)


def submit(
    executor: Executor,
    collective: Collective,
    how: How,
    async_op: Any,
    *buffers: Any,
    by_size: bool = False,
    timeout: float | None = None,
) -> Any:
    """Takes and returns what `CallTable.call` does, but never declines."""
    op, algorithm, *details = how
    executor.check_open()
    with refusing(executor):
        if not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a string, not {algorithm!r}")
        if collective.batched:
            if not buffers:
                return new_work([]) if async_op else True
            requests, results = _batches(executor, collective, op, buffers), list(buffers)
        else:
            member, elements, copies = (executor.device, executor.rank, executor.world), 0, False
            if buffers and by_size:
                elements, copies = checks.check_sizes(collective, buffers, *member)
            elif buffers:
                elements = checks.check_buffers(collective, buffers, *member)
            tensors = flatten(buffers) if by_size else buffers
            checked = _details(collective, details, tensors, executor.world)
            call = _describe(collective, tensors, elements, op, checked)
            requests = [executor.request(call, algorithm, buffers, op, copies)]
            results = flatten(buffers[index] for index in collective.results)
        return executor.submit(requests, results, bool(async_op), timeout) or True


def _call_for_plan(executor: Executor, collective: Collective, tensor: Any, op: Any) -> Call:
    """Describes a call that would be planned as the real one is."""
    if not collective.buffers:
        return Call(collective)
    tensors = list(tensor) if collective.batched and isinstance(tensor, list | tuple) else [tensor]
    for each in tensors:
        checks.check_tensor("tensor", each, executor.device)
    if collective.batched:
        if len({each.dtype for each in tensors}) != 1:
            raise ValueError("a batch has one plan for each dtype, so pass tensors of exactly one")
        return _batch_call(collective, tensors, op)
    piece = checks.piece_shape(collective, tensor, executor.world)
    elements = tensor.numel() // (executor.world if collective.buffers[0].shape == SHAPE_WHOLE else 1)
    agreed = tuple(piece[-1] if name == "hidden" else 0 for name in collective.details)
    return _describe(collective, tensors, elements, op if collective.reduces else "sum", agreed)


def plan(executor: Executor, collective: Collective, tensor: Any, op: Any) -> Plan:
    call = _call_for_plan(executor, collective, tensor, op)
    chosen, heap = plan_call(executor.policy, call), executor.engine.heap
    if (
        heap
        and collective.buffers
        and isinstance(tensor, torch.Tensor)
        and memory_of(tensor) == Memory.DENSE
        and heap.holds(tensor)
    ):
        return from_heap(call, chosen, in_place=not collective.normalises)
    return chosen.public()
