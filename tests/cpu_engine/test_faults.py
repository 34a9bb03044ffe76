"""A call that cannot finish says why, names who is missing, and leaves NaN."""

import threading
import time

import numpy as np
import pytest

from .build import layout
from .ranks import Ranks, make_call
from .test_collectives import KINDS

FAULT_WORDS = 8


def fail(ranks, rank, call, fault, missing, **host):
    pieces = ranks.world if call.collective == layout.ALL_GATHER else 1
    source = np.ones(call.count * ranks.world, np.int64)
    target = np.zeros(call.count * pieces + 1, np.int32)
    assert ranks.run(rank, call, source, target, **host) == fault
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
        {"algorithm": "TWO_SHOT"},
        {"algorithm": "HANDSHAKE"},
        {"collective": "ALL_GATHER"},
        {"collective": "REDUCE_SCATTER"},
        {"dtype": "FLOAT32"},
        {"op": "MAX"},
    ],
    ids=str,
)
@pytest.mark.parametrize("world", [2, 3])
def test_every_rank_notices_a_mismatch(library, world, odd):
    calls = [make_call(100)] * (world - 1) + [make_call(**{"count": 100} | odd)]
    with Ranks(library, world) as ranks:
        ranks.each(lambda rank: fail(ranks, rank, calls[rank], layout.FAULT_MISMATCH, []))


def test_mismatch_waits_to_hear_from_everyone(library):
    with Ranks(library, 3, timeout=0.05) as ranks:
        ranks.each(lambda rank: ranks.run(rank, make_call(rank), np.ones(1), np.ones(1)), [0])
        fail(ranks, 1, make_call(1), layout.FAULT_TIMEOUT, [2])


@pytest.mark.parametrize(("collective", "algorithm"), KINDS)
def test_timeout_names_every_absent_rank(library, collective, algorithm):
    call = make_call(100_000, collective, algorithm)
    with Ranks(library, 4, timeout=0.02) as ranks:
        fail(ranks, 2, call, layout.FAULT_TIMEOUT, [0, 1, 3])
        fail(ranks, 0, call, layout.FAULT_TIMEOUT, [1, 3])
        assert ranks.control[layout.CONTROL_ABORT // 8] == 0


def test_peer_that_stops_part_way_is_missing(library):
    call = make_call(100_000, algorithm="TWO_SHOT")
    with Ranks(library, 2, timeout=0.02) as ranks:
        fail(ranks, 0, call, layout.FAULT_TIMEOUT, [1])
        fail(ranks, 1, call, layout.FAULT_TIMEOUT, [0])


def test_abort_word_ends_a_sleeping_wait(library):
    with Ranks(library, 2) as ranks:

        def abort():
            ranks.control[layout.CONTROL_ABORT // 8] = 1
            return False

        fail(ranks, 0, make_call(5), layout.FAULT_STOPPED, [1], interrupted=abort)


def test_interrupt_is_asked_about_only_after_will_block(library):
    blocked = threading.Event()
    with Ranks(library, 2, timeout=10) as ranks:
        host = {"will_block": blocked.set, "interrupted": blocked.is_set}
        fail(ranks, 1, make_call(5), layout.FAULT_INTERRUPTED, [0], **host)


def test_late_peer_rings_for_the_sleeper(library):
    totals = np.ones((2, 5), np.int32)
    with Ranks(library, 2) as ranks:
        ring = ranks.segments[1].view(np.uint32)[:1]

        def run(rank):
            deadline = time.monotonic() + 60
            while rank == 1 and ring[0] % 2 == 0:
                assert time.monotonic() < deadline, "rank 0 never went to sleep"
                time.sleep(0.001)
            return ranks.run(rank, make_call(5), totals[rank], totals[rank])

        assert ranks.each(run) == [0, 0]
        assert ring[0] >= 2 and (totals == 2).all()
