"""The backend's methods for our collectives. They share its one fast path, which is in backend.c."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from ... import _C
from ..._plan.collectives import Collective
from ..._runtime.call_cache import BY_SIZE
from ..._runtime.request import flatten
from ..._runtime.work import Work, new_work
from ..._torch.distributed import registers_works
from ..._torch.modes import end_event_with, hidden_from_dynamo, is_profiling
from ..._torch.native import Options, read_options
from . import NAME

_CPU = torch.device("cpu")
_EVENT_S = 1.0  # for which a wait lets a profiler's event end


@hidden_from_dynamo
class Method(_C.BackendMethod):
    """Is the backend's method of that name. C tries the table, and leaves the rest to this class."""

    def __init__(self, collective: Collective, name: str) -> None:
        self._collective, self._name, self._in_place = collective, name, name in ("allreduce", "broadcast")
        read = _read_with_root if collective.details else read_options
        super().__init__(collective.code + BY_SIZE, read, registers_works, self._in_place)

    def show(self, call: tuple[Any, ...]) -> Any:
        """Runs a call, which is the backend and its arguments, inside a profiler's event if one is on."""
        if not is_profiling():
            return self.run(*call)
        return _profiled(self._collective.name, _device_of(call) == _CPU, lambda: self.run(*call))

    def finish(self, done: Any, buffers: tuple[Any, ...], options: Options, call: tuple[Any, ...]) -> Any:
        """Hands out what the table has `done`, or makes a call that it has declined."""
        backend = call[0]
        if done:
            return backend._hand_out(done)
        native = self._name, call[1:]
        if self._in_place and len(call[1]) != 1:
            return backend._hand_out(backend._forward(*native))
        return backend._hand_out(
            backend._start(_device_of(call), self._collective, buffers, *options, native)
        )


def _read_with_root(options: Any) -> Options:
    how, async_op, timeout = read_options(options)
    return (*how, options.rootRank), async_op, timeout


def _device_of(call: tuple[Any, ...]) -> torch.device:
    tensors = flatten(call[-2:-1])
    return tensors[0].device if tensors else _CPU


def _profiled(name: str, on_cpu: bool, issue: Callable[[], Any]) -> Any:
    """Shows a call as PyTorch's backends do. An asynchronous CPU call's event ends with the call."""
    with torch.autograd.profiler.record_function(f"{NAME}:{name}") as event:
        if type(work := issue()) is not Work or not on_cpu:
            return work
        end_event_with(event, ended := torch.futures.Future[None]())

    def end() -> None:
        with contextlib.suppress(Exception):  # it is the caller's to see
            work.wait()
        ended.set_result(None)

    def finish(seconds: float) -> bool:
        if finished := work._finish(seconds):
            thread.join(min(seconds, _EVENT_S))
        return finished

    (thread := threading.Thread(target=end, name="symmcomm-profiler", daemon=True)).start()
    shown = new_work(work._results, finish, work._notifier)
    shown._of_backend = True
    return shown
