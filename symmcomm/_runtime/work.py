"""The handle of an asynchronous call."""

import contextlib
import copy
import functools
import math
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from .._base.modes import hidden_from_dynamo
from .._base.waiting import wait_until
from .._engines.interface import DeviceError, Marker
from .._health.watchdog import Watchdog
from ..errors import CollectiveError
from .queue import Worker

Finish = Callable[[float], bool]  # whether the results were complete in that many seconds; raises a failure

_GIVE_UP_S = 0.2  # for a kernel to see the abort word and fill its output; a stalled GPU never does
_SPIN_S = 0.001
_FOLLOW_S = 1.0

_follower = Worker("symmcomm-follower")  # of calls that have ended already


class StillRunningError(TimeoutError, RuntimeError):
    """Handlers written for `torch.distributed` catch the second."""


class Completion:
    """When a call that was queued on a device has finished."""

    __slots__ = ("_succeeded", "_watchdog", "marker")

    def __init__(self, marker: Marker, watchdog: Watchdog) -> None:
        self.marker, self._watchdog, self._succeeded = marker, watchdog, False

    def __call__(self, seconds: float) -> bool:
        if self.marker.captured:
            self.marker.join()  # nothing runs during a capture, so all that a wait can do is add an edge
            return True
        return self._succeeded or wait_until(self._poll, seconds, _SPIN_S)

    def join(self) -> None:
        """Has the current stream wait for the call. Raises any failure known so far."""
        self._watchdog.check()
        self.marker.join()

    def _reached(self) -> bool:
        try:
            return self.marker.reached()
        except DeviceError as error:
            raise self._watchdog.report_device_error(error.code).error() from error

    def _poll(self) -> bool:
        failure = self._watchdog.failure()
        reached = wait_until(self._reached, _GIVE_UP_S) if failure else self._reached()
        # A kernel records its fault before it ends. With none, the result is good whatever failed later.
        if reached and not self._watchdog.gave_up():
            self._succeeded = True
        elif reached or failure:
            raise self._watchdog.settle().error()
        return reached


class _Future(torch.futures.Future[list[torch.Tensor]]):
    """Completed by the notifier or by `wait`, whichever is first: a callback can hold up the notifier."""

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


def _at_once(seconds: float) -> bool:
    return True


@hidden_from_dynamo
class Work(dist.Work):
    """Made by `new_work`. An `__init__` written in Python would cost as much as a small call."""

    __slots__ = ("_finish", "_future", "_notifier", "_results")
    _results: list[torch.Tensor]
    _finish: Finish
    _notifier: Worker | None
    _future: _Future | None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Blocks until the results are complete, on any stream. Raises if the call failed."""
        if self._finish is _at_once:
            return True
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not self._finish(seconds or math.inf):  # to torch, zero means no limit
            raise StillRunningError(f"the call is still running after {seconds:g} s")
        return True

    def is_completed(self) -> bool:
        """Whether the call has finished or failed."""
        with contextlib.suppress(Exception):  # wait() raises it
            return self._finish(0)
        return True

    def exception(self) -> Exception | None:
        """The call's error, if it has failed by now."""
        try:
            self._finish(0)
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        """False once the call has failed."""
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        """Waits, and returns the result tensors."""
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """A future of the result tensors. It completes only once they have, and fails if the call does."""
        if self._future is None:
            self._future = _Future(self._results, self._finish)
            if self._notifier and not self.is_completed():
                self._notifier.submit(self._future.complete)
            else:
                self._future.complete()
        return self._future


def new_work(results: list[torch.Tensor], finish: Finish = _at_once, notifier: Worker | None = None) -> Work:
    """With no `notifier`, `finish` never blocks."""
    work = Work()
    work._results = results
    work._finish = finish
    work._notifier = notifier
    work._future = None
    return work


def followed_by(work: Work, action: Callable[[], None]) -> Work:
    """Has another thread run `action` when `work` ends. Waiting for the result gives that thread a moment."""
    once, ended = threading.Lock(), threading.Event()

    def follow() -> None:
        with contextlib.suppress(Exception):  # it is the caller's to see
            work.wait()
        if once.acquire(blocking=False):
            action()
            ended.set()

    def finish(seconds: float) -> bool:
        return work._finish(seconds) and (ended.wait(min(seconds, _FOLLOW_S)) or True)

    (work._notifier or _follower).submit(follow)
    return new_work(work._results, finish, work._notifier)


def join_works(results: list[torch.Tensor], parts: Sequence[dist.Work]) -> Work:
    """Several calls as one.

    It waits for them in order, so an earlier failure spares the wait for the rest.
    """
    work = _Joined()
    work._results, work._parts = results, parts
    work._finish = functools.partial(_finish_all, parts)
    return work


def _finish_all(parts: Sequence[dist.Work], seconds: float) -> bool:
    for part in parts:
        if not seconds and not part.is_completed():
            return False
        if 0 < seconds < math.inf:
            part.wait(timedelta(seconds=seconds))
        else:
            part.wait()
    return True


@hidden_from_dynamo
class _Joined(Work):
    __slots__ = ("_parts",)
    _parts: Sequence[dist.Work]

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if not self._parts or any(tensor.is_cuda for tensor in self._results):
            return _completed(self.result())
        futures = [part.get_future() for part in self._parts]

        def settle(_: object) -> list[torch.Tensor]:
            for future in futures:  # not `wait`: Gloo runs callbacks before it marks its work as complete
                future.value()
            return self._results

        return torch.futures.collect_all(futures).then(settle)


def _completed(results: list[torch.Tensor]) -> torch.futures.Future[list[torch.Tensor]]:
    future = _Future(results, _at_once)
    future.complete()
    return future


@hidden_from_dynamo
class BackendWork(Work):
    """A `Work` as `torch.distributed` expects one: waiting for a GPU only orders the stream."""

    __slots__ = ()

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        if type(finish := self._finish) is not Completion or timeout:
            return finish is _at_once or super().wait(timeout)
        finish.join()
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._finish is _at_once or type(self._finish) is Completion:
            return _completed(self.result())
        # Only an exception from a callback fails a future for C++ too. DDP would take one that was set from
        # Python for the result.
        return super().get_future().then(lambda _: self.result())
