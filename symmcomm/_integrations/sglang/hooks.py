"""What runs around SGLang's own functions, and our stand-in for its custom all-reduce."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group
from sglang.srt.runtime_context import get_disagg, get_parallel

from ..servers.adapter import Adapter, check_all, connect
from ..servers.host import SGLANG


class SymmcommAllReduce:
    """What SGLang expects of a group's `ca_comm`."""

    disabled = False

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.max_size = adapter, adapter.max_bytes
        self.should_custom_ar = adapter.serves
        self.custom_all_reduce = adapter.all_reduce
        self.fused_allreduce_rmsnorm = adapter.all_reduce_rmsnorm
        # A group that is destroyed only drops this object.
        self.close = weakref.finalize(self, adapter.close)

    def capture(self) -> contextlib.AbstractContextManager[None]:
        """Our kernels stage their input, so a graph has no buffers to register."""
        return contextlib.nullcontext()


def _objection() -> str | None:
    try:
        stages, role = get_parallel().pp_size, get_disagg().disaggregation_mode
    except Exception as error:  # SGLang would only log it, and this rank would miss the vote
        return f"SGLang's configuration cannot be read ({type(error).__name__}: {error})"
    if stages > 1:
        return "with pipeline parallelism, the last stage could sample from a failed stage's output"
    if role == "prefill":
        return "a disaggregated prefill server could send a failed step's cache to the decode server"
    return None


def dispatch(
    original: Callable[..., Any], group: dist.ProcessGroup, device: torch.device, **more: Any
) -> Any:
    """Returns what builds the group's `ca_comm`: ours, or SGLang's own if the ranks agree against ours."""
    if adapter := connect(SGLANG, group, device, _objection()):
        return lambda *args, **kwargs: SymmcommAllReduce(adapter)
    return original(group=group, device=device, **more)


def note_switch(enable: bool, *args: Any, **kwargs: Any) -> None:
    """With the custom all-reduce off, SGLang never reaches `dispatch`."""
    if not enable:
        SGLANG.say_inactive("SGLang's custom all-reduce is off, as with --disable-custom-all-reduce")


def fuse(original: Callable[..., Any], *args: Any, **given: Any) -> Any:
    # SGLang's norms name every argument. Dynamo cannot trace our call, so compiled code keeps SGLang's op.
    if not (args or torch.compiler.is_compiling()) and given.keys() >= {"eps", "use_attn_tp_group"}:
        ours = resolve_fusion_group(use_attn_tp_group=given["use_attn_tp_group"])[-1].ca_comm
        if isinstance(ours, SymmcommAllReduce) and (
            fused := ours.fused_allreduce_rmsnorm(
                given["input_tensor"], given["residual"], given["weight"], given["eps"]
            )
        ):
            return fused
    return original(*args, **given)


def check_before_output(*args: Any, **kwargs: Any) -> None:
    """Every token leaves through here, after its step. A replayed graph runs no Python that could raise."""
    check_all()
