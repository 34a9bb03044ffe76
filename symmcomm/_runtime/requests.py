"""A prepared call, and a request to run one on given memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _C
from .._engines.interface import Program
from .._plan.collectives import Call
from .._plan.planner import CallPlan
from .staging import Buffer, alias


class Prepared(_C.Prepared):
    call: Call
    plan: CallPlan
    signature: int
    program: Program


class Request(NamedTuple):
    prepared: Prepared
    buffers: Sequence[Buffer]
    op: Any = "sum"  # the caller's own, since a ReduceOp may carry a factor
    handed_on: bool = False  # only the handshake is wanted: the caller gives the call to the process group

    @property
    def needs_fallback(self) -> bool:
        return self.prepared.plan.falls_back and not self.handed_on

    def targets(self, rank: int) -> list[torch.Tensor]:
        buffers = () if self.prepared.call.is_root(rank) else self.buffers
        return [part for buffer in buffers if buffer.written for part in buffer.parts]

    def storages(self) -> set[int]:
        return {part.untyped_storage().data_ptr() for buffer in self.buffers for part in buffer.parts}


def request(
    prepared: Prepared, tensors: Sequence[torch.Tensor | list[torch.Tensor]], op: Any = "sum"
) -> Request:
    """`tensors` has a tensor, or a list that makes it up, for each buffer; for a batch, the batch."""
    parts = [[alias(part) for part in (each if isinstance(each, list) else [each])] for each in tensors]
    collective = prepared.call.collective
    if not tensors:
        buffers = []
    elif prepared.plan.packed:
        buffers = [Buffer([part for (part,) in parts], read=True, written=True)] * 2
    elif collective.batched:
        buffers = [Buffer(each, read=True, written=True) for each in parts]
    else:
        buffers = [
            Buffer(each, not form.written, form.written)
            for each, form in zip(parts, collective.buffers, strict=True)
        ]
        if tensors[0] is tensors[1]:
            buffers[:2] = [Buffer(parts[0], read=True, written=True)] * 2
    return Request(prepared, buffers, op, handed_on=not collective.algorithms)
