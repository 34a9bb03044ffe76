"""Runs a communicator's calls in order, turns an engine's faults into errors, and shuts everything down."""

import atexit
import contextlib
import math
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Threads take turns. The C path holds the same lock."""
        self.check_open()
        while not self.shortcut.acquire(0.05):
            self.check_open()
        try:
            self.check_open()
            yield
        finally:
            self.shortcut.release()

    def fail(self, status: int) -> NoReturn:
        """Raises the verdict for an engine's non-zero status."""
        raise (self.monitor.report_device_error(status) if self.gpu else self.monitor.settle()).error()

    def interrupted(self) -> None:
        """After an exception from inside the engine, peers must not be left waiting."""
        self.monitor.failure()

    def run(self, prepared: Sequence[_C.Prepared], source: int, target: int) -> None:
        assert self.engine
        if status := self.engine.run(prepared, source, target):
            self.fail(status)

    def _execute(self, job: Job, run: Callable[[], None]) -> None:
        try:
            self.monitor.check()
            with torch.inference_mode():  # copies may write any tensor, as the kernels do
                run()
        except CollectiveError:
            with contextlib.suppress(RuntimeError), torch.inference_mode():  # the device may be broken
                for tensor in job.results:
                    if tensor.is_floating_point():
                        tensor.fill_(math.nan)
            raise
        except BaseException:
            self.interrupted()
            raise

    def submit(self, job: Job, async_op: bool = False) -> Work | None:
        with self._turn():
            if async_op and self.device.type == "cpu" and not self.monitor.failure():
                return self._defer(job)
            self._wait_for_pending(math.inf)
            self.shortcut.paused = self.closed
            self._execute(job, job.run)
            return self._gpu_work(job.results) if async_op else None

    def _defer(self, job: Job) -> Work:
        self.shortcut.paused = True  # until a later call has waited for this one
        while self._pending and self._pending[0].done.is_set():
            self._pending.popleft()
        run = job.run
        if job.begin:
            storages = job.storages()
            for earlier in self._pending:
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

        self._pending.append(job)
        self._runner.submit(complete)
        return Work(job.results, job.finish, self._notifier)

    def _wait_for_pending(self, seconds: float) -> bool:
        last = list(self._pending)[-1:]
        return not last or last[0].done.wait(None if seconds == math.inf else seconds)

    def _gpu_work(self, results: list[torch.Tensor]) -> Work:
        from ._engines.cuda.completion import completion

        finish, captured = completion(self.device, self._check_device)
        return Work(results, finish, None if captured else self._notifier)

    def _check_device(self, code: int) -> None:
        """Raises the verdict, if there is one or `code` is a driver error."""
        if code and not self.closed:
            raise self.monitor.report_device_error(code).error()
        self.monitor.check()

    def check(self, wait: bool) -> None:
        self.check_open()
        if wait:
            self._wait_for_pending(math.inf)
            if self.gpu:
                self._check_device(self.gpu.wait(self.monitor.failure))
        self.monitor.check()

    def _drain(self, seconds: float) -> bool:
        """Whether this rank's calls, in any thread and on the device, finished in that time."""
        deadline = time.monotonic() + seconds
        if not self.shortcut.acquire(seconds):
            return False
        try:
            drained = self._wait_for_pending(max(deadline - time.monotonic(), 0))
            return drained and (not self.engine or self.engine.drain(max(deadline - time.monotonic(), 0)))
        except RuntimeError:  # a broken device runs nothing more
            self.monitor.report_device_error(self.engine.device_error() if self.engine else 0)
            return True
        finally:
            self.shortcut.release()

    def close(self) -> None:
        try:
            _open.remove(self)
        except KeyError:
            return
        self._finalizer.cancel()
        self.closed = self.shortcut.paused = True
        idle = self._drain(_STOP_S if self.monitor.failure() else _GRACE_S)
        if not idle:
            self.monitor.abort()
            idle = self._drain(_STOP_S)
        self.monitor.failure()  # a Work that outlives the communicator still learns of it
        self._runner.stop(_STOP_S)
        self._notifier.stop(_STOP_S)
        self.monitor.leave()
        if self.engine and (idle or self.gpu):
            self.engine.close()
        elif not idle:
            self.monitor.control.pin()  # a thread may still be inside a call
            _stuck.append(self)
        self.monitor.close()

    def forget(self) -> None:
        self.closed = self.shortcut.paused = True
        if self.engine:
            self.engine.forget()
        self.monitor.close()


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
