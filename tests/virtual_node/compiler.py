"""PTX to a shared library that exports `vn_this_module` (executor/kernel.h)."""

import sys
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .ptx.parser import parse
from .ptx.syntax import PtxError
from .ptx.translate import translate

EXECUTOR = cache.HERE / "executor"
RUN_HOOKS = EXECUTOR / "run_hooks.h"
_EXACT = ("-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")


def kernel_directory() -> Path:
    """Its name changes whenever the same PTX could give another library."""
    sources = [Path(__file__), *sorted(cache.HERE.glob("ptx/*.py")), *sorted(EXECUTOR.glob("*.[ch]"))]
    return cache.directory() / f"kernels-{cache.digest(sources)}"


def compile_ptx(ptx: str, hooks: Path = RUN_HOOKS, flags: Sequence[str] = ()) -> Path:
    """The cached library for `ptx`, with the hooks of the given header. `flags` go to gcc."""
    key = cache.digest([ptx, *sorted(hooks.parent.glob("*.h")), hooks.name, *flags])
    return _build(ptx, kernel_directory() / f"{key}.so", hooks, flags)


def _build(ptx: str, target: Path, hooks: Path, flags: Sequence[str]) -> Path:
    def numerics(output: Path) -> None:
        options = ("-O2", "-Wall", "-Wextra", "-Werror", *_EXACT)
        cache.run_compiler("gcc", *options, "-c", EXECUTOR / "numerics.c", "-o", output)

    def library(output: Path) -> None:
        code = translate(parse(ptx)).code
        helpers = cache.build_once(target.with_name("numerics.o"), numerics)
        # Registers must live in memory to survive a suspension, so optimising gains little.
        options = ("-O0", "-pipe", "-shared", "-Werror=implicit-function-declaration", *_EXACT, *flags)
        headers = ("-I", EXECUTOR, "-include", "numerics.h", "-include", hooks)
        cache.run_compiler("gcc", *options, *headers, helpers, "-xc", "-", "-lm", "-o", output, source=code)

    return cache.build_once(target, library)


def main() -> None:
    """The stand-in driver runs this, with a PTX file and a target, when its cache has no such module."""
    source, target = map(Path, sys.argv[1:])
    try:
        _build(source.read_text(), target, RUN_HOOKS, ())
    except PtxError as error:
        sys.exit(f"virtual node: {source}: {error}")
