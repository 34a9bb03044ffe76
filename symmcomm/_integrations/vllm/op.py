"""The op that stands for a fused all-reduce and RMSNorm in vLLM's compiled graphs."""

import torch
from vllm import ir
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import direct_register_custom_op

from ..servers.adapter import Adapter

_library = torch.library.Library("symmcomm_vllm", "FRAGMENT")


def tensor_parallel_adapter() -> Adapter | None:
    return getattr(get_tp_group().device_communicator, "adapter", None)


def _run(
    tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    adapter = tensor_parallel_adapter()
    if adapter and (fused := adapter.all_reduce_rmsnorm(tensor, residual, weight, eps)):
        return fused
    normed, added = ir.ops.fused_add_rms_norm(get_tp_group().all_reduce(tensor), residual, weight, eps)
    return normed.contiguous(), added.contiguous()


def _fake(
    tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor.new_empty(tensor.shape), tensor.new_empty(tensor.shape)


direct_register_custom_op(op_name="all_reduce_rmsnorm", op_func=_run, fake_impl=_fake, target_lib=_library)
all_reduce_rmsnorm = torch.ops.symmcomm_vllm.all_reduce_rmsnorm.default
