"""Compiles the engine, or an edited copy of it, apart from the Python extension."""

import runpy
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"
SOURCES = sorted((KERNELS / "cpu").glob("*.c"))

layout = SimpleNamespace(**runpy.run_path(str(KERNELS / "layout.py")))

FLAGS = [
    *("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-pthread", "-fPIC"),
    f"-I{KERNELS / 'cpu'}",
    *(f"-D{name}={value}" for name, value in layout.macros().items()),
]


def compile_objects(folder: Path, sources: Iterable[Path], command: Sequence[str]) -> dict[str, Path]:
    """Returns each source's object file, by the source's name."""
    objects = {source.name: folder / f"{source.stem}.o" for source in sources}
    subprocess.run([*command, *FLAGS, "-c", *sources], cwd=folder, check=True)
    return objects


def link(output: Path, objects: Iterable[Path], command: Sequence[str]) -> Path:
    subprocess.run([*command, "-pthread", *objects, "-lm", "-o", output], check=True)
    return output
