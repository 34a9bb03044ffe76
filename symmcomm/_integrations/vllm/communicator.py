"""vLLM's device communicator, which offers each collective to our kernels first."""

import pkgutil
from typing import Any

import torch
from torch.compiler import is_compiling

from ..servers.host import VLLM
from ..servers.vote import connect
from . import flashinfer
from .platform import STOCK_COMMUNICATOR, current_config, fuses_eagerly, groups, is_invariant
from .plugin import cpu_platform

_Stock: Any = pkgutil.resolve_name(STOCK_COMMUNICATOR)
_ON_CPU = cpu_platform() is not None


class SymmcommCommunicator(_Stock):
    """Serves vLLM's collectives. Dynamo meets these methods on a CPU only; a GPU's are inside ops."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, kind = current_config(), self.unique_name.split(":")[0]
        ours = kind in groups(config.parallel_config)
        self.adapter = connect(VLLM, self.cpu_group, self.device, invariant=is_invariant()) if ours else None
        if self.adapter and not _ON_CPU:
            if self.adapter.exact:
                flashinfer.withhold()
            else:
                flashinfer.serve()
        self.fuser = None
        if self.adapter and kind == "tp" and fuses_eagerly(config):
            from . import eager  # only now are its hooks known to exist

            eager.register_layers()
            self.fuser = eager.Fuser(self.adapter)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if self.adapter and self.adapter.serves(input_):
            return (self.fuser or self.adapter).all_reduce(input_)
        return super().all_reduce(input_)

    def _gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor | None:
        if not self.adapter or (rows := self.adapter.all_gather(tensor)) is None:
            return None
        if not (dim := dim % tensor.dim()):
            return rows
        return rows.view(self.world_size, *tensor.shape).movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def _scatter(self, tensor: torch.Tensor, dim: int, sizes: list[int] | None = None) -> torch.Tensor | None:
        if (
            not self.adapter
            or (piece := self.adapter.reduce_scatter(tensor.movedim(dim, 0), None, sizes)) is None
        ):
            return None
        return piece.movedim(0, dim).contiguous()

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        if is_compiling():
            return torch.ops.vllm.all_gather(input_, dim, self.world_size, self.unique_name)
        ours = self._gather(input_, dim)
        return super().all_gather(input_, dim) if ours is None else ours

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        if is_compiling():
            return torch.ops.vllm.reduce_scatter(input_, dim, self.world_size, self.unique_name)
        ours = self._scatter(input_, dim)
        return super().reduce_scatter(input_, dim) if ours is None else ours

    def _custom(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        theirs = None if _ON_CPU else getattr(super(), name, None)
        return theirs and theirs(tensor)

    def custom_all_gather(self, input_: torch.Tensor) -> torch.Tensor | None:
        ours = None if is_compiling() else self._gather(input_, 0)
        return self._custom("custom_all_gather", input_) if ours is None else ours

    def custom_reduce_scatter(self, input_: torch.Tensor) -> torch.Tensor | None:
        ours = None if is_compiling() else self._scatter(input_, 0)
        return self._custom("custom_reduce_scatter", input_) if ours is None else ours

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not self.adapter or dim or len(set(sizes or ())) > 1:
            return super().all_gatherv(input_, dim, sizes)
        if not isinstance(input_, torch.Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        ours = self._gather(input_, dim)
        return super().all_gatherv(input_, dim, sizes) if ours is None else ours

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        ours = self._scatter(input_, dim, sizes)
        return super().reduce_scatterv(input_, dim, sizes) if ours is None else ours

    def reduce_scatterv_into_output(
        self, input_: torch.Tensor, output: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        if self.adapter and not dim and self.adapter.reduce_scatter(input_, output, sizes) is not None:
            return output
        return super().reduce_scatterv_into_output(input_, output, dim, sizes)

    def get_symmetric_memory_buffer(
        self, role: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor | None:
        """Returns where a layer may put what it is about to reduce."""
        ours = self.adapter.scratch(role, shape, dtype) if self.adapter else None
        return super().get_symmetric_memory_buffer(role, shape, dtype, device) if ours is None else ours

    def destroy(self) -> None:
        if self.adapter:
            self.adapter.close()
            self.adapter = self.fuser = None
        super().destroy()
