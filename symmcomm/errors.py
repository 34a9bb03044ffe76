"""The exceptions of a failed collective."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.distributed import DistBackendError

__all__ = [
    "AbortedError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "MismatchError",
    "PeerLostError",
    "RankState",
]


@dataclass(frozen=True)
class RankState:
    """Where one rank stood when a call failed."""

    state: str
    """`dead`, `not_entered`, `in_progress`, `done`, `mismatched` or `device_error`."""
    last_call: int
    """The number of the last call it entered, counted from 1."""
    signature: str
    """That call, such as `all_reduce (bf16, 4096 elements, sum, one_shot)`; empty before the first."""


class CollectiveError(DistBackendError):
    """A collective failed. Every survivor raises the same one, and the communicator stays failed.

    `culprits` holds the group ranks at fault, and `states` one `RankState` per rank.
    """

    def __init__(self, message: str, culprits: Iterable[int] = (), states: Iterable[RankState] = ()) -> None:
        super().__init__(message)
        self.culprits = tuple(culprits)
        self.states = tuple(states)


class PeerLostError(CollectiveError):
    """A rank died, or closed its communicator before a call that needed it."""


class CollectiveTimeoutError(CollectiveError):
    """A rank did not enter a call, or did not finish its part, within the timeout."""


class MismatchError(CollectiveError):
    """Ranks disagreed about a call's kind, size, dtype, op or algorithm."""


class AbortedError(CollectiveError):
    """A rank called `abort()`, was interrupted during a call, or closed with calls unfinished."""
