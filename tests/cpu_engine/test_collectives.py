"""Each collective is exact at every size, chunking and number of ranks."""

import itertools

import numpy as np
import pytest

from . import reference
from .build import SOURCES, layout
from .ranks import SUSPENDED, Call, Ranks

STEMS = ["one_shot", "two_shot", "all_gather", "reduce_scatter", "broadcast"]
GUARD = 33  # elements on each side of a buffer; odd, so that no buffer is aligned to a vector


def check(ranks, rng, stem, dtype, op, count, in_place, **tuning):
    world = ranks.world
    call = Call(count, stem, dtype, op, root=count % world, **tuning)
    whole = world * count if stem in ("all_gather", "reduce_scatter") else count
    shape = world, count if stem == "all_gather" else whole
    moves = stem in ("all_gather", "broadcast")
    if dtype == "BYTES":
        inputs = rng.integers(0, 256, shape, np.uint8)
    else:
        inputs = reference.random_bits(rng, dtype, *shape)
    if moves:
        answer = inputs.reshape(-1) if stem == "all_gather" else inputs[call.root]
    else:
        answer = reference.reduce(dtype, op, inputs)

    def run(rank):
        everything, piece = (
            slice(GUARD, GUARD + whole),
            slice(GUARD + rank * count, GUARD + (rank + 1) * count),
        )
        is_root = stem == "broadcast" and rank == call.root  # which writes nothing, so works only in place
        source = (0, piece if stem == "all_gather" else everything)
        target = (0 if in_place or is_root else 1, piece if stem == "reduce_scatter" else everything)
        memory = np.full((2, whole + 2 * GUARD), 0x5A, inputs.dtype)
        memory[source] = inputs[rank]
        expected = memory.copy()
        expected[target] = answer.reshape(world, -1)[rank] if stem == "reduce_scatter" else answer
        assert ranks.run(rank, call, memory[source], memory[target]) == 0
        if moves:
            np.testing.assert_array_equal(memory, expected)
        else:
            reference.assert_same(dtype, memory, expected)

    ranks.each(run)


def test_each_kernel_registers_under_its_files_name(library):
    stems = [source.stem for source in SOURCES if "\nKERNEL(" in source.read_text()]
    assert sorted(stems) == sorted([*STEMS, "handshake"])
    found = {library.sc_find_kernel(stem.encode()) for stem in stems}
    assert len(found) == len(stems) and None not in found
    assert library.sc_find_kernel(b"one") is None


@pytest.mark.parametrize("stem", STEMS)
@pytest.mark.parametrize("world", [1, 2, 3, 8])
def test_sizes_across_many_chunks(library, world, stem):
    rng = np.random.default_rng(world)
    counts = [0, 1, 2, 11, 12, 13, 15, 16, 17, 24, 25, 97, 255, 256, 257, 447, 448, 449, 896, 1021, 4999]
    with Ranks(library, world, workspace=4096) as ranks:
        for count, (dtype, op) in zip(counts, rng.permutation(reference.CASES), strict=False):
            for in_place in (False, True):
                check(ranks, rng, stem, dtype, op, count, in_place)


@pytest.mark.parametrize("stem", STEMS)
@pytest.mark.parametrize("world", [2, 3])
def test_no_tuning_changes_a_result_even_from_call_to_call(library, world, stem):
    rng = np.random.default_rng(world)
    paths = itertools.takewhile(library.sc_supported_path, itertools.count())
    with Ranks(library, world) as ranks:
        for tuning in itertools.product(paths, (16384, 65536), (1, 2, 4), (False, True)):
            dtype, count = str(rng.choice(["FLOAT32", "BFLOAT16"])), int(2 ** rng.uniform(11, 18.5))
            check(ranks, rng, stem, dtype, "SUM", count, count % 2, tuning=tuning)


@pytest.mark.parametrize("slot_bytes", [64, 192])
def test_two_ranks_relay_every_dtype_and_op(library, slot_bytes):
    rng = np.random.default_rng(slot_bytes)
    paths = itertools.takewhile(library.sc_supported_path, itertools.count())
    with Ranks(library, 2) as ranks:
        for path, (dtype, op), in_place in itertools.product(paths, reference.CASES, (False, True)):
            count = 5 * slot_bytes + 7  # five chunks or more, and a short one
            check(ranks, rng, "two_shot", dtype, op, count, in_place, tuning=(path, slot_bytes, 4, False))


