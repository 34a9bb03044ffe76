"""The `Work` handles that the backend returns. As with NCCL, waiting for a GPU call never blocks the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

Tensors = list[torch.Tensor]
Future = torch.futures.Future[Tensors]


class Finished(dist.Work):
    """A synchronous call: complete on a CPU, and queued on the caller's stream on a GPU."""

    def __init__(self, results: Tensors) -> None:
        super().__init__()
        self._results = results

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Tensors:
        self.wait()
        return self._results

    def _new_future(self) -> Future:
        return torch.futures.Future(devices=[tensor.device for tensor in self._results[:1] if tensor.is_cuda])

    def get_future(self) -> Future:
        future = self._new_future()
        future.set_result(self.result())
        return future


class Queued(Finished):
    """A call that was just queued on a GPU's current stream. `check` raises any failure known so far."""

    def __init__(self, results: Tensors, device: torch.device, check: Callable[[], None]) -> None:
        super().__init__(results)
        self._device, self._check = device, check
        self._event = torch.cuda.current_stream(device).record_event()

    def wait(self, timeout: Any = None) -> bool:
        self._check()
        torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())


class Joined(Finished):
    """Several calls as one."""

    def __init__(self, results: Tensors, parts: Sequence[dist.Work]) -> None:
        super().__init__(results)
        self._parts = parts

    def wait(self, timeout: Any = None) -> bool:
        return all(part.wait(timeout) if timeout else part.wait() for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> Future:
        if not self._parts or any(tensor.is_cuda for tensor in self._results):
            return super().get_future()

        def settle(_: object) -> Tensors:
            # Only an exception from a callback fails a future for C++ too. DDP would take one that was
            # set from Python for the result.
            return self.result()

        futures = [part.get_future() for part in self._parts]
        return torch.futures.collect_all(futures).then(settle)
