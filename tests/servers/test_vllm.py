"""The vLLM plugin, in a real vLLM."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import symmcomm
from tests import reference, virtual_node
from tests.servers import contract, flashinfer_stand_in, vllm_rank
from tests.servers.common_tests import *  # noqa: F403
from tests.servers.contract import HIDDEN
from tests.servers.vllm_rank import compiled, configure, norm_layer, worker
from tests.virtual_node import library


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


def _compiled_norm(rank, gemma=False, residual=True):
    server, form = rank.kept["server"], {"residual": residual, "offset": float(gemma)}
    before = server.kernel_calls()
    with compiled(configure(rank), contract.norm_inputs(rank, 1)[0][2], gemma) as block:
        for tokens in (9, 3):
            (*arguments, _), expected = contract.norm_inputs(rank, tokens, **form)
            contract.assert_normed(block(*arguments), expected)
        graph, results = server.capture(lambda: block(*arguments))
        fresh, expected = contract.norm_inputs(rank, 3, seed=1, **form)
        for static, values in zip(arguments[: 1 + residual], fresh, strict=False):
            static.copy_(values)
        graph.replay()
        contract.assert_normed(results, expected)
    assert server.kernel_calls() == before + 3


@pytest.mark.parametrize("residual", [True, False], ids=["residual", "first"])
@pytest.mark.parametrize("gemma", [False, True], ids=["llama", "gemma"])
def test_the_compiler_routes_the_fused_norm_to_us(ranks, gemma, residual):
    ranks.run(_compiled_norm, gemma, residual)


def _fp8_quantiser():
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    layer = QuantFP8(static=True, group_shape=GroupShape.PER_TENSOR)
    return lambda rows, scale: layer(rows, scale)[:1]


def _nvfp4(rows, scale):
    codes = rows.new_empty(rows.shape[0], HIDDEN // 2, dtype=torch.uint8)
    scales = rows.new_empty(128, HIDDEN // 64, dtype=torch.int32)
    torch.ops._C.scaled_fp4_quant.out(rows, scale, True, output=codes, output_scale=scales)
    return codes, scales


def _compiled_fp8_norm(rank, custom_ops, gemma=False, residual=True):
    server, compilation = rank.kept["server"], {"pass_config": {"fuse_allreduce_rms": True}}
    config = configure(rank, compilation_config=compilation | {"custom_ops": [custom_ops]})
    (*arguments, weight), expected = contract.norm_inputs(rank, 9, residual=residual, offset=float(gemma))
    before = server.adapter.communicator.stats()["collectives"].get("all_reduce_rmsnorm_fp8", 0)
    with compiled(config, weight, gemma, _fp8_quantiser) as block:
        _assert_quantised(block(*arguments, _scale(rank)), expected)
    assert server.adapter.communicator.stats()["collectives"]["all_reduce_rmsnorm_fp8"] == before + 1


def _scale(rank):
    return torch.tensor([0.03], device=rank.device)


def _assert_quantised(results, expected):
    contract.assert_normed(results, (reference.quantise(expected[0], 0.03)[0], expected[1]))


@pytest.mark.parametrize(
    "form",
    [("+quant_fp8",), ("-quant_fp8",), ("+quant_fp8", True, False)],
    ids=["op", "native", "gemma-first"],
)
def test_the_compiler_routes_the_quantising_norm_to_us(ranks, form):
    ranks.run(_compiled_fp8_norm, *form)


def _start_beside_flashinfer(rank, start):
    rank.kept["flashinfer"] = flashinfer_stand_in.install()
    start(rank)


def _models_own_calls(rank):
    """What the models that vLLM does not compile call in each layer."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import fused_allreduce_gemma_rms_norm
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    server, theirs = rank.kept["server"], rank.kept["flashinfer"]
    for gemma, residual in ((False, True), (False, False), (True, True)):
        fused = fused_allreduce_gemma_rms_norm if gemma else fused_allreduce_rms_norm
        (*arguments, weight), expected = contract.norm_inputs(rank, 4, residual=residual, offset=float(gemma))
        with set_current_vllm_config(rank.kept["config"]):
            layer = norm_layer(weight, gemma)
        with torch.inference_mode():
            contract.assert_normed(fused(*arguments, layer), expected)
    assert server.adapter.communicator.stats()["collectives"] == {"all_reduce_rmsnorm": 3}
    assert not theirs

    large = arguments[0].new_empty(server.adapter.max_bytes // (2 * HIDDEN) + 1, HIDDEN)
    with torch.inference_mode():
        fused(large, torch.empty_like(large), layer)
    assert (theirs.pop(), theirs, server.kernel_calls()) == ("kARResidualRMSNorm", [], 3)
    rank.kept["call"] = lambda: fused(*arguments, layer)


def _nvfp4_stays_fused(rank):
    from vllm.platforms import current_platform

    (*arguments, weight), _ = contract.norm_inputs(rank, 9)
    before, config = rank.kept["server"].kernel_calls(), configure(rank)
    assert not rank.kept["flashinfer"]
    with (
        mock.patch.object(type(current_platform), "has_device_capability", return_value=True),
        compiled(config, weight, quantiser=lambda: _nvfp4) as block,
    ):
        block(*arguments, _scale(rank))
    assert rank.kept["flashinfer"] == ["kARResidualRMSNormFP4Quant"]
    assert rank.kept["server"].kernel_calls() == before


def _direct_call_times_out(rank):
    comm = rank.kept["server"].adapter.communicator
    comm.timeout = 1
    with torch.inference_mode():
        normed, _ = rank.kept["call"]()
    with pytest.raises(symmcomm.CollectiveTimeoutError) as raised:
        comm.check()
    assert raised.value.culprits == (1,) and normed.isnan().all()


def test_flashinfers_op_takes_our_kernel_and_keeps_what_we_lack(fresh, start):
    ranks = fresh("cuda", 2)
    ranks.run(_start_beside_flashinfer, start)
    ranks.run(_models_own_calls)
    # Here it is vLLM's own pass that fuses, into FlashInfer's op.
    ranks.run(_compiled_norm, gemma=True)
    ranks.run(_compiled_fp8_norm, "+quant_fp8")
    ranks.run(_nvfp4_stays_fused)
    ranks.run_on([0], _direct_call_times_out)


def _what_the_pass_leaves(rank):
    from torch._subclasses.functional_tensor import dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    from symmcomm._integrations.vllm.fusion import FusionPass
    from symmcomm._integrations.vllm.op import all_reduce_rmsnorm, all_reduce_rmsnorm_fp8

    server, norm = rank.kept["server"], torch.ops.vllm_ir.fused_add_rms_norm.default
    arguments, expected = contract.norm_inputs(rank, 11, hidden=HIDDEN)
    largest = server.adapter.max_bytes // (2 * HIDDEN)

    fusion = FusionPass(server.adapter, rank.kept["config"])

    def fuses(function, tokens=largest):
        graph = make_fx(dispatch_functionalize(function), tracing_mode="fake")(*arguments).graph
        with pass_context(Range(1, tokens)):
            fusion(graph)
        return any(node.target == all_reduce_rmsnorm for node in graph.nodes)

    def plain(x, residual, weight):
        return norm(server.all_reduce(x), residual, weight, 1e-6)

    assert fuses(plain)
    assert not fuses(plain, largest + 1)
    assert not fuses(lambda x, r, w: (norm(total := server.all_reduce(x), r, w, 1e-6), total))
    assert not fuses(lambda x, r, w: norm(server.all_reduce(x), r, None, 1e-6))
    assert not fuses(lambda x, r, w: norm(server.all_reduce(x), r, w, 1e-6, 64))
    assert not fuses(lambda x, r, w: _nvfp4(plain(x, r, w)[0], w[:1].float()))
    assert not fuses(lambda x, r, w: norm(torch.ops.vllm.all_reduce(x, "dp:0"), r, w, 1e-6))

    # A shape that was never warmed up takes the unfused steps, which give the same bits.
    graph, (normed, added) = server.capture(lambda: all_reduce_rmsnorm(*arguments, 1e-6, 0.0))
    graph.replay()
    contract.assert_normed((normed, added), expected)
    scale = _scale(rank)
    graph, results = server.capture(lambda: all_reduce_rmsnorm_fp8(*arguments, 1e-6, scale, 0.0))
    graph.replay()
    _assert_quantised(results, expected)


def test_the_pass_fuses_only_what_is_safe(ranks):
    ranks.run(_what_the_pass_leaves)


def _configurations(rank):
    assert configure(rank).additional_config["symmcomm"].startswith(symmcomm.__version__)
    lines = contract.record_lines("vllm")
    stock = "vllm.v1.worker.gpu_worker.Worker"
    assert configure(rank, tensor_parallel_size=1).parallel_config.worker_cls == stock
    assert configure(rank, pipeline_parallel_size=2).parallel_config.worker_cls.startswith("symmcomm.")
    assert configure(rank, worker_cls="their.Worker").parallel_config.worker_cls == "their.Worker"
    assert [line.split()[3:6] for line in lines] == [["the", "worker", "class"]]


def test_configurations_that_cannot_be_checked_stay_vllms_own(ranks):
    ranks.run_on([0], _configurations)


def _expert_group(rank):
    """What a mixture of experts does in its data-parallel group."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_model_parallel_group

    config = configure(rank)
    config.parallel_config.data_parallel_size, config.parallel_config.is_moe_model = rank.world, True
    with set_current_vllm_config(config):
        group = init_model_parallel_group([list(range(rank.world))], rank.rank, "nccl", group_name="dp")
    ours = group.device_communicator
    comm, shape, sizes = ours.adapter.communicator, (3 * rank.world, 64), [3] * rank.world
    tensors = reference.inputs(rank.world, shape, torch.bfloat16)
    buffer = ours.get_symmetric_memory_buffer("combine", shape, torch.bfloat16, rank.device)
    assert comm.plan(buffer, collective="reduce_scatter").zero_copy
    piece = buffer.new_empty(3, 64)
    assert group.reduce_scatterv_into_output(buffer.copy_(tensors[rank.rank]), piece, 0, sizes) is piece
    reference.assert_same_bits(piece, reference.reduce(tensors).chunk(rank.world)[rank.rank])
    reference.assert_same_bits(group.reduce_scatterv(buffer, 0, sizes), piece.cpu())
    for gathered in group.all_gatherv([piece, piece.float()], 0, sizes):
        reference.assert_same_bits(gathered.bfloat16(), reference.reduce(tensors))
    assert sum(comm.stats()["calls"].values()) == 4

    uneven = group.all_gatherv(
        piece[: 1 + (rank.rank == 0)].fill_(rank.rank), 0, [2] + [1] * (rank.world - 1)
    )
    assert uneven[:, 0].tolist() == [0, *range(rank.world)]
    assert ours.get_symmetric_memory_buffer("combine", (1 << 30,), torch.bfloat16, rank.device) is None
    assert sum(comm.stats()["calls"].values()) == 4
    del buffer
    group.destroy()


def test_experts_reduce_from_the_heap(ranks):
    ranks.run(_expert_group)


def _sleep_and_wake(rank):
    from vllm.device_allocator.cumem import libcudart

    if virtual_node.is_active():  # vLLM has opened the real runtime by its path
        for name in ("cudaHostRegister", "cudaHostUnregister", "cudaMemcpy", "cudaMemset"):
            real, libcudart.funcs[name] = libcudart.funcs[name], library.loaded()[name]
            libcudart.funcs[name].argtypes = real.argtypes
    sleeper = worker(rank, SimpleNamespace(post_kv_cache_wake_up=lambda: None), enable_sleep_mode=True)
    memory = sleeper._maybe_get_memory_pool_context("weights")
    contract.works_after_sleep(rank, memory, sleeper.sleep, sleeper.wake_up)


def test_sleep_and_wake(ranks):
    ranks.run(_sleep_and_wake)


def _no_flashinfer(rank):
    from vllm.distributed.device_communicators import flashinfer_all_reduce as theirs
    from vllm.platforms import current_platform

    assert rank.kept["config"].parallel_config.disable_custom_all_reduce
    with mock.patch.object(theirs, "_create_workspace"):  # as if FlashInfer were there to make one
        for workspace in (theirs.get_fi_ar_workspace, theirs.get_fi_ar_quant_workspace):
            assert (
                workspace(rank.world, rank.rank, 8, HIDDEN, torch.bfloat16, rank.kept["group"].cpu_group)
                is None
            )
    with pytest.raises(SystemExit, match="SYMMCOMM_EXACT=1 forbids: the worker class"):
        configure(rank, worker_cls="their.Worker")
    config = rank.kept["config"]
    with (
        mock.patch.object(config.kernel_config, "monokernel", True, create=True),  # few models have one
        pytest.raises(SystemExit, match="SYMMCOMM_EXACT=1 forbids: --monokernel"),
    ):
        current_platform.check_and_update_config(config)


def test_exact_sums_stay_ours_or_stop_the_server(fresh, start):
    ranks = fresh("cuda", 2, lambda rank: {"SYMMCOMM_EXACT": "1"})
    for step in (start, contract.every_sum_is_ours, _no_flashinfer):
        ranks.run(step)
    ranks.run(contract.restart_stops, start, 1)


def _restart_after_a_new_parameter(rank, start):
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    with mock.patch.object(CudaCommunicator, "all_gather", lambda self, input_, dim, padded: None):
        start(rank)


def test_a_changed_hook_leaves_vllm_its_own_path_and_says_so(ranks, start):
    ranks.run(_restart_after_a_new_parameter, start)
    assert not any(ranks.run(contract.is_active))
    for [line] in ranks.run(contract.lines):
        assert line.startswith("symmcomm is inactive: ") and line.endswith("a new parameter 'padded'")
    ranks.run(contract.sum_is_right)


class _Runner:
    """In a model runner's place, since a model's kernels do not run on the node. It only replays a graph."""

    is_pooling_model = False

    def __init__(self, rank):
        self._kept = rank.kept

    def execute_model(self, scheduler_output, intermediate_tensors):
        from vllm.sequence import IntermediateTensors

        self._kept["graph"].replay()
        self._kept["replayed"].touch()
        return IntermediateTensors({"hidden_states": self._kept["output"]})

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
        rank.kept["worker"] = worker(rank, _Runner(rank))
    rank.kept["pending"] = rank.kept["worker"].sample_tokens(None)


def _finish_step(rank):
    from vllm.v1.outputs import AsyncModelRunnerOutput

    assert isinstance(rank.kept["pending"], AsyncModelRunnerOutput)
    assert (rank.kept["pending"].get_output() == rank.world).all()


def _step_raises(rank, culprit):
    pending = rank.kept["pending"]
    with pytest.raises(symmcomm.PeerLostError, match=f"rank {culprit}"):
        pending.get_output()
    with pytest.raises(SystemExit if rank.rank else symmcomm.PeerLostError):  # vLLM hears only rank 0
        _begin_step(rank)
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


def _first_stage(rank):
    """Runs a step in the first of two stages. Returns how often it sent, and whom it blamed."""
    from vllm.v1.worker import gpu_worker

    if "worker" not in rank.kept:
        rank.kept["worker"] = worker(rank, _Runner(rank), pipeline_parallel_size=2)
    pipeline = mock.MagicMock(is_first_rank=True, is_last_rank=False)
    rank.kept["worker"]._pp_transport = mock.Mock(send=pipeline.isend_tensor_dict)  # from vLLM 0.36
    with mock.patch.object(gpu_worker, "get_pp_group", lambda: pipeline):
        try:
            rank.kept["worker"].execute_model(SimpleNamespace(total_num_scheduled_tokens=4))
        except SystemExit as error:
            return pipeline.isend_tensor_dict.call_count, error.__cause__.culprits
    return pipeline.isend_tensor_dict.call_count, ()


def test_a_pipeline_stage_hands_on_no_failed_step(fresh, start):
    ranks = fresh("cuda", 2)
    ranks.run(start)
    contract.stage_fails_in_flight(ranks, _first_stage)


def _without_opt_in(rank):
    lines = contract.record_lines("vllm")
    from vllm.platforms import current_platform

    ours = {name.rpartition(".")[2] for name in sys.modules if name.startswith("symmcomm._integrations.")}
    return type(current_platform).__module__.split(".")[0], ours, lines


def test_nothing_changes_without_the_variable(fresh):
    alone = fresh("cuda", 1, lambda rank: {"SYMMCOMM_VLLM": ""})
    assert alone.run(_without_opt_in) == [("vllm", {"vllm", "plugin", "servers", "host"}, [])]
