"""Runs the example in docs/servers.md."""

import re

import pytest
import torch

import symmcomm
from tests.ranks import ROOT


def _build(rank, members, generation):
    if "guide" not in rank.kept:
        [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "servers.md").read_text(), re.DOTALL)
        exec(example, rank.kept.setdefault("guide", {}))
    shard = torch.eye(8, device=rank.device) * (rank.rank + 1)
    rank.kept["decoder"] = rank.kept["guide"]["Decoder"](
        rank.store("guide"), generation, members.index(rank.rank), len(members), shard, batch=2
    )


def _step(rank, value):
    return rank.kept["decoder"].step(torch.full((2, 8), value)).unique().tolist()


def _step_raises(rank):
    with pytest.raises(symmcomm.PeerLostError) as raised:
        _step(rank, 1.0)
    rank.kept["decoder"].close()
    return raised.value.culprits


@pytest.mark.gpu
@pytest.mark.slow
def test_the_example_serves_loses_a_rank_and_regroups(fresh):
    ranks = fresh("cuda", 2)
    ranks.run(_build, [0, 1], 0)
    assert [ranks.run(_step, value) for value in (1.0, 2.0)] == [[[3.0]] * 2, [[6.0]] * 2]
    ranks.signal(0)
    assert ranks.run_on([1], _step_raises) == [(0,)]
    ranks.run_on([1], _build, [1], 1)
    assert ranks.run_on([1], _step, 5.0) == [[10.0]]
