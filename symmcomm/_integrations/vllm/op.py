"""The ops that stand for an all-reduce and RMSNorm, fused, in vLLM's compiled graphs."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import direct_register_custom_op

from ..servers.adapter import Adapter
from ..servers.norm import Norm

_library = torch.library.Library("symmcomm_vllm", "FRAGMENT")
_FP8 = torch.float8_e4m3fn


def tensor_parallel_communicator() -> Any:
    return get_tp_group().device_communicator


def tensor_parallel_adapter() -> Adapter | None:
    return getattr(tensor_parallel_communicator(), "adapter", None)


def _run(tensor: torch.Tensor, norm: Norm) -> tuple[torch.Tensor, torch.Tensor]:
    adapter = tensor_parallel_adapter()
    return (adapter and adapter.all_reduce_norm(tensor, norm)) or norm.after(
        get_tp_group().all_reduce(tensor)
    )


def _norm(
    tensor: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float, offset: float
) -> tuple[torch.Tensor, torch.Tensor]:
    return _run(tensor, Norm(residual, weight, eps, offset))


def _fake_norm(tensor: torch.Tensor, *others: object) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor.new_empty(tensor.shape), tensor.new_empty(tensor.shape)


def _norm_fp8(
    tensor: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    scale: torch.Tensor,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _run(tensor, Norm(residual, weight, eps, offset, scale))


def _fake_norm_fp8(tensor: torch.Tensor, *others: object) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor.new_empty(tensor.shape, dtype=_FP8), tensor.new_empty(tensor.shape)


direct_register_custom_op(
    op_name="all_reduce_rmsnorm", op_func=_norm, fake_impl=_fake_norm, target_lib=_library
)
direct_register_custom_op(
    op_name="all_reduce_rmsnorm_fp8", op_func=_norm_fp8, fake_impl=_fake_norm_fp8, target_lib=_library
)
all_reduce_rmsnorm = torch.ops.symmcomm_vllm.all_reduce_rmsnorm.default
all_reduce_rmsnorm_fp8 = torch.ops.symmcomm_vllm.all_reduce_rmsnorm_fp8.default
