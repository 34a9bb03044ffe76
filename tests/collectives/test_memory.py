"""How much memory a communicator takes, and how far into a tensor it can reach."""

import pytest
import torch

from tests.reference import check_all_reduce
from tests.virtual_node import faults


def workspace(rank):
    with rank.communicator() as comm:
        check_all_reduce(comm, 4097, torch.bfloat16)
        return comm._executor.engine.geometry.workspace_bytes


@pytest.mark.gpu
def test_set_up_and_the_default_workspace_at_8_ranks(fresh):
    assert max(fresh("cuda", 8).run(workspace)) <= 128 << 20


def steady(rank):
    comm = rank.shared(workspace_bytes=1 << 20)
    # The second is beyond the workspace, which must not grow for it.
    tensors = [torch.zeros(count, device=rank.device) for count in (1000, 300000)]
    outputs = [torch.empty_like(tensor) for tensor in tensors]

    def calls():
        for tensor, out in zip(tensors, outputs, strict=True):
            comm.all_reduce(tensor)
            comm.all_reduce(tensor, out=out)

    def allocations():
        return faults.counters().total, torch.cuda.memory_stats()["allocation.all.allocated"]

    calls()
    before = allocations()
    calls()
    assert allocations() == before
    check_all_reduce(comm, 10)
    assert allocations() != before  # the counters do count


@pytest.mark.gpu
@pytest.mark.virtual_node
def test_a_steady_call_allocates_nothing(pool):
    pool("cuda", 2).run(steady)


def past_2_gib(rank):
    count = (1 << 28) + 4099
    probes = [0, (1 << 27) - 1, 1 << 27, (1 << 28) - 1, 1 << 28, count - 1]
    tensor = torch.zeros(count + 1, dtype=torch.int64, device=rank.device)
    tensor[probes] = torch.arange(1, 7, device=rank.device) << 8 * rank.rank
    tensor[count] = -7
    with rank.communicator() as comm:
        comm.all_reduce(tensor[:count], algorithm="two_shot")
        assert tensor[[*probes, count]].tolist() == [*(257 * value for value in range(1, 7)), -7]
    assert int(tensor.count_nonzero()) == 7


@pytest.mark.slow
def test_offsets_past_2_gib(fresh, kind):
    fresh(kind, 2).run(past_2_gib)
