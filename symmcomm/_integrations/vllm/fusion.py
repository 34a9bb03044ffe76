"""The compiler pass that fuses each all-reduce and RMSNorm that vLLM has not given to FlashInfer's op."""

import operator
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.fusion.matcher_utils import MatcherQuantFP8
from vllm.compilation.passes.fusion.rms_quant_fusion import QUANT_OPS
from vllm.compilation.passes.inductor_pass import InductorPass, enable_fake_mode, get_pass_context
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym

from ..._torch.inductor import named_arguments, pattern_matcher
from ..servers.adapter import Adapter
from .op import all_reduce_rmsnorm, all_reduce_rmsnorm_fp8, tensor_parallel_adapter
from .platform import keeps_fusion, revision

_ALIGNMENT = 16  # Inductor asserts it of each result
_NORMS = torch.ops.vllm_ir.fused_add_rms_norm.default, torch.ops.vllm_ir.rms_norm.default
_CAST = torch.ops.prims.convert_element_type.default
_VIEWS = torch.ops.aten.reshape.default, torch.ops.aten.view.default
_OTHER_QUANTISERS = [op for key, op in QUANT_OPS.items() if key != kFp8StaticTensorSym]
# vLLM runs these ahead of its own fusion.
_EARLIER_PASSES = ("NoOpEliminationPass", "AddRMSNormFusionPass", "AllReduceFusionPass")


def _is_all_reduce(node: fx.Node) -> bool:
    return (
        node.target == torch.ops.vllm.all_reduce.default
        and named_arguments(node)["group_name"] == get_tp_group().unique_name
    )


def _is_quantised_otherwise(node: fx.Node) -> bool:
    """Returns whether a norm feeds a quantisation that we lack, such as NVFP4. vLLM fuses those two."""
    return any(
        _is_quantised_otherwise(user)
        if user.target in _VIEWS or (user.target is operator.getitem and user.args[1] == 0)
        else any(each is op for each in user.args[:1] for op in _OTHER_QUANTISERS)
        for user in node.users
    )


def _weight_and_offset(weight: Any) -> tuple[fx.Node, float]:
    """Sees through Gemma's `weight.float() + 1`."""
    if weight.target == torch.ops.aten.add.Tensor and weight.args[1] == 1 and not weight.kwargs:
        wide = weight.args[0]
        if wide.meta["val"].dtype == torch.float32:
            return wide.args[0] if wide.target == _CAST else wide, 1.0
    return weight, 0.0


def _has_one_scale(match: pattern_matcher.Match) -> bool:
    scale = match.kwargs["scale"].meta["val"]
    return bool(scale.dtype == torch.float32 and scale.numel() == 1)


@enable_fake_mode
def _quantising_patterns(config: Any) -> pattern_matcher.PatternMatcherPass:
    """Joins our fused norm with the FP8 quantisation that vLLM would fuse: by one scale, known beforehand."""
    with set_current_vllm_config(config, check_compile=False):
        quantise = MatcherQuantFP8(kFp8StaticTensorSym)  # as vLLM's op or as PyTorch's, whichever is on

    def apart(rows: Any, residual: Any, weight: Any, scale: Any, eps: float, offset: float) -> Any:
        normed, added = all_reduce_rmsnorm(rows, residual, weight, eps, offset)
        return quantise(normed, scale)[0], added

    def joined(rows: Any, residual: Any, weight: Any, scale: Any, eps: float, offset: float) -> Any:
        return all_reduce_rmsnorm_fp8(rows, residual, weight, eps, scale, offset)

    def first_apart(rows: Any, weight: Any, scale: Any, eps: float, offset: float) -> Any:
        return apart(rows, None, weight, scale, eps, offset)

    def first_joined(rows: Any, weight: Any, scale: Any, eps: float, offset: float) -> Any:
        return joined(rows, None, weight, scale, eps, offset)

    rows, scale = quantise.inputs()
    residual, weight = torch.empty_like(rows), torch.empty_like(rows[0])
    patterns = pattern_matcher.PatternMatcherPass()
    forms: list[tuple[Any, Any, Any]] = [
        (apart, joined, [rows, residual, weight, scale]),
        (first_apart, first_joined, [rows, weight, scale]),
    ]
    for form in forms:
        pattern_matcher.register_replacement(
            *form,
            pattern_matcher.fwd_only,
            patterns,
            extra_check=_has_one_scale,
            scalar_workaround={"eps": 0.123, "offset": 0.456},  # they stand for any
        )
    return patterns


def _insert(before: fx.Node, target: Any, arguments: tuple[Any, ...], fake: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["val"] = fake
    return node


class FusionPass(InductorPass):
    def __init__(self, adapter: Adapter, config: Any) -> None:
        self._adapter, self._quantising = adapter, _quantising_patterns(config)

    def uuid(self) -> str:
        return self.hash_source(revision(), str(self._adapter.max_bytes))

    def _serves(self, rows: fx.Node, *others: fx.Node | None) -> bool:
        """Returns whether we serve the largest batch that this graph is compiled for, from fake tensors."""
        fake, fakes = rows.meta["val"], [node.meta["val"] for node in (rows, *others) if node is not None]
        if fake.dim() != 2 or not all(each.is_contiguous() and each.dtype == fake.dtype for each in fakes):
            return False
        hidden = fake.shape[1]
        return (
            isinstance(hidden, int)
            and hidden * fake.element_size() % _ALIGNMENT == 0
            and self._adapter.serves_size(fake.dtype, get_pass_context().compile_range.end * hidden)
        )

    def _fuse(self, graph: fx.Graph, norm: fx.Node) -> None:
        given = named_arguments(norm)
        summed, residual = given["x"], given.get("x_residual")
        if given["weight"] is None or given.get("variance_size") is not None or not _is_all_reduce(summed):
            return
        weight, offset = _weight_and_offset(given["weight"])
        if residual is not None and residual.meta["val"].dim() != 2:
            return
        if _is_quantised_otherwise(norm) or not self._serves(summed, residual, weight):
            return
        arguments = named_arguments(summed)["tensor"], residual, weight, given["epsilon"], offset
        if residual is None and weight < summed:
            # In the all-reduce's place, since the sum may have readers before the norm.
            fakes = norm.meta["val"], summed.meta["val"]
            fused = _insert(summed, all_reduce_rmsnorm, arguments, fakes)
            for place, node in enumerate((norm, summed)):
                node.replace_all_uses_with(_insert(summed, operator.getitem, (fused, place), fakes[place]))
        elif residual is not None and len(summed.users) == 1 and summed not in (residual, weight):
            # In the norm's place, since the residual may be computed after the all-reduce.
            norm.replace_all_uses_with(_insert(norm, all_reduce_rmsnorm, arguments, norm.meta["val"]))
        else:
            return
        graph.erase_node(norm)
        graph.erase_node(summed)

    def __call__(self, graph: fx.Graph) -> None:
        for norm in [node for node in graph.nodes if node.target in _NORMS]:
            self._fuse(graph, norm)
        self._quantising.apply(graph)


class SymmcommPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        if (keeps_fusion(config) or self.pass_config.fuse_allreduce_rms) and (
            adapter := tensor_parallel_adapter()
        ):
            earlier = [
                place for place, each in enumerate(self.passes) if type(each).__name__ in _EARLIER_PASSES
            ]
            self.passes.insert(max(earlier, default=-1) + 1, FusionPass(adapter, config))
