"""The slow side of every wait: whether to go on. cuda/patience.cuh is the same, and says why.

All of it is scalar code that each thread runs for itself. A thread's *status* is 0 while all is well.
Otherwise it holds a fault, and above that the peers to blame.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .. import layout
from . import ptx
from .message import Arguments, at

# A wait's polls, the GPU's timer when it first read that and when it last charged its peer, and its status.
Patience: TypeAlias = tl.tuple


@triton.jit
def number_of(sequence: tl.tensor) -> tl.tensor:
    """Of the call that found this sequence word."""
    return (sequence >> layout.SEQUENCE_CALL_SHIFT) + 1


@triton.jit
def parity_of(sequence: tl.tensor) -> tl.tensor:
    return number_of(sequence).to(tl.uint32) % 2


@triton.jit
def signature_of(args: Arguments, sequence: tl.tensor) -> tl.tensor:
    return args.signature | number_of(sequence) % (1 << layout.TAG_BITS)


@triton.jit
def signatures_in(workspace: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """A call's slots in a rank's header, one for each sender."""
    return at(workspace, layout.SIGNATURES + parity_of(sequence) * (layout.MAX_GPU_RANKS * 8))


@triton.jit
def record_of(control: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return control + layout.CONTROL_RECORDS + rank * layout.RECORD_BYTES


@triton.jit
def _find_absent(signatures: tl.tensor, signature: tl.tensor, WORLD: tl.constexpr) -> tl.tuple:
    """The ranks that have not entered the call, one bit each, and whether any has entered another."""
    absent, differs = tl.cast(0, tl.uint32), False
    for peer in range(WORLD):
        difference = ptx.load(at(signatures, peer * 8), "relaxed.sys") ^ signature
        absent |= (difference % (1 << layout.TAG_BITS) != 0).to(tl.uint32) << peer
        differs |= difference != 0
    return absent, differs


@triton.jit
def _ask_host(
    number: tl.tensor, signature: tl.tensor, state: tl.tensor, control: tl.tensor, record: tl.tensor,
    timeout: tl.tensor,
) -> tl.tensor:  # fmt: skip
    aborted = ptx.load(control + layout.CONTROL_ABORT, "relaxed.sys") != 0
    now = ptx.load(record + layout.RECORD_CLOCK, "relaxed.sys")
    if timeout == 0:
        timeout = ptx.load(record + layout.RECORD_TIMEOUT, "relaxed.sys")
    timed_call, timed_from = ptx.load_pair(state + layout.STATE_TIMED, "weak")
    if timed_call < number:
        timed_from = now
        ptx.store_pair(state + layout.STATE_TIMED, number, timed_from, "weak")
        ptx.store_pair(record + layout.RECORD_CALL, number, signature, "relaxed.sys")
    expired = now - timed_from > timeout + layout.CLOCK_STEP_NS
    return tl.where(aborted, layout.FAULT_STOPPED, tl.where(expired, layout.FAULT_TIMEOUT, 0)).to(tl.uint32)


@triton.jit
def _takes_turn(lock: tl.tensor) -> tl.tensor:
    """True for one thread of the grid in each period, which then holds the lock."""
    looked, taken = ptx.load(lock, "relaxed.gpu"), False
    if (looked != layout.LOOKING) & (ptx.clock_ns() - looked >= layout.PATIENCE_NS):
        taken = ptx.compare_and_swap_acquire_gpu(lock, looked, layout.LOOKING)
    return taken


@triton.jit
def _tally_wait(header: tl.tensor, number: tl.tensor, waited: tl.tensor) -> None:
    ptx.raise_to(header + (layout.TALLY + layout.TALLY_LONGEST), waited, "relaxed.gpu")
    offset, bound = tl.cast(0, tl.uint32), tl.cast(layout.FIRST_BOUND_NS, tl.uint64)
    while (offset < layout.BOUNDS * 8) & (waited > bound):
        if ptx.update(header + offset + layout.TALLIED, number, "relaxed.gpu", "exch") != number:
            ptx.add(header + offset + (layout.TALLY + layout.TALLY_OVER), 1, "relaxed.gpu")
        offset, bound = offset + 8, bound * layout.BOUND_FACTOR


@triton.jit(noinline=True)
def _review_wait(
    since: tl.tensor, charged: tl.tensor, charges: tl.tensor, sequence: tl.tensor, signature: tl.tensor,
    workspace: tl.tensor, state: tl.tensor, control: tl.tensor, rank: tl.tensor, timeout: tl.tensor,
    WORLD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    now, status, signatures = ptx.clock_ns(), tl.cast(0, tl.uint32), signatures_in(workspace, sequence)
    signature |= number_of(sequence) % (1 << layout.TAG_BITS)
    if since == 0:
        since, charged = now, now
    looks, absent, differs = False, tl.cast(0, tl.uint32), False
    if now - since >= layout.PATIENCE_NS:
        status = ptx.load(state + layout.STATE_STOP, "relaxed.gpu").to(tl.uint32)
        looks = _takes_turn(state + layout.STATE_LOOKED)
    if (charges != 0) | looks:
        absent, differs = _find_absent(signatures, signature, WORLD)
    if charges != 0:
        if absent == 1 << ptx.thread():
            account = at(signatures, layout.WAITED - layout.SIGNATURES + ptx.thread() * 8)
            ptx.add(account, now - charged, "relaxed.gpu")
            charged = now
        _tally_wait(workspace, number_of(sequence), now - since)
    if looks:
        fault = _ask_host(number_of(sequence), signature, state, control, record_of(control, rank), timeout)
        status = tl.where(fault != 0, fault | absent << layout.MISSING_SHIFT, 0)
        status = tl.where(differs & (absent == 0), layout.FAULT_MISMATCH, status)
        if status != 0:  # and the lock stays taken
            ptx.store(state + layout.STATE_STOP, status, "relaxed.gpu")
        else:
            ptx.update(state + layout.STATE_LOOKED, ptx.clock_ns(), "release.gpu", "exch")
    return since, charged, status


@triton.jit
def start() -> Patience:
    return 0, tl.cast(0, tl.uint64), tl.cast(0, tl.uint64), tl.cast(0, tl.uint32)


@triton.jit
def after_failed_poll(
    args: Arguments, sequence: tl.tensor, patience: Patience, charges: tl.tensor, WORLD: tl.constexpr
) -> Patience:
    """If the wait `charges`, it is thread p's for rank p, which pays for the time that it alone is late."""
    polls, since, charged, status = patience
    if (polls + 1) & (layout.POLLS_PER_CHECK - 1) == 0:
        since, charged, status = _review_wait(
            since, charged, tl.cast(charges, tl.int32), sequence, args.signature, args.own_workspace,
            args.state, args.control, args.rank, args.timeout_ns, WORLD,
        )  # fmt: skip
    return polls + 1, since, charged, status


@triton.jit
def status_of(patience: Patience) -> tl.tensor:
    return patience[3]


@triton.jit
def blame(status: tl.tensor, lacking: tl.tensor) -> tl.tensor:
    """`lacking` counts only if no rank is absent: a peer in the call may itself be waiting for that one."""
    none_absent = (status == layout.FAULT_TIMEOUT) | (status == layout.FAULT_STOPPED)
    return status | tl.where(none_absent, lacking.to(tl.uint32) << layout.MISSING_SHIFT, 0)
