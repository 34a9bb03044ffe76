"""vLLM's CUDA or CPU platform, with our communicator, worker and compiler pass in place of its own."""

import functools
import pkgutil
import zlib
from pathlib import Path
from typing import Any

from ... import __version__
from ..servers.host import VLLM, changed_hook, wants_exact
from .plugin import cpu_platform, stock_platform

_Stock: Any = pkgutil.resolve_name(stock_platform())
STOCK_COMMUNICATOR: str = _Stock.get_device_communicator_cls()
STOCK_WORKER = "vllm.v1.worker.cpu_worker.CPUWorker" if cpu_platform() else "vllm.v1.worker.gpu_worker.Worker"
FLASHINFER = "vllm.distributed.device_communicators.flashinfer_all_reduce"
_KEEPS_FUSION = "symmcomm_fuses"  # a key of `additional_config`
_WORKER = f"{__package__}.worker.CheckedWorker"
_COMMUNICATOR = "cpu.SymmcommCpuCommunicator" if cpu_platform() else "communicator.SymmcommCommunicator"

# Checked where the configuration is made, which is a process that must not import the GPU worker.
_CONFIG_HOOKS = {
    "vllm.sequence:IntermediateTensors": [],
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output": [],
    "vllm.utils.torch_utils:direct_register_custom_op": ["op_name", "op_func", "fake_impl", "target_lib"],
}
_WORKER_HOOKS = {
    f"{STOCK_WORKER}.execute_model": [],
    f"{STOCK_WORKER}.sample_tokens": [],
    STOCK_COMMUNICATOR: ["cpu_group", "device", "unique_name"],
    f"{STOCK_COMMUNICATOR}.destroy": [],
}
_EXACT_HOOKS = {f"{FLASHINFER}:_resolve_fi_ar_backend": ["group"]}
_COLLECTIVES = {
    "all_reduce": ["input_"],
    "all_gather": ["input_", "dim"],
    "reduce_scatter": ["input_", "dim"],
}
# A build or a release that lacks one of these does not call it either.
_FURTHER_METHODS = {
    "all_gatherv": ["input_", "dim", "sizes"],
    "custom_all_gather": ["input_"],
    "custom_reduce_scatter": ["input_"],
    "get_symmetric_memory_buffer": ["role", "shape", "dtype", "device"],
    "reduce_scatterv": ["input_", "dim", "sizes"],
    "reduce_scatterv_into_output": ["input_", "output", "dim", "sizes"],
}
_COMPILER_HOOKS = {
    "vllm.compilation.passes.pass_manager:PostGradPassManager.configure": ["config"],
    "vllm.compilation.passes.inductor_pass:get_pass_context": [],
    "vllm.compilation.passes.fusion.matcher_utils:MatcherQuantFP8": ["quant_key"],
    "vllm.compilation.passes.fusion.rms_quant_fusion:QUANT_OPS.get": [],
    "vllm.ir.ops:fused_add_rms_norm": [],
    "vllm.ir.ops:rms_norm": [],
}
_LAYERS = "vllm.model_executor.layers.layernorm"
_EAGER_HOOKS = {
    f"{_LAYERS}:RMSNorm.forward_cuda": ["x", "residual"],
    f"{_LAYERS}:GemmaRMSNorm.forward_cuda": ["x", "residual"],
    "vllm.model_executor.custom_op:CustomOp.register_oot": ["_decorated_op_cls", "name"],
    "vllm.model_executor.custom_op:maybe_get_oot_by_class": ["class_type"],
    "vllm.forward_context:get_forward_context": [],
    "vllm.forward_context:is_forward_context_available": [],
}

_say_inactive_once = functools.cache(VLLM.say_inactive)


def is_invariant() -> bool:
    from vllm import envs

    return bool(envs.VLLM_BATCH_INVARIANT)


def _is_exact() -> bool:
    return wants_exact() or is_invariant()


def keeps_fusion(config: Any) -> bool:
    """Returns whether batch invariance alone has turned vLLM's fused norm off."""
    return isinstance(config.additional_config, dict) and _KEEPS_FUSION in config.additional_config


def fuses_eagerly(config: Any) -> bool:
    """Returns whether the fused norm is to be kept in a model that vLLM will not compile.

    To compile it would slow the invariant matmuls: a compiled graph fixes their tiles for all batches.
    """
    # Overlapped batches take turns at each all-reduce, so none can be put off.
    if not keeps_fusion(config) or config.compilation_config.mode or config.parallel_config.use_ubatching:
        return False
    if reason := changed_hook(_EAGER_HOOKS, only=True):
        VLLM.log.warning("symmcomm leaves an uncompiled model's RMSNorm to vLLM: %s", reason)
    return not reason


