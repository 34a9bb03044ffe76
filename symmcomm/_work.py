"""The handle of an asynchronous call."""

import contextlib
import math
import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist


class Worker:
    """Runs jobs in order on one thread, started on first use. Unlike an executor's, it never holds up exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._lock = threading.Lock()
        self._stopped = False

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and with it the job's tensors

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            if not self._stopped:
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


class Work(dist.Work):
    """`finish(seconds)` says whether the results were complete within that time, or raises the call's error."""

    def __init__(
        self, results: list[torch.Tensor], finish: Callable[[float], bool], notifier: Worker | None
    ) -> None:
        super().__init__()
        self._results, self._finish, self._notifier = results, finish, notifier
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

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

    def result(self) -> list[torch.Tensor]:
        """Waits, and returns the result tensors."""
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """A future of the result tensors. It completes only once they have, and fails if the call does."""
        if self._future is None:
            devices: list[int | str | torch.device] = [
                tensor.device for tensor in self._results[:1] if tensor.is_cuda
            ]
            future = self._future = torch.futures.Future(devices=devices)

            def complete() -> None:
                try:
                    self._finish(math.inf)
                except Exception as error:
                    future.set_exception(error)  # type: ignore[arg-type]
                else:
                    future.set_result(self._results)

            if self._notifier:
                self._notifier.submit(complete)
            else:
                complete()
        return self._future
