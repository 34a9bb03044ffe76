"""All-reduce, residual add and RMSNorm on the push protocol. Link bytes per rank: (W-1) N.

A block owns whole rows, each padded to whole vectors in the inbox.

1. Write the input's rows to this rank's slot of every peer's inbox.
2. For each row: poll the own inbox, restore the marker, sum, add the residual, then normalise.
"""

import triton
import triton.language as tl

from .. import layout
from . import sync
from .message import NormArguments, load_tensor, round_up
from .norm import add_residual, normalise
from .reduce import add_ranks, pack


@triton.jit
def symmcomm_push_rmsnorm(
    args: NormArguments, DTYPE: tl.constexpr, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    sequence, status = sync.enter(args, THREADS, ARCH)
    sync.announce(args, sequence, status, WORLD)
    size = args.stride.to(tl.int32)
    rows, padded = args.bytes.to(tl.int32) // size, round_up(size, layout.VECTOR_BYTES)
    slot = round_up(rows * padded, layout.SHARD_ALIGNMENT)
    lanes = tl.arange(0, THREADS) * layout.VECTOR_BYTES

    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        for tile in range(0, size, THREADS * layout.VECTOR_BYTES):
            offset = tile + lanes
            mask = (offset < size) & (status == 0)
            own = load_tensor(args.source + row * size, size, offset, mask)
            sync.send(args, sequence, slot, row * padded + offset, own, mask, WORLD)
    status = sync.agree(args, sequence, status, WORLD, ARCH)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        squares = tl.zeros((THREADS,), tl.float32)
        for tile in range(0, size, THREADS * layout.VECTOR_BYTES):
            offset = tile + lanes
            mask = (offset < size) & (status == 0)
            own = load_tensor(args.source + row * size, size, offset, mask)
            status, inputs = sync.receive(
                args, sequence, status, slot, row * padded + offset, own, mask, WORLD
            )
            summed = pack(add_ranks(inputs, DTYPE), DTYPE)
            squares += add_residual(args, row * size, offset, summed, mask & (status == 0), DTYPE)
        normalise(args, row * size, squares, status == 0, DTYPE)
    sync.leave(args, sequence, status, WORLD)
