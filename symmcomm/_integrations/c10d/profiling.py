"""Shows the backend's calls in a profile under the names that PyTorch's own backends use."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.profiler import record_function

from ..._api.internal import Work, followed_by
from . import NAME


def profiled(collective: str, on_cpu: bool, issue: Callable[[], Any]) -> Any:
    """An asynchronous CPU call's event lasts until the call has ended, and counts as asynchronous."""
    with record_function(f"{NAME}:{collective}") as record:
        work = issue()
        if not on_cpu or type(work) is not Work:
            return work
        ended: torch.futures.Future[None] = torch.futures.Future()
        record._call_end_callbacks_on_future(ended)
    return followed_by(work, lambda: ended.set_result(None))
