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
def _lanes(status: tl.tensor) -> tl.tensor:
    return tl.arange(0, status.shape[0])


@triton.jit
def _workspace(args: Arguments, owner: tl.tensor) -> tl.tensor:
    return args.workspaces + tl.cast(owner, tl.uint32) * args.workspace_bytes


@triton.jit
def _record(args: Arguments) -> tl.tensor:
    return args.control + layout.CONTROL_RECORDS + args.rank * layout.RECORD_BYTES


@triton.jit
def _signature(args: Arguments, number: tl.tensor) -> tl.tensor:
    return args.signature | number % (1 << layout.TAG_BITS)


@triton.jit
def _signature_slot(args: Arguments, number: tl.tensor, owner: tl.tensor, sender: tl.tensor) -> tl.tensor:
    slot = (number.to(tl.int32) & 1) * layout.MAX_GPU_RANKS + sender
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
    """The `step`-th peer after this rank. Ranks that write in this order use different links at any moment."""
    peer = own_rank(args) + step
    return tl.where(peer >= WORLD, peer - WORLD, peer)


@triton.jit
def buffer(args: Arguments, owner: tl.tensor) -> tl.tensor:
    return _workspace(args, owner) + layout.HEADER_BYTES + layout.BUFFER_REGION * args.region_bytes


@triton.jit
def _inbox(args: Arguments, number: tl.tensor, owner: tl.tensor) -> tl.tensor:
    return (
        _workspace(args, owner)
        + layout.HEADER_BYTES
        + (layout.SCATTER_REGION + number % 2) * args.region_bytes
    )


