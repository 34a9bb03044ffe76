"""What a plugin needs to know about the server that loads it. Importing it costs next to nothing."""

import inspect
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from ..._base.environment import is_set


@dataclass(frozen=True)
class Host:
    package: str
    series: str  # the releases whose internals the plugin was tested against

    @property
    def opted_in(self) -> bool:
        return is_set(f"SYMMCOMM_{self.package.upper()}")

    @property
    def log(self) -> logging.Logger:
        """Below the server's logger, since vLLM gives no other one a handler."""
        return logging.getLogger(f"{self.package}.symmcomm")

    def say_inactive(self, reason: object) -> None:
        self.log.warning("symmcomm is inactive: %s", reason)

    def unknown_version(self) -> str | None:
        try:
            version = metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return f"{self.package} is not an installed package, so its version is unknown"
        if version.startswith(f"{self.series}."):
            return None
        return f"it knows {self.package} {self.series}.x, and this is {version}"


VLLM = Host("vllm", "0.35")
SGLANG = Host("sglang", "1.0")


def unknown_gpus() -> str | None:
    import torch  # the server has imported it already

    return None if torch.version.cuda else "it needs NVIDIA GPUs, and this PyTorch is not built for CUDA"


def changed_hook(hooks: Mapping[str, Sequence[str]]) -> str | None:
    """Names the first of these functions that is gone, or lacks a parameter that the plugin relies on."""
    for name, parameters in hooks.items():
        try:
            present = inspect.signature(pkgutil.resolve_name(name)).parameters
        except Exception as error:  # importing a server's module can raise anything
            return f"the hook {name} cannot be loaded ({type(error).__name__}: {error})"
        if missing := [parameter for parameter in parameters if parameter not in present]:
            return f"the hook {name} has changed: it has no parameter {missing[0]!r}"
    return None
