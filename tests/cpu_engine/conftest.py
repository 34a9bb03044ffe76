import ctypes
from pathlib import Path

import pytest

from .build import SOURCES, compile_objects, link
from .ranks import load


@pytest.fixture(scope="session")
def objects(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    """The engine, optimised as the extension is."""
    return compile_objects(tmp_path_factory.mktemp("engine"), SOURCES, ["gcc", "-O3"])


@pytest.fixture(scope="session")
def library(objects: dict[str, Path], tmp_path_factory: pytest.TempPathFactory) -> ctypes.CDLL:
    return load(link(tmp_path_factory.mktemp("library") / "engine.so", objects.values(), ["gcc", "-shared"]))
