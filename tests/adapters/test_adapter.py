"""What the two plugins share: the vote, the log line, what is declined, and the check for failure."""

import logging
import logging.handlers

import pytest
import torch
import torch.distributed as dist

import symmcomm
from symmcomm._integrations.servers.adapter import Adapter, check_all, connect
from symmcomm._integrations.servers.host import VLLM
from tests import reference


def _connect(rank, objector=None, disabled=None, **options):
    """Whether the plugin is active, and every line that was logged."""
    rank.join_group()
    handler = logging.handlers.BufferingHandler(100)
    VLLM.log.setLevel(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.root, "handlers", [handler])
        patch.setenv("SYMMCOMM_DISABLE", str(int(rank.rank == disabled)))
        objection = "it would rather not" if rank.rank == objector else None
        adapter = rank.kept["adapter"] = connect(VLLM, dist.group.WORLD, rank.device, objection, **options)
    return adapter is not None, [record.getMessage() for record in handler.buffer]


def test_ranks_agree_and_one_logs_one_line(fresh):
    ranks = fresh("cpu", 2)
    for options, active, line in [
        ({"objector": 1}, False, "inactive: it would rather not (rank 1)"),
        ({"disabled": 1}, False, "inactive: start-up failed on rank 1: SYMMCOMM_DISABLE is set"),
        ({}, True, "active on 2 ranks, for all-reduces of any size"),
    ]:
        assert ranks.run(_connect, **options) == [(active, [f"symmcomm is {line}"]), (active, [])]


def _join(rank):
    rank.join_group()


def test_a_rank_without_the_plugin_is_named_and_a_late_one_agrees(fresh):
    ranks = fresh("cpu", 2)
    ranks.run(_join)
    [(active, [line])] = ranks.run_on([1], _connect, patience=0)
    assert not active and "rank 0 did not start the plugin" in line
    assert ranks.run_on([0], _connect) == [(False, [])]


def _declines(rank):
    rank.join_group()
    adapter = Adapter(symmcomm.Communicator(device=rank.device, max_bytes=4096))
    assert adapter.max_bytes == 4096
    assert adapter.serves(torch.ones(1024)) and adapter.serves(torch.ones(2048, dtype=torch.bfloat16))
    for tensor in (torch.ones(1025), torch.ones(0), torch.ones(4).double(), torch.ones(4, device="meta")):
        assert not adapter.serves(tensor)

    rows, weight = torch.ones(2, 8), torch.ones(8)
    for arguments in [
        (rows, rows, weight.half()),
        (rows, rows[:1], weight),
        (rows, rows, weight[:4]),
        (torch.ones(129, 8), torch.ones(129, 8), weight),
    ]:
        assert adapter.all_reduce_rmsnorm(*arguments, 1e-6) is None
    assert not adapter.communicator.stats()["calls"]
    normed, added = adapter.all_reduce_rmsnorm(rows, rows, weight, 0.0)
    assert (normed == 1).all() and (added == 3).all()

    tensors = [tensor.T for tensor in reference.inputs(rank.world, (5, 7), torch.float16)]
    mine = tensors[rank.rank].clone()
    result = adapter.all_reduce(mine)
    reference.assert_same_bits(result, reference.reduce(tensors))
    reference.assert_same_bits(mine, tensors[rank.rank], "the input")
    assert result.stride() == mine.stride()
    adapter.close()


def test_it_declines_what_would_reach_the_fallback(fresh):
    fresh("cpu", 2).run(_declines)


def _check_until_closed(rank):
    check_all()
    rank.kept["adapter"].communicator.abort()
    with pytest.raises(symmcomm.AbortedError):
        check_all()
    rank.kept["adapter"].close()
    check_all()


def test_the_check_covers_a_group_until_it_is_closed(fresh):
    ranks = fresh("cpu", 2)
    ranks.run(_connect)
    ranks.run_on([0], _check_until_closed)
