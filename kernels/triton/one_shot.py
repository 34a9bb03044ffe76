"""One-shot all-reduce. Link bytes per rank: (W-1) N.

1. Copy the input to this rank's buffer.
2. Entry barrier: every peer's copy is complete.
3. Read every peer's buffer, reduce, write the output.
4. Exit barrier: no peer still reads this buffer when the next call refills it.
"""

import triton
import triton.language as tl

from . import sync
from .message import Arguments, store_tensor, tiles
from .reduce import reduce


@triton.jit
def symmcomm_one_shot(
    args: Arguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    size = args.bytes.to(tl.int32)
    first, step, lanes = tiles(THREADS)

    sync.stage(args, status)
    status = sync.entry_barrier(args, sequence, status, WORLD, ARCH)
    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        inputs = sync.read_buffers(args, offset, mask, WORLD)
        store_tensor(args.target, size, offset, reduce(inputs, args.op, DTYPE), mask)
    status = sync.exit_barrier(args, sequence, status, WORLD)
    sync.leave(args, sequence, status, WORLD)
