"""Fast, bit-exact all-reduce between the GPUs, or the CPU ranks, of one machine."""

import importlib
import sys
from pkgutil import extend_path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ._base.version import __version__ as __version__

if TYPE_CHECKING:
    from ._api import Communicator, Plan, all_reduce, get_communicator
    from .errors import (
        AbortedError,
        CollectiveError,
        CollectiveTimeoutError,
        MismatchError,
        PeerLostError,
        RankState,
    )

__all__ = [
    "AbortedError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "Communicator",
    "MismatchError",
    "PeerLostError",
    "Plan",
    "RankState",
    "all_reduce",
    "get_communicator",
]

# Lets a checkout that shadows an installed copy still find the compiled extension.
__path__ = extend_path(__path__, __name__)

_HOMES = dict.fromkeys(__all__, ".errors") | dict.fromkeys(
    ("Communicator", "Plan", "all_reduce", "get_communicator"), "._api"
)


class _Package(ModuleType):
    """Loads public names on first use, so that `symmcomm --help` and idle plugins do not import torch."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `symmcomm.all_reduce` must not hide the function of that name.
        if name == "all_reduce" and isinstance(value, ModuleType):
            value = value.all_reduce
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


def __getattr__(name: str) -> Any:
    if name in ("errors", "nn"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


sys.modules[__name__].__class__ = _Package
