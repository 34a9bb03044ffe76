"""Reads an all-reduce's options from their memory.

Through their attributes, that costs more than the call.
"""

import itertools
from datetime import timedelta

import torch.distributed as dist

from ..._api.internal import KERNEL_OPS, digest_options

_OPS = ("sum", "avg", "max", "min", "product", "band", "bor", "bxor")


def _digest(op: str, asynchronous: bool, timeout: timedelta | None = None) -> int:
    options = dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = getattr(dist.ReduceOp, op.upper()), asynchronous
    options.timeout = timeout or options.timeout
    return digest_options(options)


def _learn() -> dict[int, tuple[str, bool]]:
    """Nothing, if this torch lays them out in another way."""
    kinds = {_digest(*kind): kind for kind in itertools.product(_OPS, (False, True))}
    understood = (
        sorted(kinds) == list(range(2 * len(_OPS))) and _digest("sum", False, timedelta(seconds=1)) == -1
    )
    return {digest: kind for digest, kind in kinds.items() if understood and kind[0] in KERNEL_OPS}


KINDS = _learn()  # the op and `asyncOp`, by `digest_options`
