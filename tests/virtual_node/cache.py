"""Build products on disk, named by what they were made from. Many processes may ask at once."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent


def directory() -> Path:
    # Not under the home folder, which some tests make read-only.
    default = Path(tempfile.gettempdir()) / f"virtual-node-{os.getuid()}"
    path = Path(os.environ.get("VIRTUAL_NODE_CACHE", default))
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user; set VIRTUAL_NODE_CACHE to a folder of yours")
    return path


def digest(parts: Iterable[Path | str]) -> str:
    """A hash of some texts and of some files' contents."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.read_bytes() if isinstance(part, Path) else part.encode())
        state.update(b"\0")
    return state.hexdigest()[:24]


def build_once(target: Path, build: Callable[[Path], None]) -> Path:
    """Unless `target` exists, have `build` write a file and move it there."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name(f"{target.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                # A compiler can outlive a killed rank, so no two builders share a file.
                partial = target.with_name(f"{target.name}.{os.getpid()}")
                build(partial)
                partial.replace(target)
    return target


def run_compiler(*command: str | Path, source: str | None = None) -> None:
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed while building the virtual node:\n{done.stderr[-4000:]}")
