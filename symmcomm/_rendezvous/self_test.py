"""Runs the real kernels on the real mappings against known answers."""

import functools
from collections.abc import Sequence

import torch

from .._dispatch.calls import Call, dtype_name
from .._dispatch.choose import Route
from .._engines.base import Engine
from .._errors import name_ranks
from .._health.control import Control

DEADLINE_S = 5.0
_BYTES = 8192 + 20  # more than one block, and a ragged end
_ROUNDS = 2  # the second reuses the first's memory, which shows stale reads, and takes the other inbox


def _inputs(world: int, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Alike on every rank, and inexact enough that another order of summation gives other bits."""
    count = _BYTES // dtype.itemsize
    index = torch.arange(world * count, device="cpu").view(world, count) + seed * 7919
    return ((index * index % 65521 - 32760).float() / 37).to(dtype)


def self_test(engine: Engine, control: Control, routes: Sequence[tuple[torch.dtype, Route]]) -> None:
    """Raises if a kernel gives up or is wrong. It runs them all first, so that no peer is left waiting."""
    wrong = []
    for seed, (dtype, route) in enumerate(case for case in routes for _ in range(_ROUNDS)):
        inputs = _inputs(control.world, dtype, seed)
        expected = functools.reduce(torch.add, inputs.float()).to(dtype)
        tensor = inputs[control.rank].to(engine.device, copy=True)
        call = Call("all_reduce", dtype, tensor.numel())
        engine.run(engine.prepare(call, route), tensor.data_ptr(), tensor.data_ptr())
        name = f"{route.algorithm} ({route.kernels}, {dtype_name(dtype)})"
        if not engine.drain(2 * DEADLINE_S):
            raise RuntimeError(f"the device did not finish {name}")
        if control.troubled():
            missing = control.record(control.rank).missing
            control.raise_abort()
            raise RuntimeError(
                wrong[0]
                if wrong
                else f"{name} heard nothing from {name_ranks(missing) if missing else 'a peer'}"
            )
        if not torch.equal(tensor.cpu(), expected):
            wrong.append(f"{name} gave wrong sums")
    if wrong:
        raise RuntimeError(wrong[0])
