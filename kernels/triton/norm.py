"""The residual add and RMSNorm of one row, shared so that the fused and the local kernel give the same bits.

One block takes a row of `args.stride` bytes in two passes, and each lane reads back only what it wrote.
"""

import triton
import triton.language as tl

from .. import layout
from .message import NormArguments, load_tensor, store_tensor
from .ptx import Vector
from .reduce import Values, add, pack, unpack


@triton.jit
def add_residual(
    args: NormArguments,
    row: tl.tensor,
    offset: tl.tensor,
    summed: Vector,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Writes the new residual at `offset` of the row at byte `row`. Returns its sum of squares."""
    size = args.stride.to(tl.int32)
    residual = load_tensor(args.residual + row, size, offset, mask)
    new_residual = pack(add(unpack(summed, DTYPE), unpack(residual, DTYPE)), DTYPE)
    store_tensor(args.new_residual + row, size, offset, new_residual, mask)
    values = unpack(new_residual, DTYPE)
    squares = values[0] * values[0]
    for i in tl.static_range(1, len(values)):
        squares += values[i] * values[i]
    return tl.where(mask, squares, 0.0)


@triton.jit
def _multiply(left: Values, right: Values) -> Values:
    products: Values = ()
    for i in tl.static_range(len(left)):
        products = products + (left[i] * right[i],)
    return products


@triton.jit
def normalise(
    args: NormArguments, row: tl.tensor, squares: tl.tensor, ok: tl.tensor, DTYPE: tl.constexpr
) -> None:
    """As Llama does: scale in fp32, round to the dtype, then multiply by the weight."""
    THREADS: tl.constexpr = squares.shape[0]
    size = args.stride.to(tl.int32)
    hidden = (size // (DTYPE.primitive_bitwidth // 8)).to(tl.float32)
    eps = args.eps.to(tl.uint32).to(tl.float32, bitcast=True)
    scale = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(squares), hidden) + eps))
    for tile in range(0, size, THREADS * layout.VECTOR_BYTES):
        offset = tile + tl.arange(0, THREADS) * layout.VECTOR_BYTES
        mask = (offset < size) & ok
        new_residual = load_tensor(args.new_residual + row, size, offset, mask)
        weight = load_tensor(args.weight, size, offset, mask)
        values = unpack(new_residual, DTYPE)
        scaled: Values = ()
        for i in tl.static_range(len(values)):
            scaled = scaled + (values[i] * scale,)
        normed = _multiply(unpack(pack(scaled, DTYPE), DTYPE), unpack(weight, DTYPE))
        store_tensor(args.target + row, size, offset, pack(normed, DTYPE), mask)
