"""The vLLM plugin, in a real vLLM."""

import functools
import sys

import pytest
import torch

import symmcomm
from tests import reference
from tests.servers import contract, vllm_rank
from tests.servers.common_tests import *  # noqa: F403
from tests.servers.vllm_rank import HIDDEN, configure, worker


@pytest.fixture
def start():
    return vllm_rank.start


def _row_parallel_linear(rank):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import RowParallelLinear

    server, generator = rank.kept["server"], torch.Generator().manual_seed(0)
    # Small integers, so that the order of summation cannot matter.
    weight, bias, rows = (
        torch.randint(-8, 9, shape, generator=generator).float() for shape in ((48, 64), (48,), (5, 64))
    )
    with set_current_vllm_config(rank.kept["config"]), rank.device:
        layer = RowParallelLinear(64, 48, input_is_parallel=False, params_dtype=torch.float32)
    layer.weight.weight_loader(layer.weight, weight)
    layer.bias.weight_loader(layer.bias, bias)
    assert layer.weight.shape == (48, 64 // rank.world)
    before = server.kernel_calls()
    with torch.inference_mode():
        result, _ = layer(rows.to(rank.device))
    reference.assert_same_bits(result, rows @ weight.T + bias)
    assert server.kernel_calls() == before + 1


def test_row_parallel_linear_gives_the_unsharded_result(ranks):
    ranks.run(_row_parallel_linear)


def _compiled_norm(rank):
    from vllm import ir
    from vllm.compilation.decorators import support_torch_compile
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    server, config = rank.kept["server"], rank.kept["config"]
    all_reduce = server.all_reduce

    @support_torch_compile(dynamic_arg_dims={"partial": 0, "residual": 0})
    class Block(torch.nn.Module):
        def __init__(self, *, vllm_config):
            super().__init__()

        def forward(self, partial, residual, weight):
            return ir.ops.fused_add_rms_norm(all_reduce(partial), residual, weight, 1e-6)

    with set_current_vllm_config(config), set_forward_context(None, config), torch.inference_mode():
        block = Block(vllm_config=config)
        for tokens in (9, 3):
            arguments, expected = contract.norm_inputs(rank, tokens, hidden=HIDDEN)
            contract.assert_normed(block(*arguments), expected)
        graph, results = server.capture(lambda: block(*arguments))
        fresh, expected = contract.norm_inputs(rank, 3, seed=1, hidden=HIDDEN)
        for static, values in zip(arguments, fresh, strict=True):
            static.copy_(values)
        graph.replay()
        contract.assert_normed(results, expected)


def test_the_compiler_routes_the_fused_norm_to_us(ranks):
    """Unfused, Inductor would make a kernel of its own, with other rounding, which the node cannot run."""
    ranks.run(_compiled_norm)


def _what_the_pass_leaves(rank):
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    from symmcomm._integrations.vllm.fusion import FusionPass
    from symmcomm._integrations.vllm.op import all_reduce_rmsnorm

    server, norm = rank.kept["server"], torch.ops.vllm_ir.fused_add_rms_norm.default
    arguments, expected = contract.norm_inputs(rank, 11, hidden=HIDDEN)
    largest = server.adapter.max_bytes // (2 * HIDDEN)

    def fuses(function, tokens=largest):
        graph = make_fx(function, tracing_mode="fake")(*arguments).graph
        with pass_context(Range(1, tokens)):
            FusionPass(server.adapter)(graph)
        return any(node.target == all_reduce_rmsnorm for node in graph.nodes)

    def plain(x, residual, weight):
        return norm(server.all_reduce(x), residual, weight, 1e-6)

    assert fuses(plain)
    assert not fuses(plain, largest + 1)
    assert not fuses(lambda x, r, w: (norm(total := server.all_reduce(x), r, w, 1e-6), total))
    assert not fuses(lambda x, r, w: norm(server.all_reduce(x), r, None, 1e-6))
    assert not fuses(lambda x, r, w: norm(server.all_reduce(x), r, w, 1e-6, 64))
    assert not fuses(lambda x, r, w: norm(torch.ops.vllm.all_reduce(x, "dp:0"), r, w, 1e-6))

    # A shape that was never warmed up takes the unfused steps, whose rounding is vLLM's.
    graph, (normed, added) = server.capture(lambda: all_reduce_rmsnorm(*arguments, 1e-6))
    graph.replay()
    contract.assert_normed((normed, added), expected)


def test_the_pass_fuses_only_what_is_safe(ranks):
    ranks.run(_what_the_pass_leaves)


def _configurations(rank):
    config = configure(rank, max_num_batched_tokens=65536)
    if rank.world == 2:  # at 4 ranks, vLLM's own limit for fusion is the lower one
        assert (8 << 20) // (2 * HIDDEN) in config.compilation_config.compile_ranges_endpoints
    assert config.additional_config == {"symmcomm": symmcomm.__version__}

    lines = contract.record_lines("vllm")
    stock = "vllm.v1.worker.gpu_worker.Worker"
    assert configure(rank, tensor_parallel_size=1).parallel_config.worker_cls == stock
    assert configure(rank, pipeline_parallel_size=2).parallel_config.worker_cls == stock
    assert configure(rank, worker_cls="their.Worker").parallel_config.worker_cls == "their.Worker"
    assert [line.split()[3:6] for line in lines] == [
        ["with", "pipeline", "parallelism,"],
        ["the", "worker", "class"],
    ]


def test_configurations_that_cannot_be_checked_stay_vllms_own(ranks):
    ranks.run_on([0], _configurations)


class _Runner:
    """In a model runner's place, since a model's kernels do not run on the node. It only replays a graph."""

    def __init__(self, rank):
        self._kept = rank.kept

    def sample_tokens(self, grammar_output):
        from vllm.v1.outputs import AsyncModelRunnerOutput

        output = self._kept["output"]

        class Pending(AsyncModelRunnerOutput):
            def get_output(self):
                return output.cpu()

            def get_kv_connector_output(self):
                return "salvaged"

        self._kept["graph"].replay()
        return Pending()


def _begin_step(rank):
    if "worker" not in rank.kept:
        rank.kept["worker"] = worker(rank)
        rank.kept["worker"].model_runner = _Runner(rank)
    rank.kept["pending"] = rank.kept["worker"].sample_tokens(None)


def _finish_step(rank):
    from vllm.v1.outputs import AsyncModelRunnerOutput

    assert isinstance(rank.kept["pending"], AsyncModelRunnerOutput)
    assert (rank.kept["pending"].get_output() == rank.world).all()


def _step_raises(rank, culprit):
    pending = rank.kept["pending"]
    for attempt in (pending.get_output, functools.partial(_begin_step, rank)):
        with pytest.raises(symmcomm.PeerLostError, match=f"rank {culprit}"):
            attempt()
    assert rank.kept["output"].isnan().all()
    assert pending.get_kv_connector_output() == "salvaged"


def test_a_killed_rank_raises_from_the_step_in_flight(ranks):
    *survivors, culprit = range(ranks.world)
    for step in (contract.capture_a_step, _begin_step, _finish_step):
        ranks.run(step)
    ranks.broken = True
    ranks.run_on(survivors, _begin_step)
    ranks.signal(culprit)
    ranks.run_on(survivors, _step_raises, culprit)
    ranks.run_on(survivors, contract.next_call_names, culprit)


def _without_opt_in(rank):
    lines = contract.record_lines("vllm")
    from vllm.platforms import current_platform

    ours = {name.rpartition(".")[2] for name in sys.modules if name.startswith("symmcomm._integrations.")}
    return type(current_platform).__module__.split(".")[0], ours, lines


def test_nothing_changes_without_the_variable(fresh):
    alone = fresh("cuda", 1, lambda rank: {"SYMMCOMM_VLLM": ""})
    assert alone.run(_without_opt_in) == [
        ("vllm", {"vllm", "plugin", "servers", "host", *contract.ON_IMPORT}, [])
    ]
