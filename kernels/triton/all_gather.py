"""All-gather of N bytes from each rank. Link bytes per rank: (W-1) N.

1. Copy the input to this rank's buffer.
2. Entry barrier: every peer's copy is complete.
3. Copy every rank's buffer to its piece of the output.
4. Exit barrier: no peer still reads this buffer when the next call refills it.
"""

import triton
import triton.language as tl

from . import sync
from .message import Arguments, store_tensor, tiles, unit


@triton.jit
def symmcomm_all_gather(
    args: Arguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    size = args.bytes.to(tl.int32)
    first, step, lanes = tiles(THREADS)

    sync.stage(args, status, unit(DTYPE))
    status = sync.entry_barrier(args, sequence, status, WORLD, ARCH)
    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        pieces = sync.read_buffers(args, offset, mask, WORLD)
        for peer in tl.static_range(WORLD):
            store_tensor(args.target + peer * args.stride, size, offset, pieces[peer], mask, unit(DTYPE))
    status = sync.exit_barrier(args, sequence, status, WORLD)
    sync.leave(args, sequence, status, WORLD, unit(DTYPE))
