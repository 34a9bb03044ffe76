"""Runs a process group's asynchronous GPU calls on a stream of their own, as NCCL does.

So they overlap with the caller's work, and a send that follows one does not wait for its peers.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._engines.interface import Engine
from .._torch.cuda import current_stream, stream_handles
from .overlap import overlap
from .request import flatten
from .work import Completion, Work


class SideStream:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stream: torch.Stream | None = None
        self.calls: deque[Completion] = deque()  # which keep their tensors until they are waited for, or end

    def run(
        self,
        tensors: Sequence[Any],
        issue: Callable[..., Any],
        arguments: Any = (),
        only_launches: bool = False,
    ) -> Any:
        """Makes a call there, after all that the current stream holds, and returns its work.

        A call that runs none of PyTorch's ops is spared the costly change of PyTorch's current stream.
        """
        calls, engine = self.calls, self._engine
        while calls and (not calls[0].tensors or (not engine.capture() and calls[0]._reached())):
            calls.popleft()
        if (side := self._stream) is None:
            side = torch.Stream(engine.device, priority=-1)
            with side:
                self._handle = stream_handles(engine.device.index)()
            self._stream = side
        try:
            if only_launches:
                work = engine.divert(self._handle, issue, arguments)
            else:
                start = engine.event()
                with side:
                    start.fork()
                    work = issue(*arguments)
        except BaseException:
            self.follow()  # the results may have got their NaN there
            raise
        if type(work) is Work and type(completion := work._finish) is Completion:
            completion.tensors, completion.stream = tensors, side
            calls.append(completion)
        return work

    def follow(self) -> None:
        """Has PyTorch's current stream wait for all that this one holds, if the device still works."""
        if self._stream is not None:
            with contextlib.suppress(RuntimeError):
                current_stream(self._engine.device.index).wait_stream(self._stream)

    def join(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        """Has the current stream follow the calls that nobody has waited for, or those on these tensors."""
        for call in reversed(list(self.calls)):
            pairs = ((ours, theirs) for ours in flatten(call.tensors) for theirs in tensors or ())
            if call.tensors and (tensors is None or any(overlap(*pair) for pair in pairs)):
                return call.event.join()
