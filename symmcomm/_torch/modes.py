"""PyTorch's ambient state: whether anything traces a call, and how to work with all of it switched off."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

T = TypeVar("T")


def _keys(*names: Any) -> Any:
    first, *others = (torch._C._dispatch_key_parse(name) for name in names)
    return functools.reduce(torch._C.DispatchKeySet.add, others, torch._C.DispatchKeySet(first))


# One of these is on while a dispatch mode (so make_fx too), a tracer or a torch.func transform is at work.
TRACING = _keys("Python", "Tracer", "FuncTorchDynamicLayerFrontMode", "Functionalize", "PreDispatch")
_AMBIENT = TRACING | _keys(
    "PythonTLSSnapshot", "FuncTorchDynamicLayerBackMode", "AutocastCUDA", "AutocastCPU"
)
PROFILER_FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
is_profiling = functools.partial(dict.get, *PROFILER_FLAG)


def is_tracing() -> bool:
    """Returns whether a tracer, a transform or a dispatch mode is active on this thread."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & TRACING.raw_repr())


def _run_untraced(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        if is_tracing():
            if state := getattr(torch._C, "_get_tracing_state", bool)():  # later releases have no jit.trace
                stack.callback(set_state := vars(torch._C)["_set_tracing_state"], state)
                set_state(None)
            included = torch._C._dispatch_tls_local_include_set() - _AMBIENT
            excluded = torch._C._dispatch_tls_local_exclude_set()
            stack.enter_context(torch._C._ForceDispatchKeyGuard(included, excluded))
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_AMBIENT))
        return function(*args, **kwargs)


@torch._disable_dynamo
def outside_the_graph(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `function` out of Dynamo's sight, which breaks a graph that is being compiled."""
    return function(*args, **kwargs)


def untraced(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `function` with no tracer, transform, autocast or default device, and out of Dynamo's sight."""
    if "torch._dynamo" in sys.modules:  # turning it off would import it, which takes seconds
        return outside_the_graph(_run_untraced, function, *args, **kwargs)
    return _run_untraced(function, *args, **kwargs)


def hidden_from_dynamo(kind: type[T]) -> type[T]:
    """Keeps Dynamo from compiling methods that C++ calls. Unlike `untraced`, it adds nothing to a call."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for member in vars(kind).values():
            if code := getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None):
                frames.set_code_exec_strategy(code, skip)
    return kind


def constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Does what `torch.compiler.assume_constant_result` does, without seconds of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def keep_in_order(library: torch.library.Library, op: str) -> None:
    """Gives an op an ordered effect, so that a compiler neither drops nor reorders it."""
    library._register_effectful_op(op, torch._library.effects.EffectType.ORDERED)


def profiler_event(name: str, tensors: list[Any]) -> contextlib.AbstractContextManager[object]:
    """Makes an event that shows the tensors' shapes, which `record_function` cannot."""
    return torch._C._profiler._RecordFunctionFast(name, tensors)


def end_event_with(event: torch.autograd.profiler.record_function, future: torch.futures.Future[Any]) -> None:
    event._call_end_callbacks_on_future(future)
