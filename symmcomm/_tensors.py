"""Checks on the caller's tensors and op, made before anything is sent."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ._dispatch.calls import OPS, dtype_name

_OP_NAMES = {getattr(dist.ReduceOp, name.upper()): name for name in OPS}


def op_name(op: Any, dtype: torch.dtype) -> str:
    if isinstance(op, str):
        name = op.lower() if op.lower() in OPS and op.lower() != "premul_sum" else None
    elif isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        name = _OP_NAMES.get(getattr(op, "op", op))
    else:
        raise TypeError(f"op must be a string such as 'sum', or a ReduceOp, not {op!r}")
    if name is None:
        raise ValueError(f"unknown op {op!r}: use 'sum', 'avg', 'max', 'min' or a ReduceOp")
    inexact = dtype.is_floating_point or dtype.is_complex
    if name == "avg" and not inexact:
        raise ValueError(f"op 'avg' is not defined on {dtype_name(dtype)}: use 'sum' and divide")
    if (name in ("band", "bor", "bxor") and inexact) or (
        name in ("max", "min", "product") and dtype.is_complex
    ):
        raise ValueError(f"op '{name}' is not defined on {dtype_name(dtype)}")
    return name


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """False for sparse, nested and quantized tensors, and for wrappers such as DTensor."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def check_tensor(name: str, tensor: Any, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if not has_plain_memory(tensor):
        raise TypeError(
            f"{name} must be a dense tensor with its own memory, not a sparse, nested or wrapped one"
        )
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but this communicator is on {device}")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} has no memory: its storage was freed")


def check_like(name: str, tensor: Any, like: torch.Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, tensor, like.device)
    if tensor.dtype != like.dtype:
        raise TypeError(f"{name} must have the input's dtype, {like.dtype}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Refuses a view in which several elements may share one address."""
    if tensor.is_contiguous():
        return
    reach = 1
    for stride, size in sorted(
        pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] > 1
    ):
        if stride < reach:
            raise ValueError(
                f"{name} is an expanded or self-overlapping view and cannot be written; clone it first"
            )
        reach += stride * (size - 1)


def _outline(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first byte's address, and that after the last."""
    if not tensor.numel():
        return 0, 0
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = span(first), span(second)
    return (
        start < other_end and other_start < end and bool(np.shares_memory(_outline(first), _outline(second)))
    )


def _same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    dimensions = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.data_ptr() == second.data_ptr() and all(size == 1 or a == b for size, a, b in dimensions)


def check_apart(piece: torch.Tensor, whole: torch.Tensor, index: int) -> None:
    """A call's input and output must be disjoint, unless `piece` is exactly piece `index` of `whole`."""
    if not overlap(piece, whole):
        return
    own = whole if piece.shape == whole.shape else whole.narrow(0, index * len(piece), len(piece))
    if not _same_view(piece, own):
        raise ValueError("out partly overlaps the input; pass a separate tensor")


def check_disjoint(tensors: list[torch.Tensor]) -> None:
    reaching: list[tuple[int, int]] = []
    for (start, end), index in sorted((span(tensor), index) for index, tensor in enumerate(tensors)):
        reaching = [(reach, other) for reach, other in reaching if reach > start]
        for _, other in reaching:
            if overlap(tensors[index], tensors[other]):
                raise ValueError(f"tensors[{min(index, other)}] and tensors[{max(index, other)}] overlap")
        reaching.append((end, index))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether an engine can take the tensor's memory as it is."""
    aligned = tensor.data_ptr() % tensor.element_size() == 0
    return tensor.is_contiguous() and aligned and not tensor.is_neg() and not tensor.is_conj()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor
        if is_dense(tensor)
        else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    )