@triton.jit
def enter(args: Arguments, WORLD: tl.constexpr, THREADS: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """Takes the call's number and sends the signature. Returns the number and the lanes' status."""
    if ARCH >= 90:
        ptx.wait_for_previous_kernel()
    block, blocks = tl.program_id(0), tl.num_programs(0)
    # The grid's arrivals add up to one call, so the number advances only when the last block has read it.
    arrivals = tl.where(block == 0, layout.MAX_BLOCKS + 1 - blocks, 1).to(tl.uint64)
    ticket = _word(args.state + layout.STATE_TICKET)
    taken = tl.atomic_add(ticket, (arrivals << layout.TICKET_ARRIVAL_SHIFT) + 1, sem="relaxed", scope="gpu")
    number = (taken >> layout.TICKET_CALL_SHIFT) + 1
    low = taken.to(tl.int32)
    arrived = low >> layout.TICKET_ARRIVAL_SHIFT & (layout.MAX_BLOCKS - 1)
    overlap = tl.where(arrived == 0, low & layout.TICKET_RUNNING != 0, (block == 0) & (arrived >= blocks))
    fault = tl.where(
        low & layout.TICKET_SEALED != 0, layout.FAULT_SEALED, tl.where(overlap, layout.FAULT_OVERLAP, 0)
    )
    status = tl.full((THREADS,), fault, tl.uint32)
    if block == 0:
        lanes, rank, signature = _lanes(status), own_rank(args), _signature(args, number)
        slot = _signature_slot(args, number, lanes, rank)
        ptx.store_relaxed_sys(slot, signature, _pairs_with_peer(args, status, WORLD))
        ptx.store_pair_relaxed_sys(
            _record(args) + layout.RECORD_CALL, number, signature, (lanes == rank) & (status == 0)
        )
    return number, status


@triton.jit
def _check_signature(args: Arguments, number: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    peer, active = _lanes(status), _pairs_with_peer(args, status, WORLD)
    slot = _signature_slot(args, number, own_rank(args), peer)
    return ptx.await_signature(
        status, active, slot, _signature(args, number), peer, args.control, args.timeout_ns
    )


@triton.jit
def _signal(
    args: Arguments, number: tl.tensor, status: tl.tensor, flags: tl.constexpr, WORLD: tl.constexpr
) -> tl.tensor:
    status = ptx.sync_block(status)
    flag = _flag(args, flags, _lanes(status), own_rank(args))
    ptx.store_release_sys(flag, number, _pairs_with_peer(args, status, WORLD))
    return status


@triton.jit
def _await(
    args: Arguments, number: tl.tensor, status: tl.tensor, flags: tl.constexpr, WORLD: tl.constexpr
) -> tl.tensor:
    peer, active = _lanes(status), _pairs_with_peer(args, status, WORLD)
    flag = _flag(args, flags, own_rank(args), peer)
    return ptx.sync_block(ptx.await_flag(status, active, flag, number, peer, args.control, args.timeout_ns))


@triton.jit
def agree(args: Arguments, number: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    """Returns once every peer has entered this call with the same signature. It orders no data."""
    return ptx.sync_block(_check_signature(args, number, status, WORLD))


@triton.jit
def entry_barrier(args: Arguments, number: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    """What this block wrote before a barrier is visible after it to the same block of every rank."""
    status = _signal(args, number, status, layout.ENTRY_FLAGS, WORLD)
    # First, because a peer with another grid may never signal this block.
    status = _check_signature(args, number, status, WORLD)
    return _await(args, number, status, layout.ENTRY_FLAGS, WORLD)


@triton.jit
def exit_barrier(args: Arguments, number: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> tl.tensor:
    status = _signal(args, number, status, layout.EXIT_FLAGS, WORLD)
    return _await(args, number, status, layout.EXIT_FLAGS, WORLD)


@triton.jit
def stage(args: Arguments, status: tl.tensor) -> None:
    """Copies this block's share of the input to this rank's buffer."""
    size = args.bytes.to(tl.int32)
    first, step, lanes = tiles(status.shape[0])
    for tile in range(first, size, step):
        offset = tile + lanes
        mask = (offset < size) & (status == 0)
        vector = load_tensor(args.source, size, offset, mask)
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
    args: Arguments, number: tl.tensor, slot: tl.tensor, offset: tl.tensor, vector: Vector, mask: tl.tensor,
    WORLD: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a vector at `offset` of this rank's slot in every peer's inbox. Slots are `slot` bytes apart."""
    escaped = _escape_marker(vector)
    for step in tl.static_range(1, WORLD):
        inbox = _inbox(args, number, peer_after(args, step, WORLD))
        ptx.store_vector_relaxed_sys(at(inbox, own_rank(args) * slot + offset), escaped, mask)


@triton.jit
def receive(
    args: Arguments, number: tl.tensor, status: tl.tensor, slot: tl.tensor, offset: tl.tensor, own: Vector,
    mask: tl.tensor, WORLD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Takes what every peer sent to `offset`. Returns the new status and one vector per rank."""
    first = at(_inbox(args, number, own_rank(args)), offset)
    addresses: tl.tuple = ()
    for peer in tl.static_range(WORLD):
        addresses = addresses + (at(first, peer * slot),)
    return ptx.receive(
        status, mask, addresses, own_rank(args), _escape_marker(own), args.control, args.timeout_ns
    )


@triton.jit
def _fail(args: Arguments, number: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> None:
    """Records the fault, seals the communicator, and has one block of the grid fill the result with NaN.

    A sealed call touches only the state and its own result, since all else may be unmapped by then.
    """
    one = tl.full((), 1, tl.uint64)
    for peer in tl.static_range(WORLD):
        missed = status >> (layout.MISSING_SHIFT + peer) & 1 != 0
        ptx.store_relaxed_sys(_record(args) + (layout.RECORD_MISSING + peer * 8), one, missed)
    tl.debug_barrier()
    fault = status % (1 << layout.MISSING_SHIFT)
    recorded = (fault != 0) & (fault != layout.FAULT_SEALED)
    ptx.store_release_sys(at(_record(args), layout.RECORD_FAULTS + fault * 8), one, recorded)
    tl.debug_barrier()
    ticket, first_lane = args.state + layout.STATE_TICKET, _lanes(status) == 0
    tl.atomic_or(_word(ticket), layout.TICKET_SEALED, sem="relaxed", scope="gpu")
    filled = tl.atomic_max(_word(args.state + layout.STATE_FILLER), number, sem="relaxed", scope="gpu")
    ptx.decrement_release_gpu(ticket, first_lane)
    if (filled < number) & ((filled == 0) | (args.continues == 0)):
        ptx.await_siblings(ticket, first_lane)
        tl.debug_barrier()
        fill_result_with_nan(args, status.shape[0])


@triton.jit
def leave(args: Arguments, number: tl.tensor, status: tl.tensor, WORLD: tl.constexpr) -> None:
    if ptx.any_in_block(status):
        _fail(args, number, status, WORLD)
    elif tl.num_programs(0) > 1:
        # The release lets a sibling that fails later overwrite this block's output with NaN.
        ptx.decrement_release_gpu(args.state + layout.STATE_TICKET, _lanes(status) == 0)
    else:
        ptx.decrement_relaxed_gpu(args.state + layout.STATE_TICKET, _lanes(status) == 0)
