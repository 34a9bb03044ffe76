"""Calls into the CUDA driver through cuda-python, with errors as exceptions."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

__all__ = ["DriverError", "call", "cu", "current", "error_name", "finished", "primary_context"]


def error_name(code: int) -> str:
    try:
        return f"{cu.CUresult(code).name} ({code})"
    except ValueError:
        return f"CUDA error {code}"


class DriverError(RuntimeError):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} returned {error_name(code)}")
        self.code = code


def call(function: Any, *args: Any) -> Any:
    """Returns the call's output, or a list of them if there are several."""
    try:
        status, *outputs = function(*args)
    except ValueError as error:
        # cuda-python cannot return a code that is newer than itself. Its number is in the message.
        number, _, rest = str(error).partition(" ")
        if "CUresult" not in rest or not number.isdigit():
            raise
        status, outputs = int(number), []
    if status:
        raise DriverError(function.__name__, int(status))
    return outputs[0] if len(outputs) == 1 else outputs


def finished(query: Any, handle: Any) -> bool:
    """For `cuEventQuery` and `cuStreamQuery`."""
    try:
        call(query, handle)
    except DriverError as error:
        if error.code == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        raise
    return True


@functools.cache
def primary_context(index: int) -> int:
    """The context that PyTorch uses too. It is kept for good, as are the kernels loaded into it."""
    call(cu.cuInit, 0)
    return int(call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index)))


@contextlib.contextmanager
def current(index: int) -> Iterator[None]:
    """Makes the device's context current, and keeps this thread from disturbing another thread's capture."""
    call(cu.cuCtxPushCurrent, primary_context(index))
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, mode = cu.cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        if not status:
            cu.cuThreadExchangeStreamCaptureMode(mode)
        cu.cuCtxPopCurrent()