def revision() -> str:
    """Names the code that decides what a compiled graph holds of ours."""
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("fusion.py", "op.py"))
    return f"{__version__}+{zlib.crc32(sources):08x}"


def groups(parallel: Any) -> set[str]:
    """Returns the kinds of group that get the kernels."""
    kinds = {"tp"} if parallel.tensor_parallel_size > 1 else set()
    # Experts may be spread by all-gather and reduce-scatter. Overlapped batches would call at the same time,
    # and a server that tolerates faults outlives a peer, as a communicator does not.
    if (
        parallel.data_parallel_size > 1
        and parallel.is_moe_model
        and parallel.all2all_backend in ("naive", "allgather_reducescatter")
        and not (parallel.enable_dbo or getattr(parallel, "enable_fault_tolerance", False))
    ):
        kinds |= {"dp", "ep"} if kinds else {"dp"}
    return kinds


def _obstacle(config: Any) -> str | None:
    parallel = config.parallel_config
    if wants_exact() and getattr(config.kernel_config, "monokernel", False):
        return "--monokernel sums inside the model's own kernels"
    if parallel.enable_elastic_ep:
        return "elastic expert parallelism accepts only vLLM's own communicator"
    if "CUDACheckpointExecutor" in str(parallel.distributed_executor_backend):
        return "the CUDA checkpoint executor accepts only vLLM's own worker"
    if parallel.worker_cls not in (STOCK_WORKER, _WORKER):
        return f"the worker class {parallel.worker_cls} would not check for a failed rank"
    return changed_hook(_CONFIG_HOOKS)


def _changed_worker_hook() -> str | None:
    exact = _EXACT_HOOKS if _is_exact() and not cpu_platform() else {}
    if reason := changed_hook({**_WORKER_HOOKS, **exact}):
        return reason
    stock = pkgutil.resolve_name(STOCK_COMMUNICATOR)
    methods = _COLLECTIVES | {name: each for name, each in _FURTHER_METHODS.items() if hasattr(stock, name)}
    return changed_hook({f"{STOCK_COMMUNICATOR}.{name}": each for name, each in methods.items()}, only=True)


def _adopt(config: Any) -> str | None:
    """Has this configuration use the plugin, or says why it cannot."""
    parallel = config.parallel_config
    if not groups(parallel):
        return None
    if reason := _obstacle(config):
        return reason
    if isinstance(config.additional_config, dict):
        # Part of the compile cache's key: a graph that holds our op must not load without the plugin,
        # nor one that holds FlashInfer's where sums must be exact.
        config.additional_config["symmcomm"] = f"{revision()}, exact" if _is_exact() else revision()
    if wants_exact():  # some models call it themselves
        parallel.disable_custom_all_reduce = True
    parallel.worker_cls = _WORKER
    return None


def current_config() -> Any:
    from vllm.config import get_current_vllm_config_or_none  # it needs the platform to exist

    return get_current_vllm_config_or_none()


class SymmcommPlatform(_Stock):
    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """Notes that the fused norm is wanted, before batch invariance turns vLLM's switch for it off.

        The switch stays off, or a server whose plugin proves inactive would fuse with FlashInfer.
        """
        super().apply_config_platform_defaults(vllm_config)
        if (
            is_invariant()
            and not cpu_platform()
            and vllm_config.optimization_level >= 2
            and vllm_config.compilation_config.pass_config.fuse_allreduce_rms is not False
            and isinstance(vllm_config.additional_config, dict)
        ):
            vllm_config.additional_config[_KEEPS_FUSION] = True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        try:
            reason = _adopt(vllm_config)
        except AttributeError as error:
            reason = f"vLLM's configuration has changed ({error})"
        if reason:
            _say_inactive_once(reason)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        config = current_config()
        if config is None:
            _say_inactive_once("this group is being built outside a vLLM worker")
        elif config.parallel_config.worker_cls == _WORKER:
            if not (reason := _changed_worker_hook()):
                return f"{__package__}.{_COMMUNICATOR}"
            _say_inactive_once(reason)
        return STOCK_COMMUNICATOR

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        if not cpu_platform():
            if not (reason := changed_hook(_COMPILER_HOOKS)):
                return f"{__package__}.fusion.SymmcommPassManager"
            VLLM.log.warning("symmcomm leaves the fused RMSNorm to vLLM: %s", reason)
        return super().get_pass_manager_cls()
