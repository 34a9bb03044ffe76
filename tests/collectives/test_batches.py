"""all_reduce_coalesced."""

import pytest
import torch

from tests.collectives.test_all_reduce import ENGINES, communicator
from tests.reference import assert_same_bits, check_all_reduce, inputs, reduce
from tests.virtual_node import faults

MIXED = [
    (5, torch.bfloat16),
    (0, torch.bfloat16),
    ((4, 33), torch.int32),
    (4096, torch.bfloat16),
    (1, torch.int32),
]
BATCHES = {
    "mixed": MIXED,
    "only empty tensors": [(0, torch.bfloat16)] * 2,
    "a full table": [(count, torch.bfloat16) for count in range(1, 65)],
    "too many for one table": [(count, torch.bfloat16) for count in range(1, 66)],
    "two-shot": [(30001, torch.bfloat16), (3, torch.bfloat16), (50000, torch.bfloat16)],
    "beyond the workspace": [(200001, torch.bfloat16), (7, torch.bfloat16)],
}


def batch(rank, kernels, members, op="sum"):
    everyones = [inputs(rank.world, shape, dtype, seed) for seed, (shape, dtype) in enumerate(members)]
    tensors = [each[rank.rank].to(rank.device, copy=True) for each in everyones]
    if rank.rank == 1:  # layouts are each rank's own affair
        tensors = [tensor.T.contiguous().T if tensor.dim() == 2 else tensor for tensor in tensors]
    results = communicator(rank, kernels).all_reduce_coalesced(iter(tensors), op)
    for result, tensor, each in zip(results, tensors, everyones, strict=True):
        assert result is tensor
        assert_same_bits(tensor, reduce(each, op))


@ENGINES
@pytest.mark.parametrize("name", BATCHES)
def test_exact(pool, kind, kernels, name):
    pool(kind, 3).run(batch, kernels, BATCHES[name], "max" if name == "a full table" else "sum")


def counted(rank):
    batch(rank, "auto", MIXED)  # a kernel's first call tests it too
    before = sum(faults.counters().launches.values())
    batch(rank, "auto", MIXED)
    return sum(faults.counters().launches.values()) - before


@pytest.mark.gpu
@pytest.mark.virtual_node
def test_one_launch_per_dtype(pool):
    assert pool("cuda", 3).run(counted) == [2] * 3


def lone_calls(rank):
    comm = communicator(rank, "auto")
    if rank.rank == 1:
        assert comm.all_reduce_coalesced([]) == []
        assert comm.all_reduce_coalesced([], async_op=True).get_future().wait() == []
        good = torch.ones(8, dtype=torch.bfloat16, device=rank.device)
        for bad, op, words in [
            (good.int(), "avg", "not defined on int32"),
            (good.to(torch.uint8), "sum", "needs a fallback"),
            (good[4:], "sum", r"tensors\[0\] and tensors\[1\] overlap"),
            (good[:1].clone().expand(3), "sum", r"tensors\[1\] is an expanded"),
        ]:
            with pytest.raises(ValueError, match=words):
                comm.all_reduce_coalesced([good, bad], op)
        assert good.tolist() == [1] * 8
    check_all_reduce(comm, 9)
    batch(rank, "auto", MIXED)


def test_an_empty_or_refused_batch_on_one_rank_leaves_no_state(pool, kind):
    pool(kind, 3).run(lone_calls)
