"""Everything that waits: entering and leaving a call, the barriers and the inboxes.

docs/protocol.md says why it is safe. cuda/sync.cuh is the same protocol.

A lane's *status* is 0 while all is well. Otherwise it holds a fault, and above that the peers it was
waiting for; the lane then sends, waits for and reads nothing more.
"""

import triton
import triton.language as tl

from .. import layout
from . import ptx
from .message import Arguments, at, fill_result_with_nan, load_tensor, tiles
from .ptx import Vector


@triton.jit
def _word(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.uint64))


@triton.jit
def _number(sequence: tl.tensor) -> tl.tensor:
    return (sequence >> layout.SEQUENCE_CALL_SHIFT) + 1


@triton.jit
def _arrived(sequence: tl.tensor) -> tl.tensor:
    return sequence.to(tl.int32) >> layout.SEQUENCE_ARRIVAL_SHIFT & (layout.MAX_BLOCKS - 1)


@triton.jit
def _lanes(status: tl.tensor) -> tl.tensor:
    return tl.arange(0, status.shape[0])


@triton.jit
def _workspace(args: Arguments, owner: tl.tensor) -> tl.tensor:
    return args.workspaces + tl.cast(owner, tl.uint32) * args.workspace_bytes


@triton.jit
def _record(args: Arguments) -> tl.tensor:
    return args.control + layout.CONTROL_RECORDS + args.rank * layout.RECORD_BYTES


@triton.jit
def _limits(args: Arguments) -> ptx.Limits:
    return args.control, _record(args), args.timeout_ns


@triton.jit
def _signature(args: Arguments, sequence: tl.tensor) -> tl.tensor:
    return args.signature | _number(sequence) % (1 << layout.TAG_BITS)


@triton.jit
def _signature_slot(args: Arguments, sequence: tl.tensor, owner: tl.tensor, sender: tl.tensor) -> tl.tensor:
    slot = (_number(sequence).to(tl.int32) & 1) * layout.MAX_GPU_RANKS + sender
    return at(_workspace(args, owner), layout.SIGNATURES + slot * 8)


@triton.jit
def _flag(args: Arguments, flags: tl.constexpr, owner: tl.tensor, sender: tl.tensor) -> tl.tensor:
    return at(_workspace(args, owner), flags + (tl.program_id(0) * layout.MAX_GPU_RANKS + sender) * 8)


