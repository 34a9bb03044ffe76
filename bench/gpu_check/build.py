"""Builds the C extension in place with the compiler alone, unless it is newer than its sources."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

from .runner import ROOT


def declaration() -> Any:
    """What setup.py declares. setuptools may be missing, so two stand-ins take its arguments."""
    declared: dict[str, Any] = {}
    setuptools: Any = types.ModuleType("setuptools")
    setuptools.setup = declared.update
    setuptools.Extension = lambda name, **fields: types.SimpleNamespace(name=name, **fields)
    sys.modules["setuptools"] = setuptools
    runpy.run_path("setup.py")
    return declared["ext_modules"][0]


def main() -> None:
    os.chdir(ROOT)
    link = Path("symmcomm/kernels")
    if not os.path.lexists(link):  # some ways of copying a checkout drop links
        link.symlink_to("../kernels")
    extension = declaration()
    target = Path(extension.name.replace(".", "/") + sysconfig.get_config_var("EXT_SUFFIX"))
    newest = max(map(os.path.getmtime, [*extension.sources, *extension.depends, "setup.py"]))
    if target.exists() and target.stat().st_mtime >= newest:
        return
    compiler = shlex.split(os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), ""))
    headers = Path(sysconfig.get_path("include"))
    if not compiler or not (headers / "Python.h").exists():
        sys.exit(f"building {target} needs a C compiler, and Python.h in {headers}")
    partial = target.with_name(f"{os.getpid()}.{target.name}")
    command = [*compiler, "-shared", "-fPIC", "-fwrapv", "-DNDEBUG", *extension.extra_compile_args]
    command += [f"-I{folder}" for folder in (headers, *extension.include_dirs)]
    command += [f"-D{name}={value}" for name, value in extension.define_macros]
    command += [*extension.sources, *(f"-l{library}" for library in extension.libraries), "-o", str(partial)]
    if subprocess.run(command).returncode:
        sys.exit(f"{compiler[0]} could not build {target}")
    partial.replace(target)
    print(f"built {target}")


if __name__ == "__main__":
    main()
