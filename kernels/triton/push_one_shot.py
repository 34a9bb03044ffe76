"""Push one-shot all-reduce: one link crossing and no barrier. Link bytes per rank: (W-1) N.

1. Write the input to this rank's slot of every peer's inbox.
2. Poll the own inbox until no word is the marker, restore the marker, reduce, write the output.

Calls alternate between two inboxes: a peer reuses one only after hearing from this rank's next call.
"""

import triton
import triton.language as tl

from .. import layout
from . import sync
from .message import Arguments, load_tensor, round_up, store_tensor, tiles
from .reduce import reduce


@triton.jit
def symmcomm_push_one_shot(
    args: Arguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    sync.announce(args, sequence, status, WORLD)
    size = args.bytes.to(tl.int32)
    slot = round_up(size, layout.SHARD_ALIGNMENT)
    first, step, lanes = tiles(THREADS)

    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        sync.send(args, sequence, slot, offset, load_tensor(args.source, size, offset, mask), mask, WORLD)
    status = sync.agree(args, sequence, status, WORLD, ARCH)
    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        own = load_tensor(args.source, size, offset, mask)
        status, inputs = sync.receive(args, sequence, status, slot, offset, own, mask, WORLD)
        store_tensor(args.target, size, offset, reduce(inputs, args.op, DTYPE), mask & (status == 0))
    sync.leave(args, sequence, status, WORLD)
