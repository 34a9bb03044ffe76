"""What happens in one schedule: healthy sequences of calls, and each way in which a call can fail.

A scenario raises a `Finding`, or returns whether the schedule got as far as what the scenario is about.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from symmcomm._engines.cuda import launches
from symmcomm.kernels import layout

from .machine import Finding, Rules, Status
from .ranks import Outcome, Ranks
from .requests import Request

_TICK_NS = 2 * layout.PATIENCE_NS
_SHORT_TIMEOUT_NS = 2 * _TICK_NS
_NO_TIMEOUT_NS = 1 << 60
_MOST_TICKS = 40  # far less than a failed block waits for its siblings, so that wait never ends a run


@dataclass(frozen=True)
class Stage:
    ranks: Ranks
    rng: random.Random
    subject: Callable[[], Request]  # draws a call of the kernel under test
    other: Callable[[], Request]  # and one of any kernel that talks to peers
    victim: int

    @property
    def survivors(self) -> list[int]:
        return [rank for rank in self.ranks.all if rank != self.victim]

    def warm_up(self) -> None:
        """A healthy call first, so that flags, slots and parity are not as they started."""
        outcomes = self.ranks.call(self.other()) if self.rng.random() < 0.5 else []
        self.ranks.machine.finish()
        self.expect_success(outcomes)

    def run_into_call(self, request: Request) -> list[Outcome]:
        """Queues a call and one more, and pauses somewhere in the victim's first."""
        outcomes = self.ranks.call(request) + self.ranks.call(self.subject())
        kernel = launches.variant(request.world, request.kernel.stem, request.kernel.language, request.dtype)
        threads = 32 if request.kernel.stem == "handshake" else kernel.threads
        turns = self.rng.randint(1, threads * self.rng.choice((1, 4, 8, 12)))
        self.ranks.machine.run(self.ranks.streams[self.victim], turns)
        return outcomes

    def freeze(self, ranks: Sequence[int], frozen: bool = True) -> None:
        for rank in ranks:
            self.ranks.machine.freeze(self.ranks.streams[rank], frozen)

    def finish_in_time(self) -> None:
        for _ in range(_MOST_TICKS):
            if self.ranks.machine.run() == Status.FINISHED:
                return
            self.ranks.machine.pass_time(_TICK_NS)
        raise self.ranks.machine.deadlock()

    def expect_faults(self, rank: int, *allowed: set[int]) -> None:
        if (faults := self.ranks.faults(rank)) not in allowed:
            wanted = " or ".join(str(sorted(each)) for each in allowed)
            raise Finding("wrong fault", f"rank {rank} recorded the faults {sorted(faults)}, not {wanted}")

    def expect_success(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self.expect_faults(outcome.rank, set())
            if not outcome.succeeded():
                raise Finding("wrong result", f"{outcome.name} gave NaN: {outcome.request}")

    def expect_nan(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.succeeded() and outcome.request.call.elements:
                raise Finding("wrong result", f"{outcome.name} did not fail: {outcome.request}")

    def expect_success_then_nan(self, outcomes: Sequence[Outcome], fault: int, poisoned: int = -1) -> bool:
        """Each rank's calls are right until one fails, which it records. Returns whether any rank did."""
        for rank in self.ranks.all:
            own = [outcome for outcome in outcomes if outcome.rank == rank]
            good = next((index for index, outcome in enumerate(own) if not outcome.succeeded()), len(own))
            self.expect_nan(own[good:])
            if rank == poisoned or not own[0].request.call.elements:
                self.expect_faults(rank, set(), {fault})
            else:
                self.expect_faults(rank, {fault} if own[good:] else set())
        return any(self.ranks.faults(rank) for rank in self.ranks.all)


def healthy(stage: Stage) -> bool:
    """Calls that change size, grid and algorithm, all queued at once."""
    draws = [
        stage.subject,
        *(stage.rng.choice((stage.subject, stage.other)) for _ in range(stage.rng.randint(2, 4))),
    ]
    stage.rng.shuffle(draws)
    outcomes = [outcome for draw in draws for outcome in stage.ranks.call(draw())]
    stage.ranks.machine.finish()
    stage.expect_success(outcomes)
    return True


def slow(stage: Stage) -> bool:
    """A rank stops in mid-call for long enough that its peers read the clock, and then goes on."""
    outcomes = stage.run_into_call(stage.subject())
    stage.freeze([stage.victim])
    for _ in range(2):
        waited = stage.ranks.machine.run() == Status.IDLE
        stage.ranks.machine.pass_time(_TICK_NS)
    stage.freeze([stage.victim], False)
    stage.ranks.machine.finish()
    stage.expect_success(outcomes)
    return waited


def _lose_rank(stage: Stage, fault: int) -> bool:
    stage.warm_up()
    outcomes = stage.run_into_call(stage.subject())
    stage.freeze([stage.victim])
    if fault == layout.FAULT_STOPPED:
        stage.ranks.raise_abort()
    stage.finish_in_time()
    stage.freeze([stage.victim], False)
    stage.finish_in_time()
    return stage.expect_success_then_nan(outcomes, fault)


def aborted(stage: Stage) -> bool:
    """The host raises the abort word while a rank is stopped in mid-call."""
    return _lose_rank(stage, layout.FAULT_STOPPED)


def frozen(stage: Stage) -> bool:
    """A rank stops in mid-call until its peers have timed out, and then goes on."""
    return _lose_rank(stage, layout.FAULT_TIMEOUT)


def absent(stage: Stage) -> bool:
    """A rank never makes the call."""
    stage.warm_up()
    outcomes = [
        each for draw in (stage.subject, stage.other) for each in stage.ranks.call(draw(), stage.survivors)
    ]
    stage.finish_in_time()
    stage.expect_nan(outcomes)
    for rank in stage.survivors:
        stage.expect_faults(rank, {layout.FAULT_TIMEOUT})
        if (missing := stage.ranks.missing(rank)) != {stage.victim}:
            raise Finding("wrong fault", f"rank {rank} blames ranks {sorted(missing)}, not {stage.victim}")
    return True


def mismatched(stage: Stage) -> bool:
    """A rank makes another call, often with another grid. It must notice with no help from the clock."""
    stage.warm_up()
    agreed, odd = stage.subject(), stage.rng.choice((stage.subject, stage.other))()
    if agreed.call == odd.call:
        return False
    outcomes = stage.ranks.call(agreed, stage.survivors) + stage.ranks.call(odd, [stage.victim])
    outcomes += stage.ranks.call(stage.other())
    stage.ranks.machine.run()
    stage.expect_faults(stage.victim, {layout.FAULT_MISMATCH})
    # As its host now would. A block may be waiting for one whose sibling failed first and poisoned it out.
    stage.ranks.raise_abort()
    stage.finish_in_time()
    stage.expect_nan(outcomes)
    for rank in stage.survivors:
        stage.expect_faults(rank, {layout.FAULT_MISMATCH}, {layout.FAULT_MISMATCH, layout.FAULT_STOPPED})
    return True


def poisoned(stage: Stage) -> bool:
    """A rank closes in mid-call. Then all do, shared memory goes, and a graph is replayed too late."""
    ranks, machine = stage.ranks, stage.ranks.machine
    outcomes = stage.run_into_call(stage.subject())
    ranks.raise_abort()
    ranks.poison(stage.victim)
    stage.finish_in_time()
    interrupted = stage.expect_success_then_nan(outcomes, layout.FAULT_STOPPED, poisoned=stage.victim)
    for rank in stage.survivors:
        ranks.poison(rank)
    machine.finish()
    for rank in stage.survivors:
        if not (sequence := ranks.recorded(rank, layout.RECORD_SEQUENCE)) or sequence & layout.SEQUENCE_BUSY:
            raise Finding(
                "wrong fault", f"rank {rank} is idle, and its poison reports the sequence word {sequence:#x}"
            )
    ranks.unmap_shared_memory()
    outcomes = ranks.call(stage.subject())
    machine.finish()
    stage.expect_nan(outcomes)
    return interrupted


def overlapping(stage: Stage) -> bool:
    """A rank starts a call on another stream while one waits. The host aborts; peers may yet come."""
    ranks, machine, victim = stage.ranks, stage.ranks.machine, stage.victim
    stage.warm_up()
    first = ranks.call(stage.subject())
    stage.freeze(stage.survivors)
    machine.run()
    second = ranks.call_on(victim, machine.stream(victim), stage.subject())
    machine.run()
    stage.expect_faults(victim, {layout.FAULT_OVERLAP})
    ranks.raise_abort()
    if stage.rng.random() < 0.5:
        stage.finish_in_time()
        stage.expect_nan([first[victim], second])
    else:
        stage.freeze(stage.survivors, False)
        stage.finish_in_time()
        stage.expect_nan([second])
        for outcome in first:
            outcome.succeeded()  # either way will do, but nothing in between
    return True


@dataclass(frozen=True)
class Scenario:
    play: Callable[[Stage], bool]
    timeout_ns: int = _NO_TIMEOUT_NS
    rules: Rules = field(default_factory=Rules)


SCENARIOS = {
    "healthy": Scenario(healthy),
    "slow": Scenario(slow),
    "aborted": Scenario(aborted),
    "frozen": Scenario(frozen, _SHORT_TIMEOUT_NS),
    "absent": Scenario(absent, _SHORT_TIMEOUT_NS),
    # Ranks that disagree on the size push to overlapping slots, which nobody will read.
    "mismatched": Scenario(mismatched, rules=Rules(stores_ordered=False)),
    "poisoned": Scenario(poisoned),
    "overlapping": Scenario(overlapping),
}
