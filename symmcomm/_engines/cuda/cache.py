"""The disk cache of compiled kernels: NAME.cubin, with NAME.ptx and NAME.json beside it."""

import fcntl
import functools
import hashlib
import importlib.metadata
import json
import os
from dataclasses import dataclass
from pathlib import Path

from ..._environment import cache_dir, log, scratch_dir
from . import compiler
from .compiler import Variant


@dataclass(frozen=True)
class CachedKernel:
    cubin: Path
    shared_bytes: int


@functools.cache
def _toolchain(language: str) -> bytes:
    """A digest of all that decides a kernel's code, apart from its variant."""
    if language == "cuda":
        from cuda.bindings import nvrtc

        version = str(nvrtc.nvrtcVersion()[1:])
    else:
        version = _triton_version()
    sources = [path for path in sorted((compiler.SOURCES / language).iterdir()) if path.is_file()]
    digest = hashlib.sha256(version.encode())
    for path in (*sources, compiler.SOURCES / "layout.py", Path(compiler.__file__)):
        digest.update(path.read_bytes())
    return digest.digest()


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")  # far cheaper than the import
    except importlib.metadata.PackageNotFoundError:  # nightly builds go by other names
        import triton

        return str(triton.__version__)


def _read(stem: Path) -> CachedKernel | None:
    cubin = stem.with_suffix(".cubin")
    try:
        entry = json.loads(stem.with_suffix(".json").read_bytes())
        intact = entry["sha256"] == hashlib.sha256(cubin.read_bytes()).hexdigest()
        return CachedKernel(cubin, entry["shared_bytes"]) if intact else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build(stem: Path, variant: Variant, arch: int) -> CachedKernel:
    stem.parent.mkdir(parents=True, exist_ok=True)
    # Ranks that start together queue here, and all but the first find the kernel built.
    with open(stem.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if kernel := _read(stem):
            return kernel
        log.info("compiling %s for sm_%d", variant, arch)
        binary = compiler.compile_kernel(variant, arch)
        entry = {"sha256": hashlib.sha256(binary.cubin).hexdigest(), "shared_bytes": binary.shared_bytes}
        files = {".ptx": binary.ptx.encode(), ".cubin": binary.cubin, ".json": json.dumps(entry).encode()}
        for suffix, content in files.items():
            partial = stem.with_suffix(".partial")
            partial.write_bytes(content)
            os.replace(partial, stem.with_suffix(suffix))
        return CachedKernel(stem.with_suffix(".cubin"), binary.shared_bytes)


def cached_kernel(variant: Variant, arch: int) -> CachedKernel:
    """Returns the kernel from the cache, compiling it first if it is missing or damaged."""
    key = hashlib.sha256(_toolchain(variant.language) + repr(variant).encode()).hexdigest()[:16]
    name = f"{variant}-sm_{arch}-{key}"
    stem = cache_dir() / "kernels" / name
    try:
        return _read(stem) or _build(stem, variant, arch)
    except OSError:
        return _build(Path(scratch_dir().name, name), variant, arch)
