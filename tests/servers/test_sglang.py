"""The SGLang plugin, in a real SGLang."""

import sys

import pytest

import symmcomm
from tests import reference
from tests.servers import contract, sglang_rank
from tests.servers.common_tests import *  # noqa: F403


@pytest.fixture
def start():
    return sglang_rank.start


def _fused_norm(rank):
    from sglang.srt.distributed import tensor_model_parallel_fused_allreduce_rmsnorm
    from sglang.srt.layers.layernorm import RMSNorm

    server = rank.kept["server"]
    (partial, residual, weight), expected = contract.norm_inputs(rank, 6)
    norm = RMSNorm(len(weight), eps=1e-6).to(weight)
    norm.weight.data.copy_(weight)
    originals = partial.cpu(), residual.cpu()
    # SGLang's own norm kernel does not run on the node, so no other route can give these results.
    contract.assert_normed(norm.forward_with_allreduce_fusion(partial, residual), expected)
    contract.assert_normed(
        tensor_model_parallel_fused_allreduce_rmsnorm(partial, residual, weight, 1e-6), expected
    )
    reference.assert_same_bits(partial, originals[0], "the input")
    reference.assert_same_bits(residual, originals[1], "the old residual")

    graph, results = server.capture(lambda: norm.forward_with_allreduce_fusion(partial, residual))
    fresh, expected = contract.norm_inputs(rank, 6, seed=1)
    partial.copy_(fresh[0])
    residual.copy_(fresh[1])
    graph.replay()
    contract.assert_normed(results, expected)


def test_the_fused_norm_reaches_us(ranks):
    ranks.run(_fused_norm)


def _declined_norm(rank):
    from sglang.srt.layers import flashinfer_comm_fusion

    server = rank.kept["server"]
    (partial, residual, weight), _ = contract.norm_inputs(rank, 2, hidden=4096)
    answers, before = [], server.kernel_calls()

    def fuse(weight):
        answers.append(
            flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm(
                input_tensor=partial, residual=residual, weight=weight, eps=1e-6, use_attn_tp_group=True
            )
        )
        return partial + 1  # PyTorch warns of an empty graph

    fuse(weight.float())
    server.capture(lambda: fuse(weight))  # its kernel was never loaded
    assert answers == [(None, None)] * 2  # SGLang's own answer where FlashInfer is missing
    assert server.kernel_calls() == before


def test_a_declined_norm_takes_the_servers_path(ranks):
    ranks.run(_declined_norm)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"custom_all_reduce": False}, "--disable-custom-all-reduce"),
        ({"disaggregation_mode": "prefill"}, "disaggregated prefill"),
    ],
)
def test_configurations_that_stay_sglangs_own(ranks, start, arguments, reason):
    ranks.run(start, **arguments)
    assert not any(ranks.run(contract.is_active))
    [line] = ranks.run(contract.lines)[0]
    assert line.startswith("symmcomm is inactive: ") and reason in line
    ranks.run(contract.sum_is_right)


def _begin_step(rank):
    rank.kept["graph"].replay()


def _finish_step(rank):
    """What the scheduler does: it waits for the results, then streams them out."""
    from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper
    from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
    from sglang.srt.runtime_context import get_server_args
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    streamer = SchedulerOutputStreamer(
        send_to_detokenizer=SenderWrapper(None),
        tree_cache=None,
        server_args=get_server_args(),
        is_generation=True,
        spec_algorithm=SpeculativeAlgorithm.NONE,
        skip_tokenizer_init=False,
        enable_hicache_storage=bool,
    )
    output = rank.kept["output"].cpu()
    streamer.stream_output([], return_logprob=False)
    assert (output == rank.world).all()


def _step_raises(rank, culprit):
    with pytest.raises(symmcomm.PeerLostError, match=f"rank {culprit}"):
        _finish_step(rank)
    assert rank.kept["output"].isnan().all()


def test_a_killed_rank_raises_before_the_step_is_streamed(ranks):
    *survivors, culprit = range(ranks.world)
    for step in (contract.capture_a_step, _begin_step, _finish_step):
        ranks.run(step)
    ranks.broken = True
    ranks.run_on(survivors, _begin_step)
    ranks.signal(culprit)
    ranks.run_on(survivors, _step_raises, culprit)
    ranks.run_on(survivors, contract.next_call_names, culprit)


def _load_plugins(rank):
    lines = contract.record_lines("sglang")
    from sglang.srt.plugins import HookRegistry, load_plugins

    load_plugins()
    ours = {name.rpartition(".")[2] for name in sys.modules if name.startswith("symmcomm._integrations.")}
    return dict(HookRegistry._hooks), ours, lines


def test_nothing_changes_without_the_variable(fresh):
    alone = fresh("cuda", 1, lambda rank: {"SYMMCOMM_SGLANG": ""})
    assert alone.run(_load_plugins) == [
        ({}, {"sglang", "plugin", "servers", "host", *contract.ON_IMPORT}, [])
    ]


def _load_after_a_rename(rank):
    from sglang.srt.distributed.device_communicators import custom_all_reduce

    custom_all_reduce.dispatch_custom_allreduce = lambda process_group, device: None
    return _load_plugins(rank)


def test_a_changed_hook_registers_nothing_and_says_so(fresh):
    [(hooks, _, [line])] = fresh("cuda", 1).run(_load_after_a_rename)
    assert not hooks
    assert line.startswith("symmcomm is inactive: ") and line.endswith("has no parameter 'group'")
