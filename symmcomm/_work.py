"""The handle of an asynchronous call."""

import contextlib
import copy
import math
import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from ._environment import log
from ._errors import CollectiveError

Finish = Callable[[float], bool]  # whether the results were complete in that many seconds; raises a failure


class Worker:
    """Runs jobs in order on one thread, started on first use. Unlike an executor, it never holds up exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._lock = threading.Lock()
        self._stopped = False

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:  # later jobs have callers waiting for them
                log.exception("a job on thread %s failed", self._thread.name)
            del job  # and with it the job's tensors

    def submit(self, job: Callable[[], None]) -> None:
        """A job's own job runs at once: a callback may start a call and wait for that call's future."""
        with self._lock:
            if not self._stopped and self._thread is not threading.current_thread():
                if self._thread.ident is None:
                    self._thread.start()
                self._jobs.put(job)
                return
        job()

    def stop(self, seconds: float) -> None:
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)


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


class Work(dist.Work):
    """With no `notifier`, `finish` never blocks."""

    def __init__(self, results: list[torch.Tensor], finish: Finish, notifier: Worker | None) -> None:
        super().__init__()
        self._results, self._finish, self._notifier = results, finish, notifier
        self._future: _Future | None = None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Blocks until the results are complete, on any stream. Raises if the call failed."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not self._finish(seconds or math.inf):  # to torch, zero means no limit
            raise TimeoutError(f"the call is still running after {seconds:g} s")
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
