"""`VLLM_BATCH_INVARIANT=1` with the plugin, in a real vLLM, for compiled models and uncompiled ones."""

import contextlib
import functools
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import reference
from tests.servers import contract, vllm_rank
from tests.servers.contract import HIDDEN, WIDE
from tests.servers.vllm_rank import compiled, configure, norm_layer

# An architecture that vLLM never compiles takes the same path, by the same two settings.
UNCOMPILED = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
COMPILED = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}


@pytest.fixture
def ranks(pool):
    started = pool("cuda", 4)  # two numbers have one sum in any order
    if not all(started.run(_has_thresholds)):
        started.run(_find_thresholds)
    yield started
    if not started.broken:  # other files share these ranks
        started.run(vllm_rank.start)


def _has_thresholds(rank):
    return "batches" in rank.kept


def _find_thresholds(rank):
    """The batches at which the plugin or FlashInfer would change course without the switch."""
    vllm_rank.start(rank)
    theirs = rank.kept["config"].compilation_config.pass_config.flashinfer_max_size(rank.world)
    rank.kept["batches"] = contract.batches_past_thresholds(rank) | {theirs // (2 * WIDE) + 1}


def _invariant(variables):
    return mock.patch.dict(os.environ, variables, VLLM_BATCH_INVARIANT="1")


@contextlib.contextmanager
def _started(rank, variables, **arguments):
    from vllm.config import set_current_vllm_config

    with _invariant(variables):
        vllm_rank.start(rank, **{"compilation_config": {}, "max_num_batched_tokens": 8192} | arguments)
        config = rank.kept["config"]
        # If it were on, an inactive plugin would leave the norm to FlashInfer.
        assert not config.compilation_config.pass_config.fuse_allreduce_rms
        with set_current_vllm_config(config, check_compile=False), torch.inference_mode():
            yield config


def _every_threshold(rank):
    return rank.kept["batches"] | contract.batches_past_thresholds(rank)


def _compiled_rows(rank):
    with _started(rank, COMPILED) as config:
        (*arguments, weight), _ = contract.norm_inputs(rank, 7, hidden=WIDE)
        with compiled(config, weight) as block:
            block(*arguments)  # vLLM too compiles with more than one row
            contract.rows_ignore_the_batch(rank, block, _every_threshold(rank))


def test_a_compiled_model_keeps_a_rows_bits_and_the_fused_norm(ranks):
    ranks.run(_compiled_rows)
    assert ranks.run(contract.lines)[0] == [
        "symmcomm is active on 4 ranks, for exact all-reduces of any size"
    ]


class _Model:
    """Runs `body` as a step of an uncompiled model: in a forward context, and after an earlier norm."""

    def __init__(self, rank, body):
        self._rank, self._body = rank, body
        self._first = norm_layer(torch.ones(8, dtype=torch.bfloat16, device=rank.device))
        self.their_norms = 0

    def _their_norm(self, rows, weight, eps, residual=None):
        """Stands in for vLLM's kernels, which the node cannot run. It changes no bit of the sum."""
        self.their_norms += weight.shape != (8,)
        return rows if residual is None else (rows, residual)

    def __call__(self, *arguments, profiling=False):
        from vllm.forward_context import set_forward_context
        from vllm.model_executor.layers import layernorm

        with (
            set_forward_context(None if profiling else {}, self._rank.kept["config"]),
            mock.patch.object(layernorm, "rms_norm_batch_invariant", self._their_norm),
        ):
            self._first(self._first.weight.data[None])
            return self._body(*arguments)


def _counts(rank):
    made = rank.kept["server"].adapter.communicator.stats()["collectives"]
    return made.get("all_reduce", 0), made.get("all_reduce_rmsnorm", 0)


def _sum(rank, tokens, seed=0):
    return reference.reduce(reference.inputs(rank.world, (tokens, HIDDEN), torch.bfloat16, seed))


def _own_call(layer, partial, residual):
    """What DeepSeek V3.2 does in each layer."""
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    return fused_allreduce_rms_norm(partial, residual, layer)


def _own_gemma_call(layer, partial, residual):
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import fused_allreduce_gemma_rms_norm

    return fused_allreduce_gemma_rms_norm(partial, residual, layer)


def _row_parallel(hidden):
    """vLLM's layer, without the Triton matmul that the node cannot run. Its input is its partial result."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    linear = RowParallelLinear(16, hidden, bias=False, params_dtype=torch.bfloat16)
    linear.quant_method = mock.Mock(apply=lambda layer, rows, bias=None: rows)
    return linear


def _ordinary_call(layer, partial, residual):
    """What Llama does in each layer."""
    return layer(_row_parallel(partial.shape[1])(partial)[0], residual)


def _experts_call(layer, partial, residual):
    """A mixture of experts hands on views of its sum."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    total = tensor_model_parallel_all_reduce(partial)[..., : partial.shape[1]]
    return layer(total.view(total.shape).reshape(-1, total.size(1)), residual)


def _uncompiled_rows(rank, call):
    with _started(rank, UNCOMPILED):
        (*arguments, weight), _ = contract.norm_inputs(rank, 7, hidden=WIDE)
        model = _Model(rank, functools.partial(call, norm_layer(weight)))
        model(*arguments, profiling=True)
        contract.rows_ignore_the_batch(rank, model, _every_threshold(rank))
        assert model.their_norms == 1


@pytest.mark.parametrize("call", [_own_call, _ordinary_call], ids=["own-call", "ordinary"])
def test_an_uncompiled_model_keeps_a_rows_bits_and_the_fused_norm(ranks, call):
    ranks.run(_uncompiled_rows, call)


def _other_forms(rank):
    forms = [(_own_call, False, False), (_own_gemma_call, True, True), (_experts_call, False, True)]
    with _started(rank, UNCOMPILED):
        for call, gemma, residual in forms:
            inputs = functools.partial(contract.norm_inputs, rank, residual=residual, offset=float(gemma))
            *arguments, weight = inputs(9)[0]
            model = _Model(rank, functools.partial(call, norm_layer(weight, gemma)))
            model(*arguments, profiling=True)
            plain, fused = _counts(rank)
            for tokens in (1, 9):
                (*arguments, _), expected = inputs(tokens)
                contract.assert_normed(model(*arguments), expected)
            assert _counts(rank) == (plain, fused + 2), call


def test_gemmas_norm_one_with_no_residual_and_one_after_experts_are_fused(ranks):
    ranks.run(_other_forms)


def _whole_llama(rank):
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.llama import LlamaModel
    from vllm.utils.torch_utils import set_default_torch_dtype

    # PyTorch's ops take the place of vLLM's kernels, and the queries that of attention.
    settings = {"compilation_config": {"custom_ops": ["none"]}, "hf_overrides": {"num_hidden_layers": 2}}
    with (
        _started(rank, UNCOMPILED, **settings) as config,
        mock.patch.object(linear, "linear_batch_invariant", torch.nn.functional.linear),
        mock.patch.object(Attention, "forward", lambda self, queries, keys, values: queries),
    ):
        with set_default_torch_dtype(torch.bfloat16), rank.device:
            model = LlamaModel(vllm_config=config)
        generator = torch.Generator().manual_seed(rank.rank)
        for weight in model.parameters():
            if weight.dim() == 2:
                weight.copy_(torch.randn(weight.shape, generator=generator) / 16)
        rows = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(9)).bfloat16()

        def step(metadata):
            with set_forward_context(metadata, config):
                return model(None, torch.arange(5, device=rank.device), None, rows.to(rank.device)).cpu()

        unfused = step(None)
        assert _counts(rank) == (4, 0)
        fused = step({})
        assert _counts(rank) == (4, 4)
        reference.assert_same_bits(step({}), fused)
        # vLLM's norm rounds elsewhere, which is worth a few of bf16's steps of 2^-8.
        assert (fused - unfused).float().norm() < 2**-6 * unfused.float().norm()


