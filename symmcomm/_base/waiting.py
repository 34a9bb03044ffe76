"""Waiting for what has no descriptor or event to wait on."""

import time
from collections.abc import Callable

from ..kernels import layout


def wait_until(ready: Callable[[], object], seconds: float, spin_s: float = 0) -> bool:
    """Whether `ready()` came true in that time, not counting any for which this process was stopped.

    It polls, because the waits of a store and of the CUDA driver ignore Ctrl-C, or have no deadline.
    """
    waited, before = 0.0, time.monotonic()
    while not ready():
        if waited >= seconds:
            return False
        if waited >= spin_s:
            time.sleep(min(max(waited / 10, 0.0001), 0.005))
        now = time.monotonic()
        waited, before = waited + min(now - before, 10 * layout.CLOCK_STEP_NS / 1e9), now
    return True
