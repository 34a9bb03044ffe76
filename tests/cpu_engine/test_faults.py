"""A call that cannot finish says why, names who is missing, and leaves NaN."""

import threading
import time

import numpy as np
import pytest

from .build import layout
from .ranks import SUSPENDED, Call, Ranks
from .test_collectives import STEMS

FAULT_WORDS = 8


def fail(ranks, rank, call, fault, missing, **host):
    source = np.ones(call.count * (ranks.world if call.stem == "reduce_scatter" else 1), np.int32)
    target = np.zeros(call.count * (ranks.world if call.stem == "all_gather" else 1) + 1, np.int32)
    assert ranks.run(rank, call, source, target[:-1], **host) == fault
    assert ranks.flags(rank, layout.RECORD_FAULTS, FAULT_WORDS) == [fault]
    assert ranks.flags(rank, layout.RECORD_MISSING, ranks.world) == missing
    assert (ranks.word(layout.RECORD_CALL)[rank], ranks.word(layout.RECORD_DONE)[rank]) == (1, 0)
    assert (target[:-1] == -1).all() and target[-1] == 0
    assert (source == 1).all()


@pytest.mark.parametrize(
    "odd",
    [
        {"count": 0},
        {"count": 3},
        {"count": 1_000_000},
        *({"stem": stem} for stem in (*STEMS[1:], "handshake")),
        {"dtype": "FLOAT32"},
        {"op": "MAX"},
    ],
    ids=str,
)
@pytest.mark.parametrize("world", [2, 3])
def test_every_rank_notices_a_mismatch(library, world, odd):
    calls = [Call(100)] * (world - 1) + [Call(100)._replace(**odd)]
    with Ranks(library, world) as ranks:
        ranks.each(lambda rank: fail(ranks, rank, calls[rank], layout.FAULT_MISMATCH, []))


def test_mismatch_waits_to_hear_from_everyone(library):
    with Ranks(library, 3, timeout=0.05) as ranks:
        fail(ranks, 0, Call(0), layout.FAULT_TIMEOUT, [1, 2])
        fail(ranks, 1, Call(1), layout.FAULT_TIMEOUT, [2])


@pytest.mark.parametrize("stem", [*STEMS, "handshake"])
def test_timeout_names_every_absent_rank(library, stem):
    call = Call(100_000, stem)
    with Ranks(library, 4, timeout=0.02) as ranks:
        fail(ranks, 2, call, layout.FAULT_TIMEOUT, [0, 1, 3])
        fail(ranks, 0, call, layout.FAULT_TIMEOUT, [1, 3])
        assert ranks.control[layout.CONTROL_ABORT // 8] == 0


def test_peer_that_stops_part_way_is_missing(library):
    call = Call(100_000, "two_shot")
    with Ranks(library, 2, timeout=0.02) as ranks:
        fail(ranks, 0, call, layout.FAULT_TIMEOUT, [1])
        fail(ranks, 1, call, layout.FAULT_TIMEOUT, [0])


@pytest.mark.parametrize("own_ns", [0, 1_000_000])
def test_a_calls_own_timeout_replaces_the_records(library, own_ns):
    with Ranks(library, 2, timeout=1e6 if own_ns else 0.001) as ranks:
        fail(ranks, 0, Call(5), layout.FAULT_TIMEOUT, [1], timeout_ns=own_ns)
        assert ranks.word(layout.RECORD_EXPIRED).tolist() == [own_ns, 0]


def test_a_failed_batch_fills_every_tensor(library):
    tensors = [np.zeros(count, np.int32) for count in (5, 0, 7)]
    pairs = [(tensor, tensor) for tensor in tensors]
    with Ranks(library, 2, timeout=0.001) as ranks:
        assert ranks.run_batch(1, Call(12), pairs[:1], impatient=True) == SUSPENDED  # and never goes on
        assert ranks.run_batch(0, Call(12), pairs) == layout.FAULT_TIMEOUT
    assert np.concatenate(tensors).tolist() == [-1] * 12


def test_no_call_takes_the_place_of_a_suspended_one_that_failed(library):
    """The late peer's data is for the first call, and would pass for the second's."""
    first, second, late = np.ones((3, 5), np.int32)
    with Ranks(library, 2, timeout=0.001) as ranks:
        assert ranks.run(0, Call(5), first, first, impatient=True) == SUSPENDED
        assert ranks.wait(0) == layout.FAULT_TIMEOUT
        assert (first == 1).all()  # the program may have freed it
        assert ranks.run(1, Call(5), late, late) == 0
        assert ranks.run(0, Call(5), second, second) == layout.FAULT_POISONED
        assert (second == -1).all()
        assert ranks.flags(0, layout.RECORD_FAULTS, FAULT_WORDS) == [layout.FAULT_TIMEOUT]


def test_a_rank_posts_nothing_after_a_failure(library):
    tensor = np.ones(5, np.int32)
    with Ranks(library, 2, timeout=0.001) as ranks:
        fail(ranks, 0, Call(5), layout.FAULT_TIMEOUT, [1])
        before = [memory.copy() for memory in (*ranks.segments, ranks.control)]
        assert ranks.run(0, Call(5), tensor, tensor) == layout.FAULT_POISONED
        assert all(map(np.array_equal, before, (*ranks.segments, ranks.control)))


def test_abort_word_ends_a_sleeping_wait(library):
    with Ranks(library, 2) as ranks:

        def abort():
            ranks.control[layout.CONTROL_ABORT // 8] = 1
            return False

        fail(ranks, 0, Call(5), layout.FAULT_STOPPED, [1], interrupted=abort)


def test_interrupt_is_asked_about_only_after_will_block(library):
    blocked = threading.Event()
    with Ranks(library, 2, timeout=10) as ranks:
        host = {"will_block": blocked.set, "interrupted": blocked.is_set}
        fail(ranks, 1, Call(5), layout.FAULT_INTERRUPTED, [0], **host)


def test_late_peer_rings_for_the_sleeper(library):
    totals = np.ones((2, 5), np.int32)
    with Ranks(library, 2) as ranks:
        ring = ranks.segments[1].view(np.uint32)[:1]

        def run(rank):
            deadline = time.monotonic() + 60
            while rank == 1 and ring[0] % 2 == 0:
                assert time.monotonic() < deadline, "rank 0 never went to sleep"
                time.sleep(0.001)
            return ranks.run(rank, Call(5), totals[rank], totals[rank])

        assert ranks.each(run) == [0, 0]
        assert ring[0] >= 2 and (totals == 2).all()
