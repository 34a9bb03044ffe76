"""Watches a communicator's peers and device, and settles the verdict when something fails."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping

from .._environment import log
from .._errors import CollectiveError
from ..kernels import layout
from .control import Control
from .diagnosis import Context, Verdict, diagnose, left_too_early, settled

_POLL_S = 0.05
_LAST_CALL_S = 0.1  # a rank may exit abruptly once its own part is done; the others get this long to finish
_REPORT_S = 0.2  # for ranks to see the abort word and say what they were waiting for
_STALL_REPORT_S = 0.5  # longer, since after a timeout a rank's silence makes it the culprit
_CLOSED = Verdict(CollectiveError, "the call failed while its communicator was being closed", (), ())


class Monitor:
    """`peers` are sockets that carry nothing more, so one turns readable only when its rank is gone.

    `device_error` returns the driver's sticky error, or 0. It is None on a CPU, where a failed call
    reports itself and so nothing needs polling.
    """

    def __init__(
        self,
        control: Control,
        peers: Mapping[int, socket.socket],
        context: Context,
        device_error: Callable[[], int] | None = None,
    ) -> None:
        self.control = control
        self._peers, self._context, self._device_error = peers, context, device_error
        self._verdict: Verdict | None = None
        self._left = False  # from then on the control block may be unmapped
        self._lock = threading.RLock()  # a signal handler may call abort()
        self._wake = os.eventfd(0, os.EFD_CLOEXEC)
        self._threads = [threading.Thread(target=self._watch, name="symmcomm-watchdog", daemon=True)]
        if device_error:
            # A driver call can block behind a waiting kernel, which only the watchdog can release.
            self._threads.append(
                threading.Thread(target=self._probe, args=[device_error], name="symmcomm-device", daemon=True)
            )
        for thread in self._threads:
            thread.start()

    def failure(self) -> Verdict | None:
        """Reads host memory only."""
        with self._lock:
            if self._verdict is None and not self._left and self.control.troubled():
                return self.settle()
            return self._verdict

    def check(self) -> None:
        if verdict := self.failure():
            raise verdict.error()

    def spoiled(self) -> bool:
        """Whether a call of this rank that has ended may have given up. If not, their results are good."""
        with self._lock:
            if self._left:
                return self._verdict is not None
            return bool(self.control.record(self.control.rank).faults - {layout.FAULT_INTERRUPTED})

    def abort(self) -> None:
        self._report(layout.RECORD_FAULTS + 8 * layout.FAULT_INTERRUPTED, 1)

    def report_device_error(self, code: int) -> Verdict:
        return self._report(layout.RECORD_DEVICE_ERROR, code)

    def _report(self, field: int, value: int) -> Verdict:
        with self._lock:
            if not self._left:
                self.control.set_own(field, value)
            return self.settle()

    def settle(self) -> Verdict:
        """Stops every rank's waits, and returns the verdict that all of them get."""
        with self._lock:
            if self._verdict is None and not self._left:
                self.control.raise_abort()
                self._verdict = Verdict.decode(self.control.verdict() or self._investigate())
                log.info("rank %d: %s", self.control.rank, self._verdict.message)
            return self._verdict or _CLOSED

    def _investigate(self) -> bytes:
        start = time.monotonic()
        while True:
            # Dead ranks first: one that exits on reading the verdict must not be blamed in another.
            dead, records = self._dead(), self.control.records()
            if verdict := self.control.verdict():
                return verdict
            stall = any(layout.FAULT_TIMEOUT in record.faults for record in records)
            if settled(records, dead) or time.monotonic() - start > (_STALL_REPORT_S if stall else _REPORT_S):
                return self.control.propose(diagnose(records, dead, self._context).encode())
            time.sleep(0.002)

    def _gone(self, known: frozenset[int] = frozenset(), seconds: float | None = 0) -> frozenset[int]:
        """`known`, and the other peers whose socket has closed. Waits that long for one, or for `leave`."""
        poller = select.poll()
        ranks = {peer.fileno(): rank for rank, peer in self._peers.items() if rank not in known}
        for descriptor in (*ranks, self._wake):
            poller.register(descriptor, select.POLLIN)
        events = poller.poll(None if seconds is None else seconds * 1000)
        return known | {ranks[descriptor] for descriptor, _ in events if descriptor in ranks}

    def _dead(self) -> set[int]:
        return {rank for rank in self._gone() if not self.control.record(rank).left}

    def _stopping(self, seconds: float = 0) -> bool:
        poller = select.poll()
        poller.register(self._wake, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def _watch(self) -> None:
        gone: frozenset[int] = frozenset()
        while True:
            gone = self._gone(gone, _POLL_S if gone or self._device_error else None)
            if self._stopping() or self.failure():
                return
            if gone and (
                left_too_early(self.control.records()) or (self._dead() and not self._stopping(_LAST_CALL_S))
            ):
                self.settle()
                return

    def _probe(self, device_error: Callable[[], int]) -> None:
        while not self._stopping(_POLL_S) and self._verdict is None:
            if code := device_error():
                self.report_device_error(code)

    def leave(self) -> None:
        """Tells peers that this rank completed its calls, so that only later ones fail. Stops watching."""
        with self._lock:
            self.failure()  # a Work that outlives the communicator still learns of it
            self._left = True
            self.control.set_own(layout.RECORD_DONE, self.control.own(layout.RECORD_CALL))
            self.control.set_own(layout.RECORD_LEFT, 1)
        # Now, because freeing GPU memory can block; and not by closing, because a child may hold a copy.
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_WR)
        os.eventfd_write(self._wake, 1)
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        """After `leave`, or in a forked child, where another thread may have held the lock."""
        self._left, self._lock = True, threading.RLock()
        self.control.close()
        os.close(self._wake)
        for peer in self._peers.values():
            peer.close()