@pytest.mark.parametrize("stem", ["one_shot", "two_shot"])
def test_every_small_size(library, stem):
    rng = np.random.default_rng(0)
    with Ranks(library, 2) as ranks:
        for count in range(300):
            check(ranks, rng, stem, "BFLOAT16", "SUM", count, count % 2)


@pytest.mark.parametrize("stem", ["all_gather", "broadcast"])
@pytest.mark.parametrize("world", [2, 3])
def test_any_number_of_bytes_moves(library, world, stem):
    rng = np.random.default_rng(0)
    with Ranks(library, world, workspace=4096) as ranks:
        for count in (*range(70), 1727, 1728, 1729, 3839, 3840, 3841, 9001):
            check(ranks, rng, stem, "BYTES", "SUM", count, count % 3)


@pytest.mark.parametrize("stem", STEMS)
@pytest.mark.parametrize(
    ("world", "count"),
    [(2, 32768), (2, 300_007), (3, 150_001), pytest.param(64, 1031, marks=pytest.mark.slow)],
)
def test_default_workspace(library, world, count, stem):
    with Ranks(library, world) as ranks:
        check(ranks, np.random.default_rng(count), stem, "FLOAT32", "SUM", count, True)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_gather_that_is_written_past_the_cache(library, in_place):
    with Ranks(library, 3) as ranks:
        check(ranks, np.random.default_rng(0), "all_gather", "BYTES", "SUM", (3 << 20) + 5, in_place)


@pytest.mark.parametrize("stem", ["one_shot", "two_shot"])
@pytest.mark.parametrize("world", [2, 3])
def test_a_batch_goes_on_wherever_it_was_suspended(library, world, stem):
    """One thread plays all the ranks, so every step suspends all but the last to reach it."""
    counts = [5, 0, 3000, 12, 13, 1000]
    rng = np.random.default_rng(0)
    inputs = [reference.random_bits(rng, "INT32", world, count) for count in counts]
    tensors = [[each[rank].copy() for each in inputs] for rank in range(world)]
    with Ranks(library, world, workspace=4096) as ranks:

        def advance(rank):
            pairs = [(tensor, tensor) for tensor in tensors[rank]]
            return ranks.run_batch(rank, Call(sum(counts), stem), pairs, impatient=True)

        statuses, rounds = [SUSPENDED] * world, 0
        while SUSPENDED in statuses and (rounds := rounds + 1) < 100:
            statuses = [
                advance(rank) if status == SUSPENDED else status for rank, status in enumerate(statuses)
            ]
        assert statuses == [0] * world and rounds > len(counts) // 2
        assert ranks.word(layout.RECORD_CALL).tolist() == [1] * world
    for own in tensors:
        for tensor, each in zip(own, inputs, strict=True):
            np.testing.assert_array_equal(tensor, reference.reduce("INT32", "SUM", each))


def test_a_handshake_ends_only_when_all_have_entered(library):
    call, nothing = Call(0, "handshake"), np.zeros(0, np.int32)
    with Ranks(library, 3) as ranks:
        assert [ranks.run(rank, call, nothing, nothing, impatient=True) for rank in (0, 1, 0, 2)] == [
            *[SUSPENDED] * 3,
            0,
        ]
        assert ranks.wait(0) == 0
        assert ranks.word(layout.RECORD_DONE).tolist() == [0, 0, 1]
        assert [ranks.run(rank, call, nothing, nothing) for rank in (0, 1)] == [0, 0]
        assert ranks.word(layout.RECORD_DONE).tolist() == [1, 1, 1]


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 - 3])
def test_calls_are_numbered_once_however_they_are_chunked(library, start):
    rng = np.random.default_rng(0)
    with Ranks(library, 3, workspace=4096) as ranks:
        ranks.word(layout.RECORD_CALL)[:] = start
        for number in range(start + 1, start + 7):
            check(ranks, rng, "two_shot", "INT32", "SUM", 3000, True)
            signature = Call(3000, "two_shot").signature | number % (1 << layout.TAG_BITS)
            assert ranks.word(layout.RECORD_CALL).tolist() == [number] * 3
            assert ranks.word(layout.RECORD_DONE).tolist() == [number] * 3
            assert ranks.word(layout.RECORD_SIGNATURE).tolist() == [signature] * 3


@pytest.mark.parametrize("world", [1, 2, 8, 64])
def test_segment_respects_the_workspace_limit(library, world):
    assert library.sc_segment_bytes(world, 100) == 0
    for limit in (20_000, 1 << 20, 1 << 30):
        assert 0 < library.sc_segment_bytes(world, limit) <= limit
