"""Runs as each Python process on the node starts. It waits for `import torch`, and costs nothing before."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install_ops() -> None:
    # Under a name of its own: the program may have another package called `tests`, or none.
    spec = importlib.util.spec_from_file_location("_virtual_node", f"{os.path.dirname(_HERE)}/__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("_virtual_node.torch_ops").install()


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _install_ops()


class _TorchFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.origin:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


def _run_shadowed() -> None:
    """Python runs only the first `sitecustomize` on its path, and the system may have one too."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _TorchFinder)
_run_shadowed()
