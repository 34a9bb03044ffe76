"""Counts the calls that a backend passes to NCCL or Gloo as they are, and notes when each began."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._base.environment import log
from ..._health.arrivals import Arrivals, Meeting
from ..._runtime.executor import Executor

POINT_TO_POINT = ("send", "recv", "recv_anysource")  # outside a batch, NCCL orders no collective with them
_ROOTED = frozenset(("reduce", "broadcast", "gather", "gather_single", "scatter"))


class Forwarded:
    """Serves one device. It numbers calls from the group's start, since a communicator may come later."""

    def __init__(self, rank: int, world: int, device: torch.device) -> None:
        self.calls: dict[str, int] = {}
        self.bytes: dict[str, int] = {}
        self._rank, self._with_all = rank, Meeting(rank, tuple(peer for peer in range(world) if peer != rank))
        self._numbers: dict[tuple[str, int] | None, int] = {}
        self._arrivals: Arrivals | None = None
        self._on_gpu = device.type != "cpu"
        self.mark: Callable[[], Any] = lambda: None  # to be called just before a call

    def report_to(self, executor: Executor) -> None:
        executor.cache.forwarded, executor.cache.forwarded_bytes = self.calls, self.bytes
        if not executor.policy.declined:  # or the ranks share no memory, and perhaps no clock
            self._arrivals = executor.arrivals
            self.mark = executor.arrivals.mark

    def count(self, method: str, tensors: Sequence[torch.Tensor], reason: str) -> None:
        size = 0
        for each in tensors:
            size += each.numel() * each.itemsize
        if not (calls := self.calls.get(method, 0)):
            log.info("rank %d: %s of %d bytes is forwarded, since %s", self._rank, method, size, reason)
        self.calls[method], self.bytes[method] = calls + 1, self.bytes.get(method, 0) + size

    def note(self, method: str, arguments: Sequence[Any], mark: Any) -> None:
        """Takes a call that NCCL or Gloo has accepted. One that they refuse has no match on the peers."""
        if mark and self._on_gpu and mark.capture:  # it does not run now
            return
        meeting, sequence = self._with_all, None
        if method in POINT_TO_POINT:
            sends, peer = method == "send", arguments[1]
            # After a receive from any source, nothing says which send a later receive is for.
            if peer not in meeting.awaited or (not sends and "recv_anysource" in self.calls):
                return
            meeting = Meeting(peer, ()) if sends else Meeting(None, (peer,), self._rank)
            sequence = method, peer
        elif method in _ROOTED and (root := arguments[-1].rootRank) != self._rank:
            meeting = Meeting(self._rank, (root,))
        self._numbers[sequence] = number = self._numbers.get(sequence, 0) + 1
        if mark and self._arrivals:
            self._arrivals.note(meeting, number, mark)
