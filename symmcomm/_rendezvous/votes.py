"""Votes: every step of set-up ends in one, so that all ranks go on or all stop for the same reason."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist

from .._environment import log
from .._errors import CollectiveError, CollectiveTimeoutError, PeerLostError, RankState, name_ranks

Ballot = dict[str, Any]  # holds "value" or "problem"


class Declined(Exception):
    """The ranks agreed not to use the kernels."""

    def __init__(self, reason: str, culprits: Iterable[int]) -> None:
        super().__init__(reason)
        self.culprits = tuple(sorted(culprits))


def attempt(action: Callable[[], Any]) -> Ballot:
    try:
        return {"value": action()}
    except Exception as error:
        log.debug("a set-up step failed", exc_info=True)
        return {"problem": (str(error) or type(error).__name__)[:500]}


def tally(step: str, ballots: Sequence[Ballot]) -> list[Any]:
    """Every rank's value. Raises `Declined` if any had a problem."""
    problems = defaultdict(list)
    for rank, ballot in enumerate(ballots):
        if "problem" in ballot:
            problems[ballot["problem"]].append(rank)
    if problems:
        causes = "; ".join(f"{name_ranks(ranks)}: {problem}" for problem, ranks in problems.items())
        raise Declined(f"{step} failed on {causes}", (rank for ranks in problems.values() for rank in ranks))
    return [ballot["value"] for ballot in ballots]


def absence(step: str, ranks: Sequence[int], world: int, waited: float | None) -> CollectiveError:
    """The error for ranks that did not vote within `waited` seconds, or, with None, that died."""
    state = "dead" if waited is None else "not_entered"
    states = [RankState(state if rank in ranks else "in_progress", 0, "") for rank in range(world)]
    if waited is None:
        return PeerLostError(
            f"set-up failed: {name_ranks(ranks)} died before the vote on {step}", ranks, states
        )
    message = f"set-up timed out after {waited:g} s: {name_ranks(ranks)} never reached the vote on {step}"
    return CollectiveTimeoutError(message, ranks, states)


class StoreVotes:
    """The first votes, until the ranks are connected."""

    def __init__(self, store: dist.Store, rank: int, world: int) -> None:
        # Keys outlive a communicator, and even a process group, so each construction gets its own.
        generation = store.add(f"symmcomm/{world}/generation/{rank}", 1)
        self._store = dist.PrefixStore(f"symmcomm/{world}/{generation}/", store)
        self._rank, self._world = rank, world

    def exchange(
        self, step: str, ballot: Ballot, timeout: float, idle: Callable[[], list[int]]
    ) -> list[Ballot]:
        """`idle` runs between polls, and returns the ranks that it knows to be dead."""
        store, outcome = self._store, f"{step}/absent"
        keys = [f"{step}/{rank}" for rank in range(self._world)]
        store.set(keys[self._rank], json.dumps(ballot))
        # Polled, because a store's own wait ignores Ctrl-C and blocks its other users.
        deadline, pause = time.monotonic() + timeout, 0.0002
        absent: list[int] = []
        waited: float | None = timeout
        while not store.check(keys) and not store.check([outcome]):
            if absent := idle():
                waited = None
                break
            if time.monotonic() > deadline:
                absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
                break
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        # The first rank to decide decides for all, so one that arrives at the deadline splits nobody.
        absent, waited = json.loads(store.compare_set(outcome, "", json.dumps([absent, waited])))
        if absent:
            raise absence(step, absent, self._world, waited)
        return [json.loads(store.get(key)) for key in keys]