def test_vllms_llama_fuses_every_all_reduce_of_its_layers(ranks):
    ranks.run(_whole_llama)


def _breakable_graph(rank):
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

    with _started(rank, UNCOMPILED):
        *arguments, weight = contract.norm_inputs(rank, 3)[0]
        model = _Model(rank, functools.partial(_ordinary_call, norm_layer(weight)))
        model(*arguments, profiling=True)
        model(*arguments)
        plain, fused = _counts(rank)
        with rank.kept["server"].graph_capture(), BreakableCUDAGraphCapture() as graph:
            graph.add_eager(lambda: None)  # attention
            results = model(*arguments)
        assert _counts(rank) == (plain, fused + 1)
        for seed in (1, 2):
            fresh, expected = contract.norm_inputs(rank, 3, seed)
            for static, values in zip(arguments, fresh, strict=False):
                static.copy_(values)
            graph.replay()
            contract.assert_normed(results, expected)


def test_a_breakable_graph_replays_the_fused_kernel(ranks):
    ranks.run(_breakable_graph)


def _reading_model(rank, gemma=False):
    """A model that gives its sum to `before`, and its norm's input to `after`. It has been profiled."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    def body(partial, residual, before=None, after=None):
        total = tensor_model_parallel_all_reduce(partial)
        early = before and before(total)
        return layer(total, residual), early, after and after(total)

    *arguments, weight = contract.norm_inputs(rank, 4)[0]
    layer, model = norm_layer(weight, gemma), _Model(rank, body)
    model(*arguments, profiling=True)
    return model


def _late_readers(rank):
    readers = [
        lambda total: total.clone(),
        lambda total: torch.cat(tensors=[total]),
        lambda total: torch.cat([total[:1], total[1:]]),
        lambda total: total[torch.arange(4, device=total.device)],
        lambda total: total.view(torch.int16).view(torch.bfloat16).clone(),
        lambda total: torch.from_dlpack(total).clone(),
        lambda total: torch.ops.aten.clone(total),
        torch.compile(lambda total: total * 1, fullgraph=True, backend="aot_eager"),
    ]
    with _started(rank, UNCOMPILED):
        model = _reading_model(rank)
        (*arguments, _), expected = contract.norm_inputs(rank, 4)
        results, _, overwritten = model(*arguments, None, torch.clone)
        contract.assert_normed(results, expected)
        contract.assert_normed((overwritten, arguments[1]), expected)  # in place, as vLLM's layer works
        for seed, reader in enumerate(readers, 1):
            (*arguments, _), expected = contract.norm_inputs(rank, 4, seed)
            plain, fused = _counts(rank)
            results, read, _ = model(*arguments, reader)
            reference.assert_same_bits(read, _sum(rank, 4, seed), seed)
            contract.assert_normed(results, expected)
            assert _counts(rank) == (plain + 1, fused)
        assert model.their_norms == 1

        (*arguments, _), expected = contract.norm_inputs(rank, 4, offset=1.0)
        results, _, read = _reading_model(rank, gemma=True)(*arguments, None, torch.clone)
        contract.assert_normed(results, expected)
        reference.assert_same_bits(read, _sum(rank, 4))


def test_another_reader_gets_the_sum_and_changes_no_bit_of_a_fused_layer(ranks):
    ranks.run(_late_readers)


def _addresses(rank):
    def address(total):
        with torch._C.DisableTorchFunctionSubclass():  # as C++ sees it
            return total.data_ptr()

    with _started(rank, UNCOMPILED):
        (*arguments, _), expected = contract.norm_inputs(rank, 4)
        results, before, after = _reading_model(rank)(*arguments, address, address)
        contract.assert_normed(results, expected)
        assert (before, after) == (0, results[0].data_ptr())


def test_a_sum_that_was_put_off_has_no_address_until_it_is_made(ranks):
    ranks.run(_addresses)


def _layers_that_stay_vllms(rank):
    with _started(rank, UNCOMPILED):
        *arguments, weight = contract.norm_inputs(rank, 4)[0]
        scaled = _reading_model(rank)
        (rows, _), _, _ = scaled(*arguments, lambda total: total.mul_(2))
        reference.assert_same_bits(rows, 2 * _sum(rank, 4))
        (rows, _), _, _ = scaled(*arguments)
        reference.assert_same_bits(rows, _sum(rank, 4))
        assert scaled.their_norms == 3

        # Its first result was a request's, so its bits must not change.
        unprofiled = _Model(rank, functools.partial(_own_call, norm_layer(weight)))
        for profiling in (False, True, False, False):
            unprofiled(*arguments, profiling=profiling)
        assert unprofiled.their_norms == 4

        layer = norm_layer(weight)
        layer.has_weight = False
        weightless = _Model(rank, functools.partial(_own_call, layer))
        for profiling in (True, False, False):
            weightless(*arguments, profiling=profiling)
        assert weightless.their_norms == 3
        assert _counts(rank)[1] == 0


def test_a_layer_that_cannot_always_be_fused_never_is(ranks):
    ranks.run(_layers_that_stay_vllms)


def _sums_for_others(rank):
    from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
    from vllm.forward_context import set_forward_context

    with _started(rank, UNCOMPILED) as config:
        partial, residual, weight = contract.norm_inputs(rank, 4)[0]
        layer = norm_layer(weight)

        def body(whole=True):
            return whole and (all_reduce(partial), layer(all_reduce(partial), residual), all_reduce(partial))

        model = _Model(rank, body)
        model(profiling=True)
        first, _, last = model()
        assert _counts(rank) == (5, 1)
        model(False)
        with set_forward_context({}, config):  # another model's step, which begins where that one stopped
            others = [all_reduce(partial), all_reduce(partial)]
        assert {type(each) for each in (first, last, *others, all_reduce(partial))} == {torch.Tensor}


def test_only_a_sum_that_a_norm_has_asked_for_is_put_off(ranks):
    ranks.run(_sums_for_others)


def _turned_off(rank):
    from vllm.model_executor.layers.layernorm import RMSNorm

    unfused = {"pass_config": {"fuse_allreduce_rms": False}}
    with _started(rank, UNCOMPILED, compilation_config=unfused):
        *arguments, weight = contract.norm_inputs(rank, 4)[0]
        model = _Model(rank, functools.partial(_own_call, norm_layer(weight)))
        for profiling in (True, False, False):
            model(*arguments, profiling=profiling)
        assert (model.their_norms, _counts(rank)) == (3, (3, 0))
    with _started(rank, UNCOMPILED, compilation_config={"custom_ops": ["-rms_norm"]}):
        layer = norm_layer(weight)
        assert type(layer) is not RMSNorm and not layer.enabled()


def test_the_users_settings_hold(ranks):
    ranks.run(_turned_off)


def _configurations(rank):
    from vllm.model_executor.layers.layernorm import RMSNorm

    from symmcomm._integrations.vllm.platform import fuses_eagerly

    exact = {"symmcomm": f"{configure(rank).additional_config['symmcomm']}, exact"}
    with _invariant(COMPILED):
        config = configure(rank, compilation_config={})
        assert config.additional_config == exact | {"symmcomm_fuses": True} and not fuses_eagerly(config)
        unfused = {"pass_config": {"fuse_allreduce_rms": False}}
        assert configure(rank, compilation_config=unfused).additional_config == exact
        assert configure(rank, compilation_config={}, optimization_level=1).additional_config == exact
        assert fuses_eagerly(configure(rank, compilation_config={}, enforce_eager=True))
    assert not fuses_eagerly(configure(rank, enforce_eager=True))

    # vLLM has tuned its invariant matmuls for these shapes on Hopper, and so stops compiling by itself.
    path = Path(contract.tiny_model(Path(rank.folder, "tuned")), "config.json")
    shapes = {"hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 6144 * rank.world}
    path.write_text(json.dumps(json.loads(path.read_text()) | shapes))
    with _invariant({}):
        config = configure(rank, model=str(path.parent), compilation_config={})
        assert config.compilation_config.use_breakable_cudagraph and fuses_eagerly(config)
        config.__post_init__()  # as the engine does after its handshake
        assert fuses_eagerly(config)
        lines = contract.record_lines("vllm")
        with mock.patch.object(RMSNorm, "forward_cuda", lambda self, x, residual, gate: None):
            assert not fuses_eagerly(config)
        assert [line.endswith("a new parameter 'gate'") for line in lines] == [True]
        config.parallel_config.enable_dbo = True
        assert not fuses_eagerly(config)


def test_which_configurations_keep_the_fused_norm(ranks):
    ranks.run_on([0], _configurations)
