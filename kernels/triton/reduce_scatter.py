"""Reduce-scatter that leaves N bytes on each rank. Link bytes per rank: (W-1) N.

1. Copy the peers' pieces of the input to this rank's buffer.
2. Entry barrier: every peer's copy is complete.
3. Read the own piece from every peer, reduce, write the output.
4. Exit barrier: no peer still reads this buffer when the next call refills it.
"""

import triton
import triton.language as tl

from .. import layout
from . import ptx, sync
from .message import Arguments, at, load_tensor, round_up, store_tensor, tiles
from .reduce import reduce


@triton.jit
def symmcomm_reduce_scatter(
    args: Arguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    size, rank = args.bytes.to(tl.int32), sync.own_rank(args)
    slot = round_up(size, layout.SHARD_ALIGNMENT)
    first, step, lanes = tiles(THREADS)

    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        pieces: tl.tuple = ()
        for i in tl.static_range(1, WORLD):
            piece = args.source + sync.peer_after(args, i, WORLD) * args.stride
            pieces = pieces + (load_tensor(piece, size, offset, mask),)
        for i in tl.static_range(1, WORLD):
            staged = at(sync.buffer(args, rank), sync.peer_after(args, i, WORLD) * slot + offset)
            ptx.store_vector(staged, pieces[i - 1], mask)
    status = sync.entry_barrier(args, sequence, status, WORLD, ARCH)
    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        own = args.source + args.rank * args.stride
        inputs = sync.read_peers(args, rank * slot + offset, own, offset, mask, WORLD)
        store_tensor(args.target, size, offset, reduce(inputs, args.op, DTYPE), mask)
    status = sync.exit_barrier(args, sequence, status, WORLD)
    sync.leave(args, sequence, status, WORLD)
