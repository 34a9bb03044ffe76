"""Runs a communicator's calls in order, turns an engine's faults into errors, and shuts everything down."""

import atexit
import contextlib
import math
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, cast

import torch

from . import _C
from ._environment import log
from ._errors import CollectiveError
from ._options import Options
from ._rendezvous.meet import Meeting
from ._work import Work, Worker

if TYPE_CHECKING:
    from ._engines.cuda.engine import CudaEngine

_GRACE_S = 5.0  # close() lets this rank's calls run on for this long before it aborts them
_STOP_S = 2.0

if not _C.use_tensor_types(
    torch.Tensor, torch.nn.Parameter, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
):
    log.warning("this torch has no DLPack exchange API, so every call takes the slower Python path")


@dataclass
class Job:
    """One public call, checked and planned, with nothing sent yet."""

    results: list[torch.Tensor]
    run: Callable[[], None]
    sources: Sequence[torch.Tensor] = ()
    # What an asynchronous CPU call must do at once, in the caller's thread. It returns the rest.
    begin: Callable[[], Callable[[], None]] | None = None
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None

    def storages(self) -> set[int]:
        return {tensor.untyped_storage().data_ptr() for tensor in (*self.results, *self.sources)}

    def finish(self, seconds: float) -> bool:
        finished = self.done.wait(None if seconds == math.inf else seconds)
        if self.error:
            raise self.error
        return finished


# Like a process group, a communicator stays open until it is closed: a graph or a peer may still need it.
_open: set["Pipeline"] = set()


