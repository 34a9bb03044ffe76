"""vLLM's entry point. vLLM imports it in every process, wanted or not, so it imports next to nothing."""

import functools

from ..servers.host import VLLM, changed_hook, unknown_gpus

_PLATFORM = "vllm.platforms.cuda:CudaPlatform"
# Most of vLLM cannot be imported until the platform is chosen, so the platform checks the other hooks.
_HOOKS = {
    f"{_PLATFORM}.check_and_update_config": ["vllm_config"],
    f"{_PLATFORM}.get_device_communicator_cls": [],
    f"{_PLATFORM}.get_pass_manager_cls": [],
}


@functools.cache  # vLLM asks twice
def platform() -> str | None:
    """The name of our platform class, or None to leave the choice to vLLM."""
    if not VLLM.opted_in:
        return None
    if reason := VLLM.unknown_version() or changed_hook(_HOOKS) or unknown_gpus():
        VLLM.say_inactive(reason)
        return None
    return f"{__package__}.platform.SymmcommPlatform"
