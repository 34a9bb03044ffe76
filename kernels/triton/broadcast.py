"""Broadcast of N bytes from the root. Link bytes: N for each other rank, so (W-1) N out of the root.

1. The root copies the input to its buffer.
2. Entry barrier: that copy is complete.
3. The others copy the root's buffer to the output.
4. Exit barrier: no peer still reads that buffer when the next call refills it.
"""

import triton
import triton.language as tl

from . import ptx, sync
from .message import Arguments, at, store_tensor, tiles, unit


@triton.jit
def symmcomm_broadcast(
    args: Arguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    size = args.bytes.to(tl.int32)
    first, step, lanes = tiles(THREADS)

    if args.rank == args.root:
        sync.stage(args, status, unit(DTYPE))
    status = sync.entry_barrier(args, sequence, status, WORLD, ARCH)
    if args.rank != args.root:
        for tile in range(first, size, step):
            offset = tile + lanes
            mask = (offset < size) & (status == 0)
            piece = ptx.load_vector(at(sync.buffer(args, args.root), offset), mask)
            store_tensor(args.target, size, offset, piece, mask, unit(DTYPE))
    status = sync.exit_barrier(args, sequence, status, WORLD)
    sync.leave(args, sequence, status, WORLD, unit(DTYPE))
