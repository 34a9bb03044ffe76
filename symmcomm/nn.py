"""Tensor-parallel layers, with autograd. Each rank holds one contiguous slice of a layer's weight.

A column-parallel layer followed by a row-parallel one needs one all-reduce forward and one backward.
Every rank must run the same layers, on inputs that are equal wherever they are not split.

`group` is a process group (the default one if `None`) or a `Communicator`. A new layer draws the whole
weight as its `torch.nn` counterpart does and keeps a slice, so seed all ranks alike. `load_state_dict`
takes either whole tensors or this rank's slices; `state_dict` gives the slices.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter, functional

from ._api import Communicator
from ._api.internal import handle_of, is_tracing, resolve, resolve_group

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding"]

_Group = dist.ProcessGroup | Communicator | None
_Device = torch.device | str | int | None
_Layer = TypeVar("_Layer", bound="_Sharded")


class _Place(NamedTuple):
    """Plain values, so that a layer can be copied and traced."""

    handle: str
    rank: int
    world: int

    def sum(self, tensor: Tensor) -> Tensor:
        return torch.ops.symmcomm.all_reduce(tensor.detach(), "sum", "auto", self.handle)

    def join(self, tensor: Tensor) -> Tensor:
        """Along the last dimension."""
        pieces = torch.ops.symmcomm.all_gather(tensor.detach().unsqueeze(0), self.world, self.handle)
        # Not a chain of views: torch 2.11 miscompiles a Function whose result aliases an intermediate.
        return torch.cat(pieces.unbind(), -1)

    def own(self, tensor: Tensor, dim: int = -1) -> Tensor:
        size = tensor.shape[dim] // self.world
        return tensor.narrow(dim, self.rank * size, size).clone(memory_format=torch.contiguous_format)


class _Replicate(torch.autograd.Function):
    """Every rank uses the same tensor, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, place: _Place) -> Tensor:
        context.place = place
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, context.place), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, place: _Place) -> Tensor:
        context.place = place
        return place.sum(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Replicate.apply(gradient, context.place), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, place: _Place) -> Tensor:
        context.place = place
        return place.join(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Split.apply(gradient, context.place), None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, place: _Place) -> Tensor:
        context.place = place
        return place.own(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Join.apply(gradient, context.place), None


class _Sharded(torch.nn.Module):
    _SPLIT: ClassVar[dict[str, int]]  # the dimension along which each split parameter is split
    weight: Parameter

    def __init__(self, group: _Group, name: str, size: int) -> None:
        super().__init__()
        if isinstance(group, Communicator):
            self._place = _Place(handle_of(group), group.rank, group.world_size)
        else:
            members = resolve_group(group)
            self._place = _Place(handle_of(group), members.rank(), members.size())
        if size % self._place.world:
            raise ValueError(
                f"{type(self).__name__} splits {name}, and {size} does not divide among"
                f" {self._place.world} ranks: pad it to {size - size % -self._place.world}"
            )

    def _whole(self, device: _Device, dtype: torch.dtype | None) -> torch.nn.Module:
        """A new, unsharded counterpart."""
        raise NotImplementedError

    def _slice(self, name: str, whole: Tensor) -> Tensor:
        whole = whole.detach()
        return self._place.own(whole, self._SPLIT[name]) if name in self._SPLIT else whole.clone()

    def _draw(self, device: _Device, dtype: torch.dtype | None) -> None:
        for name, whole in self._whole(device, dtype)._parameters.items():
            self.register_parameter(name, None if whole is None else Parameter(self._slice(name, whole)))

    def reset_parameters(self) -> None:
        """Draws the parameters anew."""
        self.load_state_dict(self._whole(self.weight.device, self.weight.dtype).state_dict())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, dim in self._SPLIT.items():
            own, given = getattr(self, name), state_dict.get(prefix + name)
            alike = own is not None and isinstance(given, Tensor) and given.dim() == own.dim()
            if alike and state_dict[prefix + name].shape[dim] == own.shape[dim] * self._place.world:
                state_dict[prefix + name] = self._slice(name, state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @classmethod
    def _on_meta(cls: type[_Layer], rows: int, columns: int, bias: bool, **options: Any) -> _Layer:
        return cls(columns, rows, bias, device="meta", **options)  # type: ignore[arg-type, call-arg]

    @classmethod
    def from_state_dict(
        cls: type[_Layer], state_dict: Mapping[str, Tensor], prefix: str = "", **options: Any
    ) -> _Layer:
        """Copies this rank's slice of the whole `prefix + "weight"`, and of any `prefix + "bias"`.

        `options` are the constructor's keywords. `device` and `dtype` default to the weight's.
        """
        weight = state_dict[prefix + "weight"]
        if weight.dim() != 2:
            raise ValueError(f"{prefix}weight must be a matrix, not of shape {tuple(weight.shape)}")
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls._on_meta(weight.shape[0], weight.shape[1], prefix + "bias" in state_dict, **options)
        names = [name for name, _ in layer.named_parameters()]
        slices = {name: layer._slice(name, state_dict[prefix + name]).to(device, dtype) for name in names}
        layer.load_state_dict(slices, assign=True)
        return layer

    @classmethod
    def _copy_of(cls: type[_Layer], module: Any, kind: type, **options: Any) -> _Layer:
        if not isinstance(module, kind):
            raise TypeError(f"{cls.__name__} shards a torch.nn.{kind.__name__}, not {type(module).__name__}")
        source: Any = module
        tensors = {name: getattr(source, name, None) for name in ("weight", "bias")}
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        layer = cls.from_state_dict(present, **options)
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(present[name].requires_grad)
        return layer.train(source.training)

    def _sum(self, partial: Tensor) -> Tensor:
        if partial.requires_grad or torch.compiler.is_compiling():
            return _Sum.apply(partial, self._place)
        if is_tracing():
            return self._place.sum(partial)
        # Decoding: in place, and with none of the dispatcher's overhead.
        return resolve(self._place.handle, partial.device).all_reduce(partial)


class _Linear(_Sharded):
    bias: Parameter | None
    in_features: int
    out_features: int
    _has_bias: bool

    def _whole(self, device: _Device, dtype: torch.dtype | None) -> torch.nn.Module:
        return torch.nn.Linear(self.in_features, self.out_features, self._has_bias, device, dtype)

    @classmethod
    def from_module(cls: type[_Layer], module: torch.nn.Linear, **options: Any) -> _Layer:
        """Copies this rank's slice of a `torch.nn.Linear`. `options` are as for `from_state_dict`."""
        return cls._copy_of(module, torch.nn.Linear, **options)

    def extra_repr(self) -> str:
        """The unsharded sizes, and this rank's place."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, rank {self._place.rank} of {self._place.world}"


class ColumnParallelLinear(_Linear):
    """A linear layer whose output features are split among the ranks.

    It takes the whole input, and returns this rank's slice of the output or, with `gather_output`, all of it.
    """

    _SPLIT: ClassVar = {"weight": 0, "bias": 0}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        group: _Group = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group, "out_features", out_features)
        self.in_features, self.out_features, self._has_bias = in_features, out_features, bias
        self.gather_output = gather_output
        self._draw(device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Takes the whole input. Returns this rank's slice of the output, or all with `gather_output`."""
        if input.requires_grad:
            input = _Replicate.apply(input, self._place)
        output = functional.linear(input, self.weight, self.bias)
        return _Join.apply(output, self._place) if self.gather_output else output


class RowParallelLinear(_Linear):
    """A linear layer whose input features are split among the ranks. It returns the whole output.

    It takes this rank's slice of the input or, with `split_input`, all of it. Every rank holds the whole
    bias, which is added after the all-reduce.
    """

    _SPLIT: ClassVar = {"weight": 1}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        split_input: bool = False,
        group: _Group = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group, "in_features", in_features)
        self.in_features, self.out_features, self._has_bias = in_features, out_features, bias
        self.split_input = split_input
        self._draw(device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Takes this rank's slice of the input, or all with `split_input`. Returns the whole output."""
        features = self.in_features if self.split_input else self.weight.shape[1]
        if input.shape[-1] != features:
            raise ValueError(
                f"with split_input={self.split_input} the input needs {features} of the layer's"
                f" {self.in_features} features, not {input.shape[-1]}"
            )
        if self.split_input:
            input = _Split.apply(input, self._place)
        output = self._sum(functional.linear(input, self.weight))
        return output if self.bias is None else output + self.bias.to(output.dtype)  # as under autocast


class VocabParallelEmbedding(_Sharded):
    """An embedding whose rows are split among the ranks. Its input and output are whole."""

    _SPLIT: ClassVar = {"weight": 0}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        group: _Group = None,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(group, "num_embeddings", num_embeddings)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not among the {num_embeddings} embeddings")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self._draw(device, dtype)

    def _whole(self, device: _Device, dtype: torch.dtype | None) -> torch.nn.Module:
        sizes = self.num_embeddings, self.embedding_dim
        return torch.nn.Embedding(*sizes, self.padding_idx, device=device, dtype=dtype)

    @classmethod
    def _on_meta(cls, rows: int, columns: int, bias: bool, **options: Any) -> "VocabParallelEmbedding":
        return cls(rows, columns, device="meta", **options)

    @classmethod
    def from_module(cls, module: torch.nn.Embedding, **options: Any) -> "VocabParallelEmbedding":
        """Copies this rank's slice of a `torch.nn.Embedding`. `options` are as for `from_state_dict`."""
        for feature in ("max_norm", "scale_grad_by_freq", "sparse"):
            if getattr(module, feature, None):
                raise ValueError(f"VocabParallelEmbedding does not support {feature}")
        options.setdefault("padding_idx", getattr(module, "padding_idx", None))
        return cls._copy_of(module, torch.nn.Embedding, **options)

    def forward(self, input: Tensor) -> Tensor:
        """Takes the same indices on every rank, and returns their whole embeddings."""
        rows = self.weight.shape[0]
        first = self._place.rank * rows
        elsewhere = (input < first) | (input >= first + rows)
        # An index that no rank holds stays out of range, so that all ranks fail as torch's layer does.
        unknown = (input < 0) | (input >= self.num_embeddings)
        indices = (input - first).masked_fill(elsewhere, 0).masked_fill(unknown, rows)
        padding = self.padding_idx
        padding = padding - first if padding is not None and first <= padding < first + rows else None
        vectors = functional.embedding(indices, self.weight, padding)
        return self._sum(vectors.masked_fill(elsewhere.unsqueeze(-1), 0))

    def extra_repr(self) -> str:
        """The unsharded sizes, and this rank's place."""
        return f"{self.num_embeddings}, {self.embedding_dim}, rank {self._place.rank} of {self._place.world}"
