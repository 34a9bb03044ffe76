"""Two-shot all-reduce. Rank r owns shard r of the message. Link bytes per rank: 2 N (W-1)/W.

1. Copy the peers' shards of the input to this rank's buffer.
2. Entry barrier: every peer's copy is complete.
3. Read the own shard from every peer, reduce, and write the result back over what was read.
4. Exit barrier: every peer's result has arrived, and no peer still reads this buffer.
5. Copy the peers' shards from this rank's buffer to the output.
"""

import triton
import triton.language as tl

from . import ptx, sync
from .message import Arguments, at, load_tensor, shard_bytes, store_tensor, tiles
from .reduce import reduce


@triton.jit
def _peers_shards(
    args: Arguments, shard: tl.tensor, inside: tl.tensor, status: tl.tensor, WORLD: tl.constexpr
) -> tl.tuple:
    """For each peer's shard, the message's offsets that lie `inside` it, and their mask."""
    offsets: tl.tuple = ()
    masks: tl.tuple = ()
    for i in tl.static_range(1, WORLD):
        offset = sync.peer_after(args, i, WORLD) * shard + inside
        offsets = offsets + (offset,)
        masks = masks + ((inside < shard) & (status == 0) & (offset < args.bytes.to(tl.int32)),)
    return offsets, masks


@triton.jit
def symmcomm_two_shot(
    args: Arguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    size, rank = args.bytes.to(tl.int32), sync.own_rank(args)
    shard, buffer = shard_bytes(size, WORLD), sync.buffer(args, rank)
    first, step, lanes = tiles(THREADS)

    for tile in range(first, shard, step):
        offsets, masks = _peers_shards(args, shard, tile + lanes, status, WORLD)
        pieces: tl.tuple = ()
        for i in tl.static_range(WORLD - 1):
            pieces = pieces + (load_tensor(args.source, size, offsets[i], masks[i]),)
        for i in tl.static_range(WORLD - 1):
            ptx.store_vector(at(buffer, offsets[i]), pieces[i], masks[i])
    status = sync.entry_barrier(args, sequence, status, WORLD, ARCH)
    for tile in range(first, shard, step):
        offset = rank * shard + tile + lanes
        mask = (tile + lanes < shard) & (status == 0) & (offset < size)
        result = reduce(sync.read_peers(args, offset, args.source, offset, mask, WORLD), args.op, DTYPE)
        for i in tl.static_range(1, WORLD):
            ptx.store_vector(at(sync.buffer(args, sync.peer_after(args, i, WORLD)), offset), result, mask)
        store_tensor(args.target, size, offset, result, mask)
    status = sync.exit_barrier(args, sequence, status, WORLD)
    for tile in range(first, shard, step):
        offsets, masks = _peers_shards(args, shard, tile + lanes, status, WORLD)
        results: tl.tuple = ()
        for i in tl.static_range(WORLD - 1):
            results = results + (ptx.load_vector(at(buffer, offsets[i]), masks[i]),)
        for i in tl.static_range(WORLD - 1):
            store_tensor(args.target, size, offsets[i], results[i], masks[i])
    sync.leave(args, sequence, status, WORLD)
