"""Keeps a communicator's launches in order when the caller changes streams."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ... import _C
from . import driver
from .driver import call, cu


def wait_until(ready: Callable[[], bool], seconds: float) -> bool:
    """Polls, because the driver's own waits have no deadline and ignore Ctrl-C."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited > 0.001:
            time.sleep(min(waited / 10, 0.005))
    return True


class Streams:
    """The launcher holds the stream of the last eager call, so that the C path can compare it."""

    def __init__(self, index: int, launcher: _C.Launcher) -> None:
        self._index, self._launcher = index, launcher
        self._last_captured: tuple[int, int] | None = None  # the capture's id, and the stream

    @property
    def ever_captured(self) -> bool:
        return self._last_captured is not None

    def current(self) -> int:
        return int(torch._C._cuda_getCurrentRawStream(self._index))

    def _capture(self, stream: int) -> int | None:
        """The id of the capture that the stream is in."""
        if not stream:
            return None
        with driver.current(self._index):  # a new thread has no context yet
            status, identity, *_ = call(cu.cuStreamGetCaptureInfo, stream)
        return int(identity) if status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE else None

    def capturing(self) -> bool:
        return self._capture(self.current()) is not None

    def enter(self) -> int:
        """Returns the current stream, ordered after the last call. Events never cross a capture's edge."""
        stream = self.current()
        capture = self._capture(stream)
        if capture is None:
            previous, self._launcher.stream = self._launcher.stream, stream
        else:
            last, self._last_captured = self._last_captured, (capture, stream)
            previous = last[1] if last and last[0] == capture else -1
        if previous not in (-1, stream) and self._capture(previous) == capture:
            with driver.current(self._index):
                event = self._mark(previous)
                call(cu.cuStreamWaitEvent, stream, event, 0)
                call(cu.cuEventDestroy, event)
        return stream

    @staticmethod
    def _mark(stream: int) -> Any:
        event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call(cu.cuEventRecord, event, stream)
        return event

    def drain(self, seconds: float, give_up: Callable[[], object] = bool) -> bool:
        """Waits for the last eager call, and for graphs replayed on the current stream."""
        streams = {self._launcher.stream, self.current() if self.ever_captured else -1} - {-1}
        with driver.current(self._index):
            events = [self._mark(stream) for stream in streams if self._capture(stream) is None]

            def finished() -> bool:
                return all(driver.finished(cu.cuEventQuery, event) for event in events)

            try:
                wait_until(lambda: finished() or bool(give_up()), seconds)
                return finished()
            finally:
                for event in events:
                    driver.undo(cu.cuEventDestroy, event)
