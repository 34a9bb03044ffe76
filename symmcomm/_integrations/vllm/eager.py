"""Fuses an all-reduce with the RMSNorm after it, where batch invariance leaves a model uncompiled.

There vLLM calls the all-reduce and then the norm layer, and shows no hook both. So our communicator puts the
sum off, and our norm layer makes it. Each layer earns that in its first two calls:

1. In vLLM's profiling run, whose results nobody reads, it is given the latest all-reduce's result.
2. In its next call that sum is put off, and reaches the layer with nothing having read it.

From then on the layer has our kernel's bits, or else vLLM's, for good: a batch never decides between them.
A sum that no layer has asked for is made at once, since its reader may be a kernel that PyTorch never sees.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.custom_op import CustomOp, maybe_get_oot_by_class
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from ..servers.adapter import Adapter
from ..servers.norm import Norm, Pair
from .op import tensor_parallel_communicator

_Tensor: Any = torch.Tensor
_DESCRIPTIONS = {_Tensor.shape.__get__, _Tensor.dtype.__get__, _Tensor.size, _Tensor.dim}
_VIEWS = {_Tensor.view, _Tensor.reshape, _Tensor.contiguous, _Tensor.__getitem__}


class _PendingSum(torch.Tensor):
    """The result of an all-reduce that runs when PyTorch is first asked for its elements.

    Until then it has no memory. So a kernel that takes its address behind PyTorch's back fails, and cannot
    read a sum that has not been made.
    """

    adapter: Adapter
    partial: torch.Tensor | None  # None once `memory` is filled in
    memory: torch.Tensor

    @classmethod
    def of(cls, partial: torch.Tensor, adapter: Adapter) -> "_PendingSum":
        hollow = torch.empty_like(partial)
        pending = hollow.as_subclass(cls)
        hollow.untyped_storage().resize_(0)
        pending.adapter, pending.partial, pending.memory = adapter, partial, torch.empty_like(partial)
        return pending

    def mark_made(self) -> None:
        self.partial = None
        with torch.inference_mode():  # which Dynamo leaves while it looks at a tensor
            super().__torch_function__(_Tensor.set_, (), (self, self.memory))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _DESCRIPTIONS or func in _VIEWS) and isinstance(args[0], cls):
            memory = args[0].memory
            result = func(memory, *_settled(args[1:]), **_settled(kwargs))
            if func in _DESCRIPTIONS:
                return result
            if _layout(result) == _layout(memory):  # as a mixture of experts hands on its result
                return args[0]
        return func(*_settled(args), **_settled(kwargs))


def _settled(value: Any) -> Any:
    """Makes every sum in these arguments that was put off, and returns them with plain tensors."""
    if isinstance(value, _PendingSum):
        if value.partial is not None:
            value.adapter.all_reduce(value.partial, value.memory)
            value.mark_made()
        return value.memory
    if type(value) in (list, tuple):
        return type(value)(map(_settled, value))
    return {key: _settled(each) for key, each in value.items()} if isinstance(value, dict) else value


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Fuser:
    """Knows which of a step's all-reduces feed our layers, each by the last norm and the calls since it."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._wanted: set[tuple[object, int]] = set()
        self._step: Callable[[], Any] = lambda: None
        self._place: tuple[object, int] = None, 0
        # Held, so that no other tensor can have its address.
        self._latest: torch.Tensor | None = None

    def _follows_a_norm(self) -> bool:
        """Places mean nothing across steps, since the next step may be another model's."""
        return is_forward_context_available() and self._step() is get_forward_context()

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        self._latest = None
        if not self._follows_a_norm():
            return self.adapter.all_reduce(tensor)
        self._place = self._place[0], self._place[1] + 1
        if self._place in self._wanted:
            return _PendingSum.of(tensor, self.adapter)
        self._latest = self.adapter.all_reduce(tensor)
        return self._latest

    def claim(self, rows: torch.Tensor) -> bool:
        """If these rows are the latest all-reduce's result, puts that one off in later steps."""
        if self._latest is None or isinstance(rows, _PendingSum) or not self._follows_a_norm():
            return False
        if found := _layout(rows) == _layout(self._latest):
            self._wanted.add(self._place)
        return found

    def note_norm(self, token: object) -> None:
        self._latest, self._place = None, (token, 0)
        self._step = weakref.ref(get_forward_context()) if is_forward_context_available() else lambda: None


class _Bits(enum.Enum):
    UNKNOWN, ON_TRIAL, OURS, THEIRS = range(4)


def _is_profiling() -> bool:
    return is_forward_context_available() and get_forward_context().attn_metadata is None


class _FusingLayer(CustomOp):
    _offset: float
    _in_place: bool  # whether vLLM's layer, given a residual, overwrites both of its arguments

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._bits, self._token = _Bits.UNKNOWN, object()

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if is_compiling() or not (fuser := _fuser()):
            return super().forward(x, residual)
        residual = _settled(residual)
        norm = Norm(residual, self.weight, self.variance_epsilon, self._offset)
        pending = isinstance(x, _PendingSum) and x.partial is not None
        fits = self._bits is not _Bits.THEIRS and self._is_plain() and norm.fits(x)
        if self._bits is _Bits.UNKNOWN:
            self._bits = _Bits.ON_TRIAL if fits and _is_profiling() and fuser.claim(x) else _Bits.THEIRS
        elif self._bits is _Bits.ON_TRIAL:
            self._bits = _Bits.OURS if fits and pending else _Bits.THEIRS
        elif fits:
            fuser.claim(x)
        fuser.note_norm(self._token)
        if not (fits and self._bits is _Bits.OURS):
            return super().forward(_settled(x), residual)
        normed, added = self._normalise(x, norm)
        return normed if residual is None else (normed, added)

    def _is_plain(self) -> bool:
        return getattr(self, "has_weight", True) and getattr(self, "variance_size_override", None) is None

    def _normalise(self, x: torch.Tensor, norm: Norm) -> Pair:
        """Leaves in `x` and the residual what vLLM's layer would."""
        memory = x.memory if isinstance(x, _PendingSum) else x
        if norm.residual is not None and self._in_place:
            norm = norm._replace(out=memory, residual_out=norm.residual)
        if isinstance(x, _PendingSum) and x.partial is not None:
            fused = norm._replace(residual_out=memory) if norm.residual is None else norm
            if results := x.adapter.all_reduce_norm(x.partial, fused):
                if norm.residual is None or self._in_place:  # or else a later reader makes the sum again
                    x.mark_made()
                return results
        return norm.after(_settled(x))


class FusingRMSNorm(_FusingLayer, RMSNorm):
    _offset, _in_place = 0.0, True


class FusingGemmaRMSNorm(_FusingLayer, GemmaRMSNorm):
    _offset, _in_place = 1.0, False


def _fuser() -> Fuser | None:
    return getattr(tensor_parallel_communicator(), "fuser", None)


@functools.cache
def register_layers() -> None:
    """Has vLLM build our norm layers in place of its own, unless another plugin has replaced them."""
    for theirs, ours in ((RMSNorm, FusingRMSNorm), (GemmaRMSNorm, FusingGemmaRMSNorm)):
        if maybe_get_oot_by_class(theirs) is theirs:
            theirs.register_oot(ours)
            ours.name = theirs.name  # by which `custom_ops` turns vLLM's kernel on or off
