"""When an asynchronous GPU call has finished."""

import torch

from ..._health.monitor import Monitor
from . import driver
from .driver import DriverError, cu
from .streams import wait_until

_GIVE_UP_S = 0.2  # for a kernel to see the abort word and fill its output; a stalled GPU never does


class Completion:
    """Marks the current stream, just after a call."""

    def __init__(self, device: torch.device, monitor: Monitor) -> None:
        self._device, self._monitor, self._succeeded = device, monitor, False
        self._event = torch.cuda.Event()
        with torch.cuda.device(device):
            self._event.record()
            self.captured = torch.cuda.is_current_stream_capturing()

    def finish(self, seconds: float) -> bool:
        if not self.captured:
            return self._succeeded or wait_until(self._poll, seconds)
        # Nothing runs during a capture, so all that a wait can do is add an edge to the graph.
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                self._event.wait()
        return True

    def _reached(self) -> bool:
        try:
            with driver.current(self._device.index):
                return driver.finished(cu.cuEventQuery, self._event.cuda_event)
        except DriverError as error:
            raise self._monitor.report_device_error(error.code).error() from error

    def _poll(self) -> bool:
        failure = self._monitor.failure()
        reached = wait_until(self._reached, _GIVE_UP_S) if failure else self._reached()
        # A kernel records its fault before it ends. With none, the result is good whatever failed later.
        if reached and not self._monitor.spoiled():
            self._succeeded = True
        elif reached or failure:
            raise self._monitor.settle().error()
        return reached
