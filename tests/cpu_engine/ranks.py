"""Drives the engine through ctypes, with one thread per rank."""

import ctypes
import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from .build import layout

WillBlock = ctypes.CFUNCTYPE(None, c_void_p)
Interrupted = ctypes.CFUNCTYPE(c_bool, c_void_p)


class Host(ctypes.Structure):
    _fields_ = (("will_block", WillBlock), ("interrupted", Interrupted))


class Call(ctypes.Structure):
    _fields_ = (
        ("signature", c_uint64),
        ("count", c_size_t),
        *((name, c_int) for name in ("collective", "algorithm", "dtype", "op")),
    )


def make_call(count, collective="ALL_REDUCE", algorithm="ONE_SHOT", dtype="INT32", op="SUM") -> Call:
    fields = {"collective": collective, "algorithm": algorithm, "dtype": dtype, "op": op}
    codes = {field: getattr(layout, name) for field, name in fields.items()}
    signature = sum(code << getattr(layout, f"{field.upper()}_SHIFT") for field, code in codes.items())
    return Call(signature | count << layout.COUNT_SHIFT, count, **codes)


def load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, result, arguments in (
        ("sc_segment_bytes", c_size_t, (c_int, c_size_t)),
        ("sc_open", c_void_p, (c_int, c_int, c_void_p, c_size_t, c_void_p)),
        ("sc_close", None, (c_void_p,)),
        ("sc_set_timeout", None, (c_void_p, c_uint64)),
        ("sc_run", c_int, (c_void_p,) * 5),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def zeroed_words(size: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, size), np.uint64)


class Ranks:
    def __init__(self, library: ctypes.CDLL, world: int, workspace: int = 0, timeout: float = 60) -> None:
        self.library, self.world = library, world
        size = library.sc_segment_bytes(world, workspace)
        self.segments = [zeroed_words(size) for _ in range(world)]
        self.control = zeroed_words(layout.CONTROL_RECORDS + world * layout.RECORD_BYTES)
        self.records = self.control[layout.CONTROL_RECORDS // 8 :].reshape(world, -1)
        addresses = (c_void_p * world)(*(segment.ctypes.data for segment in self.segments))
        self.engines = [
            library.sc_open(rank, world, addresses, size, self.control.ctypes.data) for rank in range(world)
        ]
        for engine in self.engines:
            library.sc_set_timeout(engine, int(timeout * 1e9))

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        for engine in self.engines:
            self.library.sc_close(engine)

    def run(self, rank, call, source, target, will_block=lambda: None, interrupted=lambda: False) -> int:
        host = Host(WillBlock(lambda _: will_block()), Interrupted(lambda _: interrupted()))
        buffers = (source.ctypes.data, target.ctypes.data)
        return self.library.sc_run(self.engines[rank], ctypes.byref(call), *buffers, ctypes.byref(host))

    def each(self, work: Callable[[int], object], ranks: Iterable[int] | None = None) -> list:
        with ThreadPoolExecutor(self.world) as pool:
            return list(pool.map(work, range(self.world) if ranks is None else ranks))

    def word(self, offset: int) -> np.ndarray:
        """That word of every rank's record."""
        return self.records[:, offset // 8]

    def flags(self, rank: int, offset: int, count: int) -> list[int]:
        return np.flatnonzero(self.records[rank, offset // 8 :][:count]).tolist()
