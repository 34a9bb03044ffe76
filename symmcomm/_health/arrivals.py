"""Finds whom this rank waits for in the calls that a backend forwards to NCCL or Gloo.

Those libraries do not say, and a handshake would make calls block that did not. So each rank only writes down
when it came to a call, by the machine's clock, and compares that with its peers' times later.

Calls are numbered within a *channel*. A rank's sends to one peer are the channel with that peer's number, and
its collectives are the channel with its own. Each channel has a ring of arrivals in the control block.
"""

import contextlib
import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _C
from .._engines.interface import Engine
from ..kernels import layout
from .control import Control
from .waits import Tally

_THEIR_OWN = -1  # as a channel: the one in which each rank has its collectives
_MOST_PENDING = layout.ARRIVALS_IN_RING  # older calls go uncounted, as they do once a ring has come round
_SETTLE_EVERY = _MOST_PENDING // 4  # calls, on a CPU, where an idle watchdog can take a second to wake


class Meeting(NamedTuple):
    """Says where a call's arrivals are written."""

    channel: int | None  # this rank's, or None if nobody waits for its arrival
    awaited: tuple[int, ...]  # the ranks that it waits for
    their_channel: int = _THEIR_OWN


class Arrivals:
    def __init__(self, control: Control, engine: Engine) -> None:
        self._control, self._engine = control, engine
        self.noted = 0  # calls so far
        self._tally, self._waited_ns = Tally(), [0] * control.world
        self._unreached: deque[tuple[Meeting, int, Any]] = deque(maxlen=_MOST_PENDING)  # by the GPU
        self._unsettled: defaultdict[int, deque[tuple[Meeting, int, int]]] = defaultdict(
            lambda: deque(maxlen=_MOST_PENDING)
        )
        self._settling = threading.RLock()  # a signal handler may ask for the statistics
        # A host may be far ahead of its GPU, so there the arrival is an event.
        timed_event = functools.partial(engine.event, True)
        self.mark: Callable[[], Any] = time.monotonic_ns if engine.blocks_host else timed_event

    def note(self, meeting: Meeting, number: int, mark: Any) -> None:
        """Takes a call's number in its channel, and what `mark` returned just before the call."""
        self.noted += 1
        if not self._engine.blocks_host:
            self._unreached.append((meeting, number, mark))
            return
        self._publish(meeting, number, mark)
        if not self.noted % _SETTLE_EVERY:
            self.settle(seconds=0)

    def _publish(self, meeting: Meeting, number: int, time_ns: int) -> None:
        """Writes an arrival down. Only a call that has had to wait joins a queue, to be counted."""
        control, (channel, awaited, their_channel) = self._control, meeting
        if channel is not None:
            _C.write_arrival(control.memory, control.world, control.rank, channel, number, time_ns)
        last = _C.last_arrival(control.memory, control.world, awaited, their_channel, number)
        if not last or last[1] > time_ns:
            # A receive that stays open must not hold up the count of collectives, or of other receives.
            queue = control.rank if their_channel == _THEIR_OWN else awaited[0]
            self._unsettled[queue].append((meeting, number, time_ns))

    def settle(self, seconds: float = 0.5) -> None:
        """Counts the calls to which all have come. It waits that long for a thread that is doing so."""
        if not self._settling.acquire(timeout=seconds):
            return
        try:
            if unreached := list(self._unreached):
                times = self._engine.times_of([mark for _, _, mark in unreached])
                for call, time_ns in zip(unreached, times, strict=False):
                    self._publish(call[0], call[1], time_ns)
                    _drop(self._unreached, call)
            for queue in list(self._unsettled.values()):
                while queue and self._count(*(first := queue[0])):
                    _drop(queue, first)
        finally:
            self._settling.release()

    def _count(self, meeting: Meeting, number: int, own_ns: int) -> bool:
        """Charges a call's wait to the rank that came last. Returns False if one has yet to come."""
        control, (_, awaited, their_channel) = self._control, meeting
        if not (found := _C.last_arrival(control.memory, control.world, awaited, their_channel, number)):
            return False
        if (waited_ns := found[1] - own_ns) > 0:
            self._tally.add(waited_ns)
            self._waited_ns[found[0]] += waited_ns
            if their_channel == _THEIR_OWN:  # a pipeline's stages wait for each other by design
                control.add_forwarded_wait(found[0], waited_ns)
        return True

    def waits(self) -> tuple[Tally, dict[int, float]]:
        """Returns the tally, and the seconds waited for each rank."""
        self.settle()
        return self._tally, {rank: total / 1e9 for rank, total in enumerate(self._waited_ns)}


def _drop(queue: deque[Any], first: object) -> None:
    """Removes the first entry, unless new ones have pushed it out meanwhile."""
    with contextlib.suppress(IndexError):
        if queue[0] is first:
            queue.popleft()
