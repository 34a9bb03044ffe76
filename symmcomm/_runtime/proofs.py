"""Tests a kernel that was loaded on demand, just ahead of its first call.

The trials and the votes on them are launches in the call's stream, so the host waits for no peer. They
carry the call's own signature, so a rank that is late or disagrees shows as it would in the call itself. A
wrong result poisons the communicator before the call can start.
"""

from collections.abc import Hashable, Iterable

import torch

from .. import _C
from .._engines.interface import Engine
from .._plan.signature import SELF_TEST
from . import trials
from .requests import Prepared

Step = tuple[_C.Launches, list[torch.Tensor]]

_tested_here: set[tuple[torch.device, Hashable]] = set()  # by any communicator of this process


class Proofs:
    """All ranks make the same calls in the same order, so they have tested the same kernels at each."""

    def __init__(
        self, engine: Engine, device: torch.device, rank: int, world: int, tested: Iterable[Hashable]
    ) -> None:
        self._engine, self._device, self._rank, self._world = engine, device, rank, world
        self._tested: set[Hashable] = set()
        self.add(tested)

    def add(self, kernels: Iterable[Hashable]) -> None:
        self._tested.update(kernels)
        _tested_here.update((self._device, kernel) for kernel in self._tested)

    def covers(self, prepared: Prepared) -> bool:
        return prepared.program.kernels <= self._tested

    def steps(self, prepared: Prepared) -> list[Step]:
        """What must run before the call. It sends nothing."""
        if self.covers(prepared):
            return []
        if self._engine.capturing():  # a test would run again at each replay
            if untested := [
                str(k) for k in prepared.program.kernels if (self._device, k) not in _tested_here
            ]:
                raise RuntimeError(
                    f"kernel {untested[0]} is not tested yet, and cannot be during CUDA graph capture:"
                    " make the same call once on every rank before capturing"
                )
            return []
        steps: list[Step] = []
        signature, plan = prepared.signature | SELF_TEST, prepared.plan._replace(reason="")
        for turn in range(trials.ROUNDS):
            call = trials.small_call(prepared.call, self._world, turn)
            trial = trials.trial(call, plan, self._rank, self._world, turn)
            program = self._engine.prepare(call, plan, signature)
            found, known = (each.to(self._device, non_blocking=True) for each in (trial.before, trial.after))
            steps += [
                (each, trial.buffers(found)) for each in (program.launches, program.after_fallback) if each
            ]
            steps.append((self._engine.prepare_vote(signature, len(found), program.numbers), [found, known]))
        return steps
