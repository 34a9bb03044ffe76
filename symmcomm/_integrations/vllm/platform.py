"""vLLM's CUDA platform, with our communicator, worker and compiler pass in place of its own."""

import functools
from typing import Any

from vllm.platforms.cuda import CudaPlatform

from ... import __version__
from ..servers.host import VLLM, changed_hook

_STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_WORKER = f"{__package__}.worker.CheckedWorker"
_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator"

# Checked where the configuration is made, which is a process that must not import the GPU worker.
_CONFIG_HOOKS = {
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output": [],
    "vllm.utils.torch_utils:direct_register_custom_op": ["op_name", "op_func", "fake_impl", "target_lib"],
}
_WORKER_HOOKS = {
    f"{_STOCK_WORKER}.execute_model": [],
    f"{_STOCK_WORKER}.sample_tokens": [],
    _COMMUNICATOR: ["cpu_group", "device", "unique_name"],
    f"{_COMMUNICATOR}.all_reduce": ["input_"],
    f"{_COMMUNICATOR}.destroy": [],
}
_COMPILER_HOOKS = {
    "vllm.compilation.passes.pass_manager:PostGradPassManager.configure": ["config"],
    "vllm.compilation.passes.inductor_pass:get_pass_context": [],
    "vllm.ir.ops:fused_add_rms_norm": [],
}

# The default tables serve this much wherever vLLM's own limit for fusion is higher.
_FUSED_BYTES = 8 << 20

_say_inactive_once = functools.cache(VLLM.say_inactive)


def _obstacle(config: Any) -> str | None:
    parallel = config.parallel_config
    if parallel.enable_elastic_ep:
        return "elastic expert parallelism accepts only vLLM's own communicator"
    if parallel.pipeline_parallel_size > 1:
        return "with pipeline parallelism, the last stage could sample from a failed stage's output"
    if "CUDACheckpointExecutor" in str(parallel.distributed_executor_backend):
        return "the CUDA checkpoint executor accepts only vLLM's own worker"
    if parallel.worker_cls not in (_STOCK_WORKER, _WORKER):
        return f"the worker class {parallel.worker_cls} would not check for a failed rank"
    return changed_hook(_CONFIG_HOOKS)


def _split_compile_range(config: Any) -> None:
    """A range of batch sizes is fused as a whole, so one must end within the sizes that we serve."""
    compilation, model = config.compilation_config, config.model_config
    if not (model and compilation.pass_config.fuse_allreduce_rms):
        return
    theirs = compilation.pass_config.flashinfer_max_size(config.parallel_config.tensor_parallel_size)
    if theirs and theirs > _FUSED_BYTES:
        tokens = _FUSED_BYTES // (model.get_hidden_size() * model.dtype.itemsize)
        compilation.compile_ranges_endpoints = [*(compilation.compile_ranges_endpoints or ()), tokens]


def _current_config() -> Any:
    from vllm.config import get_current_vllm_config_or_none  # it needs the platform to exist

    return get_current_vllm_config_or_none()


class SymmcommPlatform(CudaPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        if vllm_config.parallel_config.tensor_parallel_size == 1:
            return
        if reason := _obstacle(vllm_config):
            _say_inactive_once(reason)
            return
        vllm_config.parallel_config.worker_cls = _WORKER
        _split_compile_range(vllm_config)
        if isinstance(vllm_config.additional_config, dict):
            # Part of the compile cache's key: a graph that holds our op must not load without the plugin.
            vllm_config.additional_config["symmcomm"] = __version__

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        config = _current_config()
        if config is None:
            _say_inactive_once("this group is being built outside a vLLM worker")
        elif config.parallel_config.worker_cls == _WORKER:
            if not (reason := changed_hook(_WORKER_HOOKS)):
                return f"{__package__}.communicator.SymmcommCommunicator"
            _say_inactive_once(reason)
        return super().get_device_communicator_cls()

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        if reason := changed_hook(_COMPILER_HOOKS):
            VLLM.log.warning("symmcomm leaves the fused RMSNorm to vLLM: %s", reason)
            return super().get_pass_manager_cls()
        return f"{__package__}.fusion.SymmcommPassManager"