@triton.jit
def _pairs_with_peer(args: Arguments, status: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    """Lane p of each block signals and waits for rank p."""
    return (_lanes(status) < WORLD) & (_lanes(status) != own_rank(args)) & (status == 0)


@triton.jit
def own_rank(args: Arguments) -> tl.tensor:
    return args.rank.to(tl.int32)


@triton.jit
def peer_after(args: Arguments, step: tl.constexpr, WORLD: tl.constexpr) -> tl.tensor:
    """The `step`-th peer after this rank. Ranks that write in this order never share a link at once."""
    peer = own_rank(args) + step
    return tl.where(peer >= WORLD, peer - WORLD, peer)


@triton.jit
def buffer(args: Arguments, owner: tl.tensor) -> tl.tensor:
    return _workspace(args, owner) + layout.HEADER_BYTES + layout.BUFFER_REGION * args.region_bytes


@triton.jit
def _inbox(args: Arguments, sequence: tl.tensor, owner: tl.tensor) -> tl.tensor:
    return (
        _workspace(args, owner)
        + layout.HEADER_BYTES
        + (layout.SCATTER_REGION + _number(sequence) % 2) * args.region_bytes
    )


@triton.jit
def enter(args: Arguments, THREADS: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """Takes the call's number. Returns the sequence word as it was, and the lanes' status."""
    if ARCH >= 90:
        ptx.wait_for_previous_kernel()
    blocks = tl.num_programs(0)
    # The grid's arrivals add up to one call, so the number advances only when the last block has read it.
    arrivals = tl.where(tl.program_id(0) + 1 < blocks, 1, layout.MAX_BLOCKS + 1 - blocks).to(tl.uint64)
    counter = _word(args.state + layout.STATE_SEQUENCE)
    sequence = tl.atomic_add(
        counter, (arrivals << layout.SEQUENCE_ARRIVAL_SHIFT) + 1, sem="relaxed", scope="gpu"
    )
    low, arrived = sequence.to(tl.int32), _arrived(sequence)
    # If more blocks are running than this grid has had arrive, some belong to another call.
    siblings = tl.where(arrived < blocks, arrived, arrived + blocks - layout.MAX_BLOCKS)
    fault = tl.where(low & layout.SEQUENCE_RUNNING > siblings, layout.FAULT_OVERLAP, 0)
    fault = tl.where(low & layout.SEQUENCE_POISONED != 0, layout.FAULT_POISONED, fault)
    return sequence, tl.full((THREADS,), fault, tl.uint32)


@triton.jit
def announce(args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> None:
    """Sends the signature to the peers and the host. Once per call; the entry barrier does it itself.

    It falls to the first block, since a later one may be poisoned by a sibling that failed.
    """
    if _arrived(sequence) | ptx.warp() == 0:
        lanes, rank, signature = _lanes(status), own_rank(args), _signature(args, sequence)
        record = _record(args) + layout.RECORD_CALL
        ptx.store_pair_relaxed_sys(record, _number(sequence), signature, (lanes == rank) & (status == 0))
        slot = _signature_slot(args, sequence, lanes, rank)
        ptx.store_relaxed_sys(slot, signature, _pairs_with_peer(args, status, WORLD))


@triton.jit
def _check_signature(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr
) -> tl.tensor:
    peer, active = _lanes(status), _pairs_with_peer(args, status, WORLD)
    slot = _signature_slot(args, sequence, own_rank(args), peer)
    return ptx.await_signature(status, active, slot, _signature(args, sequence), peer, _limits(args))


@triton.jit
def _signal(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, flags: tl.constexpr, WORLD: tl.constexpr
) -> None:
    flag = _flag(args, flags, _lanes(status), own_rank(args))
    ptx.store_release_sys(flag, _number(sequence), _pairs_with_peer(args, status, WORLD))


@triton.jit
def _await(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, flags: tl.constexpr, WORLD: tl.constexpr
) -> tl.tensor:
    peer, active = _lanes(status), _pairs_with_peer(args, status, WORLD)
    flag = _flag(args, flags, own_rank(args), peer)
    return ptx.await_flag(status, active, flag, _number(sequence), peer, _limits(args))


@triton.jit
def agree(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Returns once every peer has entered this call with the same signature. It orders no data."""
    if ptx.warp() == 0:
        status = _check_signature(args, sequence, status, WORLD)
    status = ptx.sync_block(status)
    ptx.admit_next_kernel(ARCH)
    return status


@triton.jit
def entry_barrier(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """What this block wrote before a barrier is visible after it to the same block of every rank."""
    status = ptx.sync_block(status)
    if ptx.warp() == 0:
        _signal(args, sequence, status, layout.ENTRY_FLAGS, WORLD)
        # Only now, or the signal's release would wait for these stores to be acknowledged.
        announce(args, sequence, status, WORLD)
        # First, because a peer with another grid may never signal this block.
        status = _check_signature(args, sequence, status, WORLD)
        status = _await(args, sequence, status, layout.ENTRY_FLAGS, WORLD)
    status = ptx.sync_block(status)
    ptx.admit_next_kernel(ARCH)
    return status


@triton.jit
def exit_barrier(args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    status = ptx.sync_block(status)
    if ptx.warp() == 0:
        _signal(args, sequence, status, layout.EXIT_FLAGS, WORLD)
        status = _await(args, sequence, status, layout.EXIT_FLAGS, WORLD)
    return ptx.sync_block(status)


@triton.jit
def stage(args: Arguments, status: tl.tensor, UNIT: tl.constexpr = 2) -> None:
    """Copies this block's share of the input to this rank's buffer."""
    size = args.bytes.to(tl.int32)
    first, step, lanes = tiles(status.shape[0])
    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        vector = load_tensor(args.source, size, offset, mask, UNIT)
        ptx.store_vector(at(buffer(args, own_rank(args)), offset), vector, mask)


@triton.jit
def read_buffers(args: Arguments, offset: tl.tensor, mask: tl.tensor, WORLD: tl.constexpr) -> tl.tuple:
    """The vector at `offset` of every rank's buffer."""
    vectors: tl.tuple = ()
    for peer in tl.static_range(WORLD):
        vectors = vectors + (ptx.load_vector(at(buffer(args, peer), offset), mask),)
    return vectors


@triton.jit
def read_peers(
    args: Arguments, offset: tl.tensor, tensor: tl.tensor, tensor_offset: tl.tensor, mask: tl.tensor,
    WORLD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The vector at `offset` of every peer's buffer, and this rank's straight from its `tensor`.

    That one is put in place last, so that all the loads are in flight together.
    """
    loaded: tl.tuple = ()
    for peer in tl.static_range(WORLD):
        loaded = loaded + (ptx.load_vector(at(buffer(args, peer), offset), mask & (own_rank(args) != peer)),)
    own = load_tensor(tensor, args.bytes.to(tl.int32), tensor_offset, mask)
    vectors: tl.tuple = ()
    for peer in tl.static_range(WORLD):
        words: Vector = ()
        for i in tl.static_range(4):
            words = words + (tl.where(own_rank(args) == peer, own[i], loaded[peer][i]),)
        vectors = vectors + (words,)
    return vectors


@triton.jit
def _escape_marker(vector: Vector) -> Vector:
    words: Vector = ()
    for i in tl.static_range(4):
        words = words + (tl.where(vector[i] == layout.MARKER, layout.ESCAPED_MARKER, vector[i]),)
    return words


@triton.jit
def send(
    args: Arguments, sequence: tl.tensor, slot: tl.tensor, offset: tl.tensor, vector: Vector, mask: tl.tensor,
    WORLD: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a vector at `offset` of this rank's slot in every peer's inbox. Slots are `slot` bytes apart."""
    escaped = _escape_marker(vector)
    for step in tl.static_range(1, WORLD):
        inbox = _inbox(args, sequence, peer_after(args, step, WORLD))
        ptx.store_vector_relaxed_sys(at(inbox, own_rank(args) * slot + offset), escaped, mask)


@triton.jit
def receive(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, slot: tl.tensor, offset: tl.tensor, own: Vector,
    mask: tl.tensor, WORLD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Takes what every peer sent to `offset`. Returns the new status and one vector per rank."""
    first = at(_inbox(args, sequence, own_rank(args)), offset)
    addresses: tl.tuple = ()
    for peer in tl.static_range(WORLD):
        addresses = addresses + (at(first, peer * slot),)
    return ptx.receive(status, mask, addresses, own_rank(args), _escape_marker(own), _limits(args))


@triton.jit
def _fail(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr, UNIT: tl.constexpr
) -> None:
    """Records the fault, poisons the communicator, and has one block of the grid fill the result with NaN.

    A poisoned call touches only the state and its own result, since all else may be unmapped by then.
    """
    for peer in tl.static_range(WORLD):
        missed = status & (1 << layout.MISSING_SHIFT + peer)
        ptx.store_one_relaxed_sys(_record(args) + (layout.RECORD_MISSING + peer * 8), missed)
    fault = status % (1 << layout.MISSING_SHIFT)
    ptx.store_relaxed_sys(
        _record(args) + layout.RECORD_EXPIRED, args.timeout_ns, fault == layout.FAULT_TIMEOUT
    )
    tl.debug_barrier()
    one, recorded = tl.full((), 1, tl.uint64), (fault != 0) & (fault != layout.FAULT_POISONED)
    ptx.store_release_sys(at(_record(args), layout.RECORD_FAULTS + fault * 8), one, recorded)
    tl.debug_barrier()
    counter, first_lane = args.state + layout.STATE_SEQUENCE, _lanes(status) == 0
    tl.atomic_or(_word(counter), layout.SEQUENCE_POISONED, sem="relaxed", scope="gpu")
    # The first block to claim this result for this launch fills it, unless an earlier chunk has.
    claim = (args.result + 1) << layout.TAG_BITS | _number(sequence) % (1 << layout.TAG_BITS)
    change = (
        tl.atomic_xchg(_word(args.state + layout.STATE_FILLER), claim, sem="relaxed", scope="gpu") ^ claim
    )
    ptx.decrement_release_gpu(counter, first_lane)
    if change >> (args.continues * layout.TAG_BITS) != 0:
        ptx.await_siblings(counter, first_lane)
        tl.debug_barrier()
        fill_result_with_nan(args, status.shape[0], UNIT)


@triton.jit
def leave(
    args: Arguments, sequence: tl.tensor, status: tl.tensor, WORLD: tl.constexpr, UNIT: tl.constexpr = 2
) -> None:
    if ptx.any_in_block(status):
        _fail(args, sequence, status, WORLD, UNIT)
    elif tl.num_programs(0) > 1:
        # The release lets a sibling that fails later overwrite this block's output with NaN.
        ptx.decrement_release_gpu(args.state + layout.STATE_SEQUENCE, _lanes(status) == 0)
    else:
        ptx.decrement_relaxed_gpu(args.state + layout.STATE_SEQUENCE, _lanes(status) == 0)
