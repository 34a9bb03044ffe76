"""The kernel's arguments, and access to the caller's tensors as 16-byte vectors.

Offsets are in bytes. A tensor may start at any multiple of `UNIT`, and end inside a vector.
"""

from collections import namedtuple
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from .. import layout
from . import ptx
from .ptx import Vector

if TYPE_CHECKING:
    Arguments = Any
    NormArguments = Any
else:
    Arguments = namedtuple("Arguments", layout.ARGUMENTS)
    NormArguments = namedtuple("NormArguments", layout.ARGUMENTS + layout.NORM_ARGUMENTS)


@triton.jit
def tiles(THREADS: tl.constexpr) -> tl.tuple:
    """This warp's first offset, its step, and each lane's offset within a warp's tile.

    Every phase of a kernel walks with these, so a lane owns the same offsets throughout.
    """
    first = (tl.program_id(0) * THREADS + ptx.warp() * 32) * layout.VECTOR_BYTES
    step = tl.num_programs(0) * (THREADS * layout.VECTOR_BYTES)
    return first, step, tl.arange(0, THREADS) % 32 * layout.VECTOR_BYTES


@triton.jit
def round_up(size: tl.tensor, multiple: tl.constexpr) -> tl.tensor:
    return ((size.to(tl.uint32) + (multiple - 1)) // multiple * multiple).to(tl.int32)


@triton.jit
def shard_bytes(size: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    return (round_up(size, WORLD * layout.SHARD_ALIGNMENT).to(tl.uint32) // WORLD).to(tl.int32)


@triton.jit
def at(address: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return address + offset.to(tl.uint32)


@triton.constexpr_function
def unit(dtype: tl.dtype) -> int:
    """The bytes of one access at a tensor's edge."""
    return min(dtype.primitive_bitwidth // 8, 2)


@triton.jit
def load_tensor(
    tensor: tl.tensor, size: tl.tensor, offset: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr = 2
) -> Vector:
    """Bytes past the tensor's end read as zero."""
    return ptx.load_up_to(at(tensor, offset), size - offset, mask, UNIT)


@triton.jit
def store_tensor(
    tensor: tl.tensor, size: tl.tensor, offset: tl.tensor, vector: Vector, mask: tl.tensor,
    UNIT: tl.constexpr = 2,
) -> None:  # fmt: skip
    ptx.store_up_to(at(tensor, offset), size - offset, vector, mask, UNIT)


@triton.jit
def fill_result_with_nan(args: Arguments, THREADS: tl.constexpr, UNIT: tl.constexpr) -> None:
    """One block does all of it, or a few at once if calls overlap."""
    size = args.result_bytes.to(tl.int64)
    nan = args.nan_byte if UNIT == 1 else 0xFFFF
    for start in range(0, size, UNIT * THREADS):
        offset = start + UNIT * tl.arange(0, THREADS)
        ptx.store_narrow_relaxed_gpu(args.result + offset.to(tl.uint64), nan, offset < size, UNIT)
        if len(args) > layout.ARGUMENT_COUNT:  # the norm has a second result
            ptx.store_narrow_relaxed_gpu(args.new_residual + offset.to(tl.uint64), nan, offset < size, UNIT)
