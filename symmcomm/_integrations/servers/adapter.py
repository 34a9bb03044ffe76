"""One of a server's process groups on our kernels: what both plugins share."""

import bisect
import functools
import math
from collections.abc import Hashable, Sequence

import torch

from ... import Communicator
from ..._torch.cuda import stream_handles
from .norm import Norm, Pair

# A communicator loads these types' kernels when it is built, so their first call may come during capture.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LARGEST_PROBE = 1 << 40
_REMEMBERED_SIZES = 4096
_SCRATCH_BYTES = 32 << 20  # within a GPU's default heap

_open: list["Adapter"] = []


class Adapter:
    """Serves a group's calls. All ranks decline the same ones, by dtypes, shapes and earlier calls.

    A method that may return None does so to decline, which leaves the call to the server.
    """

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.exact = bool(communicator._executor.policy.exact)
        self._device, self._world = communicator.device, communicator.world_size
        self._stream = stream_handles(self._device.index) if self._device.type == "cuda" else lambda: 0
        self._warm: set[Hashable] = set()
        self._reducing_streams: set[int] = set()
        self._scratch: dict[str, torch.Tensor] = {}
        self.serves_size = functools.lru_cache(_REMEMBERED_SIZES)(self._serves_size)
        counts = range(1, LARGEST_PROBE // 2 + 1)
        self.max_bytes = 2 * bisect.bisect(counts, False, key=lambda n: not self._serves_size(torch.half, n))
        _open.append(self)

    def _serves_size(self, dtype: torch.dtype, elements: int, collective: str = "all_reduce") -> bool:
        if not elements:
            return False
        if collective != "all_gather" and (self.exact or dtype not in _DTYPES):
            return self.exact  # the server's own path would not be
        plan = self.communicator.plan(_hollow(dtype, elements, self._device), collective=collective)
        return plan.algorithm != "fallback"

    def serves(self, tensor: torch.Tensor, collective: str = "all_reduce") -> bool:
        return tensor.device == self._device and self.serves_size(tensor.dtype, tensor.numel(), collective)

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _may_load(self, *kernel: Hashable) -> bool:
        """Returns whether a kernel is loaded, or may load now. A capture forbids that."""
        if kernel not in self._warm and not self._capturing():
            self._warm.add(kernel)
        return kernel in self._warm

    def _note_stream(self) -> None:
        self._reducing_streams.add(self._stream())

    def _on_a_side_stream(self) -> bool:
        """Returns whether the server gathers beside a running step, which one communicator cannot do."""
        return self._device.type == "cuda" and self._stream() not in self._reducing_streams

    def all_reduce(self, tensor: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """Sums a tensor that `serves` accepts. The result keeps its strides, as the servers expect."""
        self._note_stream()
        return self.communicator.all_reduce(tensor, out=torch.empty_like(tensor) if out is None else out)

    def all_gather(self, tensor: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor | None:
        """Gathers along dimension 0."""
        if self._on_a_side_stream() or not self.serves(tensor, "all_gather"):
            return None
        if not self._may_load("all_gather", tensor.dtype):
            return None
        return self.communicator.all_gather(tensor, out=out)

    def reduce_scatter(
        self, tensor: torch.Tensor, out: torch.Tensor | None = None, sizes: Sequence[int] | None = None
    ) -> torch.Tensor | None:
        """Scatters along dimension 0. `sizes` are the ranks' numbers of rows, if those may differ."""
        if not tensor.dim() or (sum(sizes) != len(tensor) if sizes else len(tensor) % self._world):
            return None  # for the server to refuse
        sizes = sizes or [len(tensor) // self._world] * self._world
        even = len(set(sizes)) == 1
        if even and self.serves(tensor, "reduce_scatter") and self._may_load("reduce_scatter", tensor.dtype):
            self._note_stream()
            return self.communicator.reduce_scatter(tensor, out=out)
        if not (self.exact and self.serves(tensor)):
            return None
        piece = self.all_reduce(tensor).split(list(sizes))[self.communicator.rank]
        return piece.clone() if out is None else out.copy_(piece)

    def all_reduce_norm(self, tensor: torch.Tensor, norm: Norm) -> Pair | None:
        """Returns the normed rows and the new residual. If sums are exact, the batch never decides."""
        if not (norm.fits(tensor) and self.serves(tensor)):
            return None
        self._note_stream()
        if self._may_load("norm", tensor.dtype, tensor.shape, norm.residual is None, norm.scale is None):
            return norm.fused(self.communicator, tensor)
        return norm.after(self.all_reduce(tensor)) if self.exact else None

    def scratch(self, role: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor | None:
        """Returns a heap tensor that shares its memory with the role's others, so all graphs cost one."""
        size, room = math.prod(shape) * dtype.itemsize, min(self.max_bytes, _SCRATCH_BYTES)
        if not 0 < size <= room:
            return None
        if role not in self._scratch:
            if self._capturing():  # the room would be that graph's alone
                return None
            try:
                self._scratch[role] = self.communicator.empty(room, dtype=torch.uint8)
            except torch.OutOfMemoryError:
                return None
        return self._scratch[role][:size].view(dtype).view(tuple(shape))

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._scratch.clear()
            self.communicator.close()


def check_all(wait: bool = False) -> None:
    """Raises if a group of this process has failed. Without `wait`, the step must have ended."""
    for adapter in tuple(_open):
        adapter.communicator.check(wait=wait)


def _hollow(dtype: torch.dtype, elements: int, device: torch.device) -> torch.Tensor:
    """Makes a tensor of any size to ask `plan` about, at the cost of one element."""
    return torch.empty(1, dtype=dtype, device=device).expand(elements)
