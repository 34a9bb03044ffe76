"""The one communicator per process group and device that the function, the layers and the backend share."""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from ._communicator import Communicator
from ._options import check_device, resolve_group

communicators: dict[tuple[Any, torch.device], Communicator] = {}
latest: dict[Any, Communicator] = {}  # by group: the one that `symmcomm.all_reduce` tries first
_lock = threading.Lock()


def check_not_capturing(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a group's first collective sets its communicator up, which cannot happen during CUDA graph"
            " capture: make the same call once on every rank before capturing"
        )


def get_communicator(
    group: dist.ProcessGroup | None = None, device: torch.device | str | int | None = None
) -> Communicator:
    """The communicator behind `symmcomm.all_reduce`, `symmcomm.nn` and the `symmcomm` backend.

    Use it for `stats()`, `check()` and `plan()`, or for calls of your own; do not close it. If the group
    has not used this device yet, this builds the communicator, and every rank must take part.
    `group` and `device` default as for `Communicator`.
    """
    key = resolve_group(group), check_device(device)
    if key not in communicators:
        with _lock:
            latest.clear()
            for destroyed in [other for other in communicators if other[0] not in _world.pg_map]:
                communicators.pop(destroyed).close()
        check_not_capturing(key[1])
        # A group of our own backend has one already.
        communicators[key] = getattr(key[0], "_communicator_on", lambda _: Communicator(*key))(key[1])
    return communicators[key]
