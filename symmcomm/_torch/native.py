"""Lets C read PyTorch's tensors, options and tracing state, once a test has shown that it reads them right.

If the test fails, C declines every call, and Python makes them all, more slowly.
"""

import functools
import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _C
from .._base.environment import log
from . import modes

_OPS = ("sum", "avg", "max", "min", "product", "band", "bor", "bxor")
_UNSET = timedelta(milliseconds=-1)

# A call's op and algorithm, whether it is asynchronous, and its own timeout in seconds.
Options = tuple[tuple[Any, ...], bool, float | None]


def _bind_and_test() -> None:
    whole = torch.zeros(4, 6, dtype=torch.complex64, device="cpu")
    rows = whole[1:3]
    state = modes.TRACING.raw_repr(), *modes.PROFILER_FLAG
    _C.bind_torch(whole, whole._cdata, torch.nn.Parameter, torch.empty_like, *state)
    answers = [_C.read_tensor(each) for each in (rows, whole.T, whole.conj(), torch._neg_view(whole))]
    if answers != [(rows.dtype, rows.data_ptr(), rows.nbytes, 6, -1), None, None, None]:
        raise RuntimeError("C misreads its tensors")
    with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize):
        sees_tracing = _C.is_tracing()
    if _C.is_tracing() or not sees_tracing:
        raise RuntimeError("C misreads its tracing state")


def _bind() -> bool:
    try:
        modes.untraced(_bind_and_test)
    except (AttributeError, RuntimeError, TypeError) as error:
        _C.bind_torch()
        log.warning("calls take a slower path through Python on torch %s, since %s", torch.__version__, error)
        return False
    return True


def _learn_options() -> tuple[Options | None, ...]:
    """Returns an all-reduce's options by their digests, with None for the ops that no kernel has.

    It is empty if C cannot read them.
    """

    def digest(op: str, asynchronous: bool, timeout: timedelta = _UNSET) -> int:
        options = dist.AllreduceOptions()
        options.reduceOp, options.asyncOp = getattr(dist.ReduceOp, op.upper()), asynchronous
        options.timeout = timeout
        return _C.digest_options(options)

    # The test itself follows a pointer, so it runs only on releases that are known to have one there.
    if not (IS_BOUND and "2.14" <= torch.__version__ < "2.17"):
        return ()
    found = {digest(*each): each for each in itertools.product(_OPS, (False, True))}
    understood = sorted(found) == list(range(2 * len(_OPS))) and digest("sum", False, timedelta(1)) == -1
    in_order = [found[number] for number in sorted(found) if understood]
    return tuple(((op, "auto"), flag, None) if op in _OPS[:4] else None for op, flag in in_order)


def _ask_options(options: Any) -> Options:
    seconds = options.timeout.total_seconds()
    return (getattr(options, "reduceOp", "sum"), "auto"), options.asyncOp, seconds if seconds > 0 else None


IS_BOUND = _bind()
is_tracing: Callable[[], bool] = _C.is_tracing if IS_BOUND else modes.is_tracing
KNOWN_OPTIONS = _learn_options()
# Asking costs more than a small call. So C reads an all-reduce's options from memory.
read_options: Callable[[Any], Options] = functools.partial(
    _C.look_up_options, dist.AllreduceOptions, KNOWN_OPTIONS, _ask_options
)
