"""The handle of an asynchronous call."""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _C
from .._base.waiting import wait_until
from .._engines.interface import DeviceError, Event
from .._health.monitor import Monitor
from .._torch.fixes import show_if_asked
from .._torch.modes import hidden_from_dynamo
from ..errors import CollectiveError
from .queue import Worker

Finish = Callable[[float], bool]  # whether the results were complete in that many seconds; raises a failure

_GIVE_UP_S = 0.2  # for a kernel to see the abort word and fill its output; a stalled GPU never does
_SPIN_S = 0.001


class StillRunningError(TimeoutError, RuntimeError):
    """Says that a wait's own time is up. Handlers written for `torch.distributed` catch the second base."""


class Completion:
    """Tells when a call that was queued on a GPU has ended."""

    __slots__ = ("_succeeded", "event", "monitor", "stream", "tensors")

    def __init__(self, event: Event | _C.Event, monitor: Monitor) -> None:
        self.event, self.monitor, self._succeeded = event, monitor, False
        self.stream: torch.Stream | None = None  # if it runs on the side stream
        self.tensors: Sequence[Any] = ()  # whose memory the caller's stream must not reuse yet

    def __call__(self, seconds: float) -> bool:
        if self.event.capture:
            self.join()  # nothing runs during a capture, so all that a wait can do is add an edge
            return True
        return self._succeeded or wait_until(self._poll, seconds, _SPIN_S)

    def join(self) -> None:
        self.event.join()
        self.tensors = ()

    def _reached(self) -> bool:
        try:
            return self.event.reached()
        except DeviceError as error:
            raise self.monitor.report_device_error(error.code).error() from error

    def _poll(self) -> bool:
        failure = self.monitor.failure()
        reached = wait_until(self._reached, _GIVE_UP_S) if failure else self._reached()
        # A kernel records its fault before it ends. With none, the result is good whatever failed later.
        if reached and not self.monitor.gave_up():
            self._succeeded, self.tensors = True, ()
        elif reached or failure:
            raise self.monitor.settle().error()
        return reached


class _Future(torch.futures.Future[list[torch.Tensor]]):
    """Completes in the notifier or in `wait`, whichever is first: a callback can hold up the notifier."""

    def __init__(self, results: list[torch.Tensor], finish: Finish) -> None:
        self._gpu = results[0].device if results and results[0].is_cuda else None
        super().__init__(devices=[self._gpu] if self._gpu else None)
        self._results, self._finish, self._claim = results, finish, threading.Lock()

    def complete(self) -> None:
        try:
            self._finish(math.inf)
        except Exception as error:
            if self._claim.acquire(blocking=False):
                # The collector cannot see what C++ holds, so an error with a traceback would keep this
                # future and its caller's frames for ever. `wait` and `value` raise their own.
                bare = copy.copy(error) if isinstance(error, CollectiveError) else RuntimeError(str(error))
                self.set_exception(bare)  # type: ignore[arg-type]
        else:
            if self._claim.acquire(blocking=False):
                # Callbacks get this thread's current device, which on a new thread is GPU 0.
                with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
                    self.set_result(self._results)

    def wait(self) -> list[torch.Tensor]:
        self.complete()
        self._finish(0)
        return super().wait()

    def value(self) -> list[torch.Tensor]:
        if self.done():
            self._finish(0)
        return super().value()


def at_once(seconds: float) -> bool:
    return True


@hidden_from_dynamo
class Work(dist.Work):
    """Follows an asynchronous call.

    `new_work` makes it, since an `__init__` would cost a small call's time.
    """

    __slots__ = ("_finish", "_future", "_notifier", "_of_backend", "_results")
    _results: list[torch.Tensor]
    _finish: Finish
    _notifier: Worker | None
    _future: _Future | None
    _of_backend: bool  # then, as with NCCL, waiting for a GPU orders the stream and leaves the host free

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Blocks until the results are complete, on any stream. Raises if the call failed."""
        if (finish := self._finish) is at_once:
            return True
        if self._of_backend and type(finish) is Completion and not timeout:
            finish.join()
            finish.monitor.check()
            return True
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not finish(seconds or math.inf):  # to torch, zero means no limit
            raise StillRunningError(f"the call is still running after {seconds:g} s")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """Returns whether the call has finished or failed."""
        with contextlib.suppress(Exception):  # wait() raises it
            return self._finish(0)
        return True

    def exception(self) -> Exception | None:
        """Returns the call's error, if it has failed by now."""
        try:
            self._finish(0)
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        """Returns False once the call has failed."""
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        """Waits, and returns the result tensors."""
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """Returns a future of the result tensors, which completes or fails with the call."""
        show_if_asked(self)
        if self._of_backend and type(finish := self._finish) is Completion:
            finish.monitor.check()
            with finish.stream or contextlib.nullcontext():  # which those who wait for it then follow
                (future := _Future(self._results, at_once)).complete()
            return future
        if self._future is None:
            self._future = _Future(self._results, self._finish)
            if self._notifier and not self.is_completed():
                self._notifier.submit(self._future.complete)
            else:
                self._future.complete()
        # Only an exception from a callback fails a future for C++ too. DDP would take one that was set from
        # Python for the result.
        may_fail = self._of_backend and self._notifier
        return self._future.then(lambda _: self.result()) if may_fail else self._future


def new_work(results: list[torch.Tensor], finish: Finish = at_once, notifier: Worker | None = None) -> Work:
    """Makes a `Work`. Its future is completed by the `notifier`, or else by whoever asks for it."""
    work = Work()
    work._results, work._finish, work._notifier = results, finish, notifier
    work._future, work._of_backend = None, False
    return work


def join_works(results: list[torch.Tensor], parts: Sequence[dist.Work], notifier: Worker | None) -> Work:
    """Makes one `Work` of several. It waits for them in order, so a failure spares the wait for the rest."""

    def finish(seconds: float) -> bool:
        for part in parts:
            if not seconds and not part.is_completed():
                return False
            part.wait(*[timedelta(seconds=seconds)] if 0 < seconds < math.inf else ())
        return True

    return new_work(results, finish, notifier)
