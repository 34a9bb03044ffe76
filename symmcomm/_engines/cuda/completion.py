"""When an asynchronous GPU call has finished."""

from collections.abc import Callable

import torch

from . import driver
from .driver import DriverError, cu
from .streams import wait_until


def completion(device: torch.device, check: Callable[[int], None]) -> tuple[Callable[[float], bool], bool]:
    """Marks the current stream. Returns a `Work`'s `finish`, and whether the stream is being captured.

    `check` takes 0 or a driver error, and raises if the communicator has failed.
    """
    event = torch.cuda.Event()
    with torch.cuda.device(device):
        event.record()
        captured = torch.cuda.is_current_stream_capturing()

    def join(seconds: float) -> bool:
        """Nothing runs during a capture, so all that a wait can do is add an edge to the graph."""
        event.wait(torch.cuda.current_stream(device))
        return True

    def finished() -> bool:
        try:
            with driver.current(device.index):
                reached = driver.finished(cu.cuEventQuery, event.cuda_event)
        except DriverError as error:
            check(error.code)
            raise
        check(0)  # after the query, since a kernel records its fault before it ends
        return reached

    return join if captured else lambda seconds: wait_until(finished, seconds), captured
