"""Each collective is exact at every size, chunking and number of ranks."""

import numpy as np
import pytest

from . import reference
from .build import layout
from .ranks import Ranks, make_call

KINDS = [
    ("ALL_REDUCE", "ONE_SHOT"),
    ("ALL_REDUCE", "TWO_SHOT"),
    ("ALL_GATHER", "ONE_SHOT"),
    ("REDUCE_SCATTER", "ONE_SHOT"),
]
GUARD = 33  # elements on each side of a buffer; odd, so that no buffer is aligned to a vector


def check(ranks, rng, collective, algorithm, dtype, op, count, in_place):
    world = ranks.world
    call = make_call(count, collective, algorithm, dtype, op)
    whole = count if collective == "ALL_REDUCE" else world * count
    inputs = reference.random_bits(rng, dtype, world, count if collective == "ALL_GATHER" else whole)
    answer = inputs.reshape(-1) if collective == "ALL_GATHER" else reference.reduce(dtype, op, inputs)

    def run(rank):
        everything, piece = (
            slice(GUARD, GUARD + whole),
            slice(GUARD + rank * count, GUARD + (rank + 1) * count),
        )
        source = (0, piece if collective == "ALL_GATHER" else everything)
        target = (0 if in_place else 1, piece if collective == "REDUCE_SCATTER" else everything)
        memory = np.full((2, whole + 2 * GUARD), 0x5A, inputs.dtype)
        memory[source] = inputs[rank]
        expected = memory.copy()
        expected[target] = answer.reshape(world, -1)[rank] if collective == "REDUCE_SCATTER" else answer
        assert ranks.run(rank, call, memory[source], memory[target]) == 0
        reference.assert_same(dtype, memory, expected)

    ranks.each(run)


@pytest.mark.parametrize(("collective", "algorithm"), KINDS)
@pytest.mark.parametrize("world", [1, 2, 3, 8])
def test_sizes_across_many_chunks(library, world, collective, algorithm):
    rng = np.random.default_rng(world)
    counts = [0, 1, 2, 11, 12, 13, 15, 16, 17, 24, 25, 97, 255, 256, 257, 447, 448, 449, 896, 1021, 4999]
    with Ranks(library, world, workspace=4096) as ranks:
        for count, (dtype, op) in zip(counts, rng.permutation(reference.CASES), strict=False):
            for in_place in (False, True):
                check(ranks, rng, collective, algorithm, dtype, op, count, in_place)


@pytest.mark.parametrize("algorithm", ["ONE_SHOT", "TWO_SHOT"])
def test_every_small_size(library, algorithm):
    rng = np.random.default_rng(0)
    with Ranks(library, 2) as ranks:
        for count in range(300):
            check(ranks, rng, "ALL_REDUCE", algorithm, "BFLOAT16", "SUM", count, count % 2)


@pytest.mark.parametrize(("collective", "algorithm"), KINDS)
@pytest.mark.parametrize(("world", "count"), [(2, 32768), (2, 300_007), (3, 150_001), (64, 1031)])
def test_default_workspace(library, world, count, collective, algorithm):
    with Ranks(library, world) as ranks:
        check(ranks, np.random.default_rng(count), collective, algorithm, "FLOAT32", "SUM", count, True)


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 - 3])
def test_calls_are_numbered_once_however_they_are_chunked(library, start):
    rng = np.random.default_rng(0)
    with Ranks(library, 3, workspace=4096) as ranks:
        ranks.word(layout.RECORD_CALL)[:] = start
        for number in range(start + 1, start + 7):
            check(ranks, rng, "ALL_REDUCE", "TWO_SHOT", "INT32", "SUM", 3000, True)
            signature = make_call(3000, algorithm="TWO_SHOT").signature | number % (1 << layout.TAG_BITS)
            assert ranks.word(layout.RECORD_CALL).tolist() == [number] * 3
            assert ranks.word(layout.RECORD_DONE).tolist() == [number] * 3
            assert ranks.word(layout.RECORD_SIGNATURE).tolist() == [signature] * 3


@pytest.mark.parametrize("world", [1, 2, 8, 64])
def test_segment_respects_the_workspace_limit(library, world):
    assert library.sc_segment_bytes(world, 100) == 0
    for limit in (20_000, 1 << 20, 1 << 30):
        assert 0 < library.sc_segment_bytes(world, limit) <= limit
