"""Stands in for an engine where the kernels are off, so that every call falls back."""

import torch

from .._plan.collectives import Call
from .._plan.planner import CallPlan
from .interface import Engine, Marker, Program


class _TorchMarker:
    """PyTorch's event, since the lack of cuda-python may be why the kernels are off."""

    def __init__(self, device: torch.device, captured: bool) -> None:
        self._device, self.captured = device, captured
        self._event = torch.cuda.current_stream(device).record_event()

    def reached(self) -> bool:
        return self.captured or bool(self._event.query())

    def join(self) -> None:
        if self.captured == _is_capturing(self._device):
            torch.cuda.current_stream(self._device).wait_event(self._event)


def _is_capturing(device: torch.device) -> bool:
    # The default stream cannot be captured, and asking about it would start a context.
    if (
        device.type != "cuda"
        or not torch.cuda.is_initialized()
        or not torch._C._cuda_getCurrentRawStream(device.index)
    ):
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


class AbsentEngine(Engine):
    def __init__(self, device: torch.device) -> None:
        self._device, self.blocks_host = device, device.type == "cpu"

    def prepare(self, call: Call, plan: CallPlan, signature: int) -> Program:
        return Program()

    def capturing(self) -> bool:
        return _is_capturing(self._device)

    def mark(self) -> Marker:
        return _TorchMarker(self._device, self.capturing())
