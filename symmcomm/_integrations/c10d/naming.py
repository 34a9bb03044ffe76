"""Has a stock group give our backend's name. Its C++ half calls every backend but PyTorch's own "custom"."""

import functools
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world
from torch.nn.parallel import DistributedDataParallel

from . import NAME

_stock_name = dist.ProcessGroup.name
_stock_logging_data = DistributedDataParallel._get_ddp_logging_data


def _is_ours(group: dist.ProcessGroup) -> bool:
    return group in _world.pg_map and _world.pg_map[group][0] == NAME


@functools.wraps(_stock_name)
def _name(group: dist.ProcessGroup) -> str:
    return NAME if _is_ours(group) else _stock_name(group)


@functools.wraps(_stock_logging_data)
def _logging_data(model: DistributedDataParallel) -> Any:
    return _stock_logging_data(model) | ({"backend_name": NAME} if _is_ours(model.process_group) else {})


def restore_name() -> None:
    dist.ProcessGroup.name = _name  # type: ignore[assignment]
    DistributedDataParallel._get_ddp_logging_data = _logging_data  # type: ignore[method-assign]
