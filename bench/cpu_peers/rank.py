"""One rank of one library. Runs under that library's own Python, and obeys the comparison over a socket.

Usage: rank.py LIBRARY WORLD FOLDER [RANK]; an MPI launcher supplies the rank itself.
"""

import itertools
import mmap
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import numpy as np

PERIOD = 251  # inputs repeat after a prime number of elements, so a misplaced chunk shows


@dataclass(frozen=True)
class Library:
    rank: int
    version: str
    dtypes: tuple[str, ...]
    # From a buffer and its dtype to the function to time and its arguments.
    bind: Callable[[np.ndarray, str], tuple[Callable[..., Any], tuple[Any, ...]]]
    reduces: bool = True


ALL_DTYPES = ("float32", "bfloat16", "float16")


def as_tensor(buffer: np.ndarray, dtype: str) -> Any:
    import torch

    return torch.frombuffer(buffer, dtype=getattr(torch, dtype))


def open_symmcomm(rank: int, world: int, folder: Path) -> Library:
    import torch.distributed as dist

    import symmcomm

    comm = symmcomm.Communicator.from_store(dist.FileStore(str(folder / "store"), world), rank, world, "cpu")
    return Library(
        rank, symmcomm.__version__, ALL_DTYPES, lambda *buffer: (comm.all_reduce, (as_tensor(*buffer),))
    )


def open_gloo(rank: int, world: int, folder: Path) -> Library:
    import torch
    import torch.distributed as dist

    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), world), rank=rank, world_size=world
    )
    version = f"torch {torch.__version__}"
    return Library(rank, version, ALL_DTYPES, lambda *buffer: (dist.all_reduce, (as_tensor(*buffer),)))


def open_mpi(_rank: int, _world: int, _folder: Path) -> Library:
    from mpi4py import MPI

    def bind(buffer: np.ndarray, dtype: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return MPI.COMM_WORLD.Allreduce, (MPI.IN_PLACE, buffer.view(dtype))

    version = ".".join(map(str, MPI.get_vendor()[1]))
    return Library(MPI.COMM_WORLD.rank, version, ("float32",), bind)


def open_deepspeed(rank: int, world: int, folder: Path) -> Library:
    # DeepSpeed names its files in /dev/shm after these, and opens no connection with them.
    os.environ |= {"LOCAL_SIZE": str(world), "MASTER_ADDR": "localhost", "MASTER_PORT": folder.name}
    import deepspeed
    import torch
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    module = ShareMemCommBuilder().load(verbose=False)
    module.initialize(world, rank)
    dtypes = ALL_DTYPES if module.vector_kernel_level() == 2 else ("float32",)  # halves need AVX-512
    reduce = torch.ops.deepspeed.inference_all_reduce_
    return Library(rank, deepspeed.__version__, dtypes, lambda *buffer: (reduce, (as_tensor(*buffer),)))


def open_copy(rank: int, _world: int, _folder: Path) -> Library:
    def bind(buffer: np.ndarray, _dtype: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return memoryview(allocate(buffer.size)).__setitem__, (slice(None), memoryview(buffer))

    return Library(rank, "memcpy", ("float32",), bind, reduces=False)


OPENERS = {
    "symmcomm": open_symmcomm,
    "gloo": open_gloo,
    "openmpi": open_mpi,
    "intel-mpi": open_mpi,
    "deepspeed": open_deepspeed,
    "copy": open_copy,
}


def allocate(size: int) -> np.ndarray:
    """The same pages for all: NumPy's allocator would ask for huge ones, and torch's would not."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)


def encode(numbers: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return numbers.astype(dtype).view(np.uint8)


def input_of(rank: int) -> np.ndarray:
    """Small integers, whose sum is exact in any order and dtype."""
    return np.random.default_rng(rank).integers(-3, 4, PERIOD)


def blocks(buffer: np.ndarray, pattern: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs each stretch of the buffer with the repeated pattern."""
    tile = np.tile(pattern, 256)
    stretches = (buffer[start : start + tile.size] for start in range(0, buffer.size, tile.size))
    return [(stretch, tile[: stretch.size]) for stretch in stretches]


def seconds_per_call(function: Callable[..., Any], arguments: tuple[Any, ...], calls: int) -> float:
    start = time.perf_counter()
    for _ in itertools.repeat(None, calls):
        function(*arguments)
    return (time.perf_counter() - start) / calls


def measure(library: Library, world: int, buffer: np.ndarray, dtype: str, calls: int) -> tuple[float, bool]:
    """Returns the seconds per call, and whether the sum was right."""
    function, arguments = library.bind(buffer, dtype)
    for stretch, pattern in blocks(buffer, encode(input_of(library.rank), dtype)):
        stretch[:] = pattern
    function(*arguments)
    answer = encode(sum(input_of(rank) for rank in range(world)), dtype)
    right = not library.reduces or all(np.array_equal(*pair) for pair in blocks(buffer, answer))
    seconds_per_call(function, arguments, 1 + calls // 8)  # also lines the ranks up
    return seconds_per_call(function, arguments, calls), right


def load_while_waiting(library: Library, seconds: float) -> float:
    """The share of a core that this rank uses in a call for which rank 0 is late."""
    function, arguments = library.bind(allocate(64), "float32")
    function(*arguments)
    start = time.process_time()
    if library.rank == 0:
        time.sleep(seconds)
    function(*arguments)
    return (time.process_time() - start) / seconds


def pin(rank: int) -> None:
    """Pins the calling thread only, which leaves a library's helper threads free to move."""
    cores = [int(core) for core in os.environ["BENCH_CORES"].split(",")]
    os.sched_setaffinity(0, {cores[rank % len(cores)]})


def main(name: str, world: int, folder: Path, rank: int | None) -> None:
    library = OPENERS[name](rank or 0, world, folder)
    pin(library.rank)
    memory = allocate(1)
    with Client(str(folder / "socket")) as connection:
        connection.send((library.version, library.dtypes))
        for command, *arguments in iter(connection.recv, None):
            if command == "wait":
                connection.send(load_while_waiting(library, *arguments))
                continue
            dtype, size, calls = arguments
            if memory.size < size:
                memory = allocate(size)
            connection.send(measure(library, world, memory[:size], dtype, calls))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]) if sys.argv[4:] else None)
