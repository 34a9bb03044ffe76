"""Residual add and RMSNorm of rows that are already summed. It is local and waits for nobody.

It follows an ordinary all-reduce where a batch is too large to push, and gives the fused kernel's bits.
"""

import triton
import triton.language as tl

from .. import layout
from . import ptx
from .message import NormArguments, load_tensor
from .norm import add_residual, normalise


@triton.jit
def symmcomm_rmsnorm(
    args: NormArguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    if ARCH >= 90:
        ptx.wait_for_previous_kernel()
    ptx.admit_next_kernel(ARCH)
    size = args.stride.to(tl.int32)
    row = tl.program_id(0) * args.stride
    squares = tl.zeros((THREADS,), tl.float32)
    for tile in range(0, size, THREADS * layout.VECTOR_BYTES):
        offset = tile + tl.arange(0, THREADS) * layout.VECTOR_BYTES
        summed = load_tensor(args.source + row, size, offset, offset < size)
        squares += add_residual(args, row, offset, summed, offset < size, DTYPE)
    normalise(args, row, squares, True, DTYPE)
