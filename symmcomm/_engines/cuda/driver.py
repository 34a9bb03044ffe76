"""Calls into the CUDA driver through cuda-python, with errors as exceptions."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

__all__ = ["DriverError", "call", "cu", "current", "error_name", "finished", "primary_context", "undo"]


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
    except (KeyError, ValueError) as error:
        # cuda-python cannot return a code that is newer than itself. The number is in its error.
        if not (unknown := re.fullmatch(r"(\d+)( .*CUresult)?", str(error))):
            raise
        status, outputs = int(unknown[1]), []
    if status:
        raise DriverError(function.__name__, int(status))
    return outputs[0] if len(outputs) == 1 else outputs


def undo(function: Any, *args: Any) -> None:
    """A clean-up call. After a device error every call fails, and that must not hide the first error."""
    with contextlib.suppress(DriverError):
        call(function, *args)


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
    try:
        mode = call(
            cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            yield
        finally:
            undo(cu.cuThreadExchangeStreamCaptureMode, mode)
    finally:
        undo(cu.cuCtxPopCurrent)
