"""all_reduce_rmsnorm against the unfused steps."""

import pytest
import torch

from tests.reference import FLOATS, assert_same_bits, inputs, reduce
from tests.virtual_node import faults

EPS = 1e-5


def communicator(rank):
    return rank.shared(workspace_bytes=4 << 20)


def arguments(rank, rows, hidden, dtype):
    *tensors, residual = inputs(rank.world + 1, (rows, hidden), dtype, hidden)
    weight = torch.randn(hidden, generator=torch.Generator().manual_seed(0)).to(dtype)
    return tensors, residual, weight


def check(rank, rows, hidden, dtype):
    tensors, residual, weight = arguments(rank, rows, hidden, dtype)
    given = [tensor.to(rank.device, copy=True) for tensor in (tensors[rank.rank], residual, weight)]
    normed, new_residual = communicator(rank).all_reduce_rmsnorm(*given, EPS)
    expected = reduce(tensors) + residual
    assert_same_bits(new_residual, expected, (rows, hidden))
    for tensor, original in zip(given, (tensors[rank.rank], residual, weight), strict=True):
        assert_same_bits(tensor, original)

    exact = expected.double()
    scaled = (exact / (exact.square().mean(-1, keepdim=True) + EPS).sqrt()).to(dtype)
    limits = torch.finfo(dtype)
    torch.testing.assert_close(normed.cpu(), weight * scaled, rtol=4 * limits.eps, atol=4 * limits.tiny)
    if dtype.itemsize == 2 and normed.numel() > 1000:
        # Only a tie in the first rounding can differ. Rounding once, after the weight, would move a quarter.
        assert (normed.cpu() != weight * scaled).float().mean() < 0.01
    return normed.cpu()


def shapes(rank, dtype):
    cases = [(0, 8), (1, 1), (3, 77), (1, 4096), (11, 1000), (2, 16384), (1, 16385), (300, 1024)]
    return [check(rank, rows, hidden, dtype) for rows, hidden in cases]


@pytest.mark.parametrize(
    ("world", "dtype"),
    [
        (3, torch.bfloat16),
        (8, torch.bfloat16),
        *(pytest.param(3, dtype, marks=pytest.mark.slow) for dtype in FLOATS[:2]),
    ],
    ids=str,
)
def test_matches_the_unfused_steps_on_every_rank(pool, kind, world, dtype):
    first, *others = pool(kind, world).run(shapes, dtype)
    for other in others:
        for normed, expected in zip(other, first, strict=True):
            assert_same_bits(normed, expected)


def launches(rank, rows, hidden):
    before = faults.counters().launches
    check(rank, rows, hidden, torch.bfloat16)
    after = faults.counters().launches
    return {
        name: count - before.get(name, 0) for name, count in after.items() if count != before.get(name, 0)
    }


def warm_up(rank):
    communicator(rank)


@pytest.mark.gpu
@pytest.mark.virtual_node
@pytest.mark.parametrize(("rows", "hidden"), [(1, 1), (7, 4097), (2, 16384)])
def test_decode_sizes_take_one_launch(pool, rows, hidden):
    pool("cuda", 3).run(warm_up)
    assert pool("cuda", 3).run(launches, rows, hidden) == [{"symmcomm_push_rmsnorm": 1}] * 3


def row_in_batches(rank):
    comm = communicator(rank)
    tensors, residual, weight = arguments(rank, 700, 1000, torch.bfloat16)
    tensor, residual, weight = (each.to(rank.device) for each in (tensors[rank.rank], residual, weight))
    seen = []
    for first, end in [(5, 6), (3, 9), (0, 190), (0, 700)]:
        batch = tensor[first:end]
        summed = comm.all_reduce(batch, out=torch.empty_like(batch))
        outputs = (summed, *comm.all_reduce_rmsnorm(batch, residual[first:end], weight, EPS))
        seen.append(torch.stack([output[5 - first] for output in outputs]).cpu())
    for row in seen[1:]:
        assert_same_bits(row, seen[0])
    return {comm.plan(tensor[:rows]).algorithm for rows in (1, 700)}


def test_a_row_has_the_same_bits_in_any_batch(pool, kind):
    assert all(len(algorithms) == 2 for algorithms in pool(kind, 3).run(row_in_batches))
