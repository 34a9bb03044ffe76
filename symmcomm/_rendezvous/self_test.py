"""Runs the real kernels on the real mappings against known answers."""

import functools
from collections.abc import Sequence

import torch

from .._dispatch.calls import Call, dtype_name
from .._dispatch.choose import Policy, Route, choose, common_routes
from .._engines.base import Engine
from .._errors import name_ranks
from .._health.control import Control
from .._health.diagnosis import stalled
from .votes import Declined

DEADLINE_S = 5.0
_BYTES = 8192 + 20  # more than one block, and a ragged end
_ROUNDS = 2  # the second reuses the first's memory, which shows stale reads, and takes the other inbox


def _inputs(world: int, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """Alike on every rank, and inexact enough that another order of summation gives other bits."""
    count = _BYTES // dtype.itemsize
    index = torch.arange(world * count, device="cpu").view(world, count) + seed * 7919
    return ((index * index % 65521 - 32760).float() / 37).to(dtype)


def routes(policy: Policy) -> list[tuple[torch.dtype, Route]]:
    """What `auto` can choose, after one-shot. That shows whose reads are bad, even if `auto` only pushes."""
    one_shot = choose(policy, Call("all_reduce", torch.float32, 1), "one_shot")._replace(reason="")
    return list(dict.fromkeys([(torch.float32, one_shot), *common_routes(policy)]))


def self_test(engine: Engine, control: Control, routes: Sequence[tuple[torch.dtype, Route]]) -> str | None:
    """Raises if a kernel is wrong or cannot run here. Returns the one that gave up waiting, if any."""
    try:
        for seed, (dtype, route) in enumerate(case for case in routes for _ in range(_ROUNDS)):
            inputs = _inputs(control.world, dtype, seed)
            tensor = inputs[control.rank].to(engine.device, copy=True)
            name = f"{route.algorithm} ({route.kernels}, {dtype_name(dtype)})"
            prepared = engine.prepare(Call("all_reduce", dtype, tensor.numel()), route)
            status = engine.run(prepared, tensor.data_ptr(), tensor.data_ptr())
            if not engine.drain(2 * DEADLINE_S):
                raise RuntimeError(f"the device did not finish {name}")
            if control.record(control.rank).faults:
                return name  # peers run out their own deadlines, so `judge` sees who each one never heard
            if status:
                raise RuntimeError(f"launching {name} gave {engine.name_error(status)}")
            if not torch.equal(tensor.cpu(), functools.reduce(torch.add, inputs.float()).to(dtype)):
                raise RuntimeError(f"{name} gave wrong sums")
    except BaseException:
        control.raise_abort()  # so that no peer waits out the deadline
        raise
    return None


def judge(control: Control, gave_up: Sequence[str | None]) -> None:
    """Takes what `self_test` returned on every rank. By then the records are final, so all judge alike."""
    if any(gave_up):
        records = control.records()
        _, name = min((record.call, name) for record, name in zip(records, gave_up, strict=True) if name)
        silent = stalled(records) or set(range(control.world))
        raise Declined(f"the self-test failed: {name} heard nothing from {name_ranks(silent)}", silent)
