"""SGLang's entry point. SGLang imports it in every process, wanted or not, so it imports next to nothing."""

from ..servers.host import SGLANG, changed_hook, unknown_gpus

_REGISTER = "sglang.srt.plugins.hook_registry.HookRegistry.register"
_DISPATCH = "sglang.srt.distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce"
_SWITCH = "sglang.srt.distributed.parallel_state.set_custom_all_reduce"
_FUSION = "sglang.srt.layers.flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm"
_OUTPUT = "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output"
_HOOKS = {
    _REGISTER: ["target", "hook", "hook_type"],
    _DISPATCH: ["group", "device"],
    _SWITCH: ["enable"],
    _FUSION: ["input_tensor", "residual", "weight", "eps", "use_attn_tp_group"],
    _OUTPUT: [],
    "sglang.srt.layers.flashinfer_comm_fusion.resolve_fusion_group": ["use_attn_tp_group"],
    "sglang.srt.runtime_context.get_disagg": [],
    "sglang.srt.runtime_context.get_parallel": [],
}


def register() -> None:
    """Registers every hook or none: the kernels must not run without the check before each output."""
    if not SGLANG.opted_in:
        return
    if reason := SGLANG.unknown_version() or changed_hook(_HOOKS) or unknown_gpus():
        SGLANG.say_inactive(reason)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from . import hooks

    HookRegistry.register(_DISPATCH, hooks.dispatch, HookType.AROUND)
    HookRegistry.register(_SWITCH, hooks.note_switch, HookType.BEFORE)
    HookRegistry.register(_FUSION, hooks.fuse, HookType.AROUND)
    HookRegistry.register(_OUTPUT, hooks.check_before_output, HookType.BEFORE)
