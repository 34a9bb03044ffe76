"""Tells by the host's clock when a GPU got to points in its streams, without making either one wait."""

import time
from collections.abc import Callable, Sequence

from ... import _C
from ..._base.waiting import wait_until
from . import driver
from .driver import call, cu

_PROMPT_S = 0.001  # the most by which a time can be too early


def times_of(reached: Sequence[_C.Event], index: int, stream: int, is_idle: Callable[[], bool]) -> list[int]:
    """Returns the events' times, or none if they cannot be told closely now. `stream` must be idle.

    A GPU gives only the time between two events. So one more is recorded where it happens at once.
    """
    with driver.current(index):
        now = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT)
        try:
            now_ns = time.monotonic_ns()
            call(cu.cuEventRecord, now, stream)
            happened = wait_until(is_idle, _PROMPT_S, spin_s=_PROMPT_S / 10)
            if not happened or time.monotonic_ns() - now_ns > _PROMPT_S * 1e9:
                return []
            ages_ms = [call(cu.cuEventElapsedTime, each.handle, now) for each in reached]
        finally:
            driver.undo(cu.cuEventDestroy, now)
    return [now_ns - round(age * 1e6) for age in ages_ms]
