"""Small calls with known answers, by which a kernel proves itself before it touches a user's data."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._plan.collectives import Call
from .._plan.planner import CallPlan, round_up
from ..kernels import layout

ROUNDS = 2  # the second reuses the first's memory, which shows stale reads, and takes the other inbox
_BYTES = 8192 + 20  # more than one block, and a ragged end
# These two fit one launch in the smallest workspace.
_BATCH, _ROWS = (5, 16, 51), (2, 72)
_EPS = 0.25
_COMBINE: dict[str, Any] = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum}


class Trial(NamedTuple):
    """All its buffers lie in one run of bytes, with gaps that nothing may write."""

    call: Call
    before: torch.Tensor
    after: torch.Tensor
    spans: tuple[slice, ...]

    def buffers(self, memory: torch.Tensor) -> list[torch.Tensor]:
        return [memory[span] for span in self.spans]


def small_call(like: Call, world: int, turn: int, op: str | None = None) -> Call:
    """A call that takes the same kernel as `like` does under the same plan."""
    collective, dtype = like.collective, like.dtype
    if not like.elements:
        return like
    if collective.normalises:
        return Call(collective, dtype, _ROWS[0] * _ROWS[1], "sum", (_ROWS[1], _EPS))
    op = op or ("sum", "max")[turn % 2 * collective.reduces]
    if collective.batched:
        return Call(collective, dtype, sum(_BATCH), op, _BATCH)
    details = ((world - 1) * (turn % 2),) * len(collective.details)  # a root
    return Call(collective, dtype, (_BYTES + (dtype.itemsize == 1)) // dtype.itemsize, op, details)


def _values(call: Call, rows: int, count: int, seed: int) -> torch.Tensor:
    """Alike on every rank, and inexact enough that another order of summation gives other bits."""
    count *= 1 if call.collective.reduces else call.dtype.itemsize
    index = torch.arange(rows * count).view(rows, count) + seed * 7919
    values = index * index % 65521 - 32760
    if not call.collective.reduces:
        return values.to(torch.uint8)
    if call.collective.normalises:  # squares of small whole numbers add up alike in any order
        return (values % 7 - 3).to(call.dtype)
    return (values.float() / 37).to(call.dtype)


def _reduce(inputs: torch.Tensor, op: str) -> torch.Tensor:
    wide = inputs.float() if inputs.itemsize == 2 else inputs
    total = functools.reduce(_COMBINE[op], wide)
    return (total / torch.full_like(total, len(inputs)) if op == "avg" else total).to(inputs.dtype)


def _answers(
    call: Call, plan: CallPlan, rank: int, world: int, seed: int
) -> Sequence[tuple[torch.Tensor | None, torch.Tensor]]:
    """What each buffer holds before, if that matters, and after."""
    collective = call.collective
    inputs = _values(call, world, call.elements * collective.pieces(0, world), seed)
    own = inputs[rank]
    if collective.reduces:
        result = _reduce(inputs, call.op).chunk(collective.pieces(0, world))[
            rank % collective.pieces(0, world)
        ]
    else:
        result = inputs[int(call.detail("src"))] if collective.details else inputs.flatten()
    if collective.batched and not plan.packed:
        return list(zip(own.split(_BATCH), result.split(_BATCH), strict=True))
    if not collective.normalises:
        # A root writes nothing, since its callers always work in place.
        return [(own, own), (own if collective.details else None, result)]
    residual, weight = _values(call, 2, call.elements, seed + 1)
    weight, rows = weight[: _ROWS[1]], (result + residual).view(_ROWS).float()
    scale = 1 / (rows.square().sum(-1, keepdim=True) / torch.full((1, 1), _ROWS[1]) + _EPS).sqrt()
    normed = result if plan.norm == "torch" else weight * (rows * scale).to(call.dtype)
    added = result + residual
    summed = result if plan.falls_back else None  # as the process group would have left it
    return [
        (own, own),
        (summed, normed),
        (residual, residual),
        (weight, weight),
        (added if plan.norm == "torch" else None, added),
    ]


@functools.lru_cache(256)
def trial(call: Call, plan: CallPlan, rank: int, world: int, seed: int) -> Trial:
    answers = _answers(call, plan, rank, world, seed) if call.elements else []
    starts = [
        0,
        *itertools.accumulate(round_up(after.nbytes + 1, layout.VECTOR_BYTES) for _, after in answers),
    ]
    spans = tuple(
        slice(start, start + after.nbytes) for start, (_, after) in zip(starts, answers, strict=False)
    )
    memories = torch.full((2, starts[-1] + layout.VECTOR_BYTES), 0x5A, dtype=torch.uint8)
    for span, contents in zip(spans, answers, strict=True):
        for memory, content in zip(memories, contents, strict=True):
            if content is not None:
                memory[span] = content.flatten().view(torch.uint8)
    return Trial(call, memories[0], memories[1], spans)