class Pipeline:
    def __init__(self, options: Options, meeting: Meeting) -> None:
        self.device, self.engine, self.monitor = options.device, meeting.engine, meeting.monitor
        self.gpu = (
            cast("CudaEngine", meeting.engine) if self.device.type == "cuda" and meeting.engine else None
        )
        control = self.monitor.control
        index = -1 if self.device.type == "cpu" else self.device.index
        self.shortcut = _C.Shortcut(index, control.abort_address, control.faults_address)
        self.closed = False
        self._sent = False  # whether peers may have heard of the job that is running
        self._pending: deque[Job] = deque()
        self._runner, self._notifier = Worker("symmcomm-calls"), Worker("symmcomm-futures")
        _open.add(self)
        # A multiprocessing child skips atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(
                "this communicator is closed, or belongs to the process that this one forked from"
            )

    def fail(self, status: int, *results: torch.Tensor) -> NoReturn:
        """Raises the verdict for an engine's non-zero status."""
        verdict = self.monitor.report_device_error(status) if self.gpu else self.monitor.settle()
        _spoil(results)  # a launch that failed has written nothing
        raise verdict.error()

    def interrupted(self) -> None:
        """After an exception from inside the engine, peers must not be left waiting."""
        self.monitor.failure()

    def run(self, prepared: Sequence[_C.Prepared], source: int, target: int) -> None:
        assert self.engine
        self._sent = True
        if status := self.engine.run(prepared, source, target):
            self.fail(status)

    def _execute(self, job: Job, run: Callable[[], None]) -> None:
        self._sent = False
        try:
            self.monitor.check()
            with torch.inference_mode():  # copies may write any tensor, as the kernels do
                run()
        except CollectiveError:
            _spoil(job.results)
            raise
        except BaseException as error:
            self._blame_device(error)
            # After part of a job, a retry would pair its first chunk with a peer's later one. But a
            # fallback's own error is the backend's business, and a capture has sent nothing.
            in_step = job.begin and isinstance(error, Exception)
            if self._sent and not in_step and not self._capturing():
                self.monitor.abort()
                _spoil(job.results)
            self.interrupted()
            raise

    def _capturing(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return self.gpu is not None and self.gpu.streams.capturing()
        return False

    def _blame_device(self, error: BaseException) -> None:
        """On a broken device PyTorch's own ops raise too. The caller gets the verdict, like its peers."""
        if self.gpu and isinstance(error, RuntimeError) and (code := self.gpu.device_error()):
            raise self.monitor.report_device_error(code).error() from error

    def submit(self, job: Job, async_op: bool = False) -> Work | None:
        """Threads take turns. The C path holds the same lock."""
        held: deque[bool] = deque([False], maxlen=1)
        try:
            while not held[0]:
                self.check_open()
                # One bytecode takes the lock and notes it, so that Ctrl-C cannot come in between.
                held.extend(map(self.shortcut.acquire, [0.05]))
            self.check_open()
            if async_op and self.device.type == "cpu" and not self.monitor.failure():
                return self._defer(job)
            self._wait_for_pending(math.inf)
            self.shortcut.paused = self.closed
            self._execute(job, job.run)
            return self._gpu_work(job.results) if async_op else None
        finally:
            if held[0]:
                self.shortcut.release()

    def _defer(self, job: Job) -> Work:
        self.shortcut.paused = True  # until a later call has waited for this one
        run = job.run
        if job.begin:
            storages = job.storages()
            for earlier in self._pending.copy():
                if storages & earlier.storages():
                    earlier.done.wait()
            with torch.inference_mode():
                run = job.begin()

        def complete() -> None:
            try:
                self._execute(job, run)
            except Exception as error:
                job.error = error
            job.done.set()
            self._pending.popleft()

        self._pending.append(job)
        self._runner.submit(complete)
        return Work(job.results, job.finish, self._notifier)

    def _wait_for_pending(self, seconds: float) -> bool:
        last = list(self._pending)[-1:]
        return not last or last[0].done.wait(None if seconds == math.inf else seconds)

    def _gpu_work(self, results: list[torch.Tensor]) -> Work:
        from ._engines.cuda.completion import Completion

        try:
            completion = Completion(self.device, self.monitor)
        except RuntimeError as error:
            self._blame_device(error)
            raise
        return Work(results, completion.finish, None if completion.captured else self._notifier)

    def check(self, wait: bool) -> None:
        self.check_open()
        if wait:
            self._wait_for_pending(math.inf)
            if self.gpu and (code := self.gpu.wait(self.monitor.failure)):
                self.fail(code)
        self.monitor.check()

    def _drain(self, seconds: float) -> bool:
        """Whether this rank's calls, in any thread and on the device, finished in that time."""
        deadline = time.monotonic() + seconds

        def left() -> float:
            return max(deadline - time.monotonic(), 0)

        if not self.shortcut.acquire(seconds):
            return False
        try:
            if not self.gpu:
                return self._wait_for_pending(left())
            if code := self.gpu.wait(lambda: not left()):
                self.monitor.report_device_error(code)
                return True
            return left() > 0 and self.gpu.poison(max(left(), _STOP_S))
        finally:
            self.shortcut.release()

    def close(self) -> None:
        try:
            _open.remove(self)
        except KeyError:
            return
        self._finalizer.cancel()
        self.closed = self.shortcut.paused = True
        idle = False
        try:
            idle = self._drain(_STOP_S if self.monitor.failure() else _GRACE_S)
        finally:  # Ctrl-C only cuts the grace period short
            if not idle:
                self.monitor.abort()
                idle = self._drain(_STOP_S)
            self._release(idle)

    def _release(self, idle: bool) -> None:
        self._runner.stop(_STOP_S)
        self._notifier.stop(_STOP_S)
        self.monitor.leave()
        if self.engine and (idle or self.gpu):
            self.engine.close()
        if not idle:
            self.monitor.control.pin()  # a thread may still be inside a call
            _stuck.append(self)
        self.monitor.close()

    def forget(self) -> None:
        self.closed = self.shortcut.paused = True
        if self.engine:
            self.engine.forget()
        self.monitor.close()


def _spoil(results: Sequence[torch.Tensor]) -> None:
    with contextlib.suppress(RuntimeError), torch.inference_mode():  # the device may be broken
        for tensor in results:
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.fill_(math.nan)


_stuck: list[Pipeline] = []


@atexit.register
def _close_all() -> None:
    for pipeline in list(_open):
        pipeline.close()


def _forget_all() -> None:
    """A child that kept the sockets would hide its parent's death."""
    while _open:
        _open.pop().forget()


os.register_at_fork(after_in_child=_forget_all)
