"""The C extension: see _native/ and kernels/cpu/."""

from collections import deque
from collections.abc import Callable, Sequence
from mmap import mmap
from typing import Any

import torch
from typing_extensions import Self

SUSPENDED: int  # the status of an impatient run whose peers are late

def bind_torch(*arguments: object) -> None:
    """Lets C read tensors, as `_torch/native.py` describes them. With no arguments, it declines all calls."""

def read_tensor(tensor: torch.Tensor, /) -> tuple[torch.dtype, int, int, int, int] | None:
    """Returns a dense tensor's dtype, address, bytes, last dimension and device, as C sees them."""

def is_tracing() -> bool: ...
def digest_options(options: torch.distributed.AllreduceOptions, /) -> int:
    """Returns a number for its op and `asyncOp`, or -1 if it has a timeout. It trusts the type."""

def look_up_options(
    kind: type, known: tuple[Any, ...], otherwise: Callable[[Any], Any], options: Any, /
) -> Any:
    """Returns the item of `known` at the digest of options of that kind, or else `otherwise(options)`."""

def write_arrival(control: mmap, world: int, rank: int, channel: int, number: int, time_ns: int, /) -> None:
    """Publishes when that rank came to a forwarded call."""

def last_arrival(
    control: mmap, world: int, ranks: tuple[int, ...], channel: int, number: int, /
) -> tuple[int, int] | None:
    """Returns which of the ranks came last to a call, and when; or None if one has yet to come.

    A channel of -1 stands for each rank's own. The time is 0 if all their arrivals have been overwritten.
    """

def compare_and_swap(memory: mmap, offset: int, expected: int, desired: int, /) -> int:
    """Swaps a 64-bit word, with sequential consistency, and returns what it held."""

def segment_bytes(world: int, workspace_bytes: int, /) -> int: ...
def vector_paths() -> tuple[str, ...]:
    """Names the vector code that this CPU can run, the widest first."""

def running_seconds() -> float:
    """Reads a clock that stands while the process is stopped. Over long gaps it needs a live `Clock`."""

def serve_from(device: int, arena: Arena | None, /) -> Arena | None:
    """Sets the arena from which PyTorch's pool takes segments on this thread, and returns the one before."""

class Arena:
    """Free room: a whole heap at first, or none. Taking and giving cost the logarithm of its pieces."""

    @property
    def room(self) -> int: ...
    @property
    def lent(self) -> int:
        """The bytes in PyTorch's segments."""

    def __new__(cls, start: int = 0, size: int = 0, /) -> Self: ...
    def fits(self, size: int, /) -> bool: ...
    def take(self, size: int, /) -> int:
        """Returns the address of that much room, or 0."""

    def give(self, address: int, size: int, /) -> None: ...
    def absorb(self, other: Arena, /) -> None:
        """Moves all of the other's room here."""

    def pop_returned(self) -> tuple[int, int, int] | None:
        """Returns the address, size and stream of a segment that PyTorch has freed. It is not room yet."""

class Graphs:
    """Its length is the number of added CUDA graphs that still exist or run."""

    def add(self, stream: int, /) -> None:
        """Adds the graph that the stream is capturing. The stream's context must be current."""

    def __len__(self) -> int: ...

class Launches:
    def run(self, addresses: list[int], timeout_ns: int = 0, impatient: bool = False, /) -> int:
        """Returns 0, `SUSPENDED`, the CPU engine's fault, or the CUDA driver's error."""

    def wait(self, timeout_ns: int, /) -> int:
        """Waits for the peers of a suspended run, which the next `run` resumes."""

class CallTable:
    """Runs repeated calls. As a context manager it is the lock on its communicator's calls."""

    closed: bool
    accepted: int  # calls so far; `call` adds its own
    before: Callable[[], object] | None  # runs ahead of each call
    @property
    def holder(self) -> int:
        """The thread that has the lock, or 0."""

    def __new__(
        cls,
        executor: object,
        queue: deque[Any],
        entry_for: Callable[[int], list[Any]],
        control: mmap,
        member: tuple[int, int, int],  # the CUDA device or -1, the rank, and the number of ranks
        schemas: bytes,
        ops: dict[Any, int],
        op_types: tuple[type, ...],
        algorithms: dict[str, int],
        /,
    ) -> Self: ...
    def call(self, schema: int, how: tuple[Any, ...], async_op: object, tensors: Sequence[Any], /) -> Any:
        """Runs a complete prepared call. Returns None if it did nothing, and True after a synchronous call.

        In a list, it first replaces None with a new tensor for each result that is like an input.

        After any other call it returns, still under the lock, what the executor makes of the outcome:
        `issued(results)`, `suspended(tensors, prepared)` or `failed(results, prepared, status or exception)`.
        """

    def all_reduce(self, source: Any, target: Any, op: Any, algorithm: str, async_op: object, /) -> Any:
        """Does `call` for an all-reduce."""

    def entry(self, key: tuple[float, ...], /) -> list[Any]: ...
    def release(self) -> None:
        """Closes it, and lets go of all that it holds."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class CpuEngine:
    def __new__(
        cls, rank: int, segments_then_control: tuple[memoryview, ...], heap_bytes: int, /
    ) -> Self: ...
    def prepare(
        self,
        stem: str,
        tuning: tuple[str, bool, int, int],  # the path, whether to use memcpy, the streams, a slot's bytes
        signature: int,
        dtype: int,
        op: int,
        root: int,
        messages: bytes,
        buffers: int,
        norm: tuple[float, ...] = ...,  # hidden, eps, scale, offset, round_once, fp32 residual, fp32 weight
        /,
    ) -> Launches: ...
    def close(self) -> None: ...

class BackendMethod:
    """A method of the backend. It calls `run`, or the subclass's `show` if a profiler may be on."""

    def __init__(
        self, code: int, read_options: Callable[[Any], Any], registers_works: Any, in_place: bool, /
    ) -> None: ...
    def __get__(self, backend: Any, kind: Any = ..., /) -> Callable[..., Any]: ...
    def run(self, backend: Any, /, *arguments: Any) -> Any:
        """Tries the table. Unless that has left nothing to hand out, it calls the subclass's `finish`."""

class Launcher:
    """Launches on the stream that `current_stream` returns. Every int that it returns is a CUresult."""

    last_capture: int  # of the last call in a graph, or 0
    graphs: Graphs  # that hold one of its calls
    def __new__(
        cls, context: int, current_stream: Callable[[], int], error: Any, dependent_launch: bool, /
    ) -> Self:
        """An event raises a driver's error as `error(function, code)`."""

    def prepare(self, packed: bytes, buffers: int, /) -> Launches: ...
    def run_on(self, launches: Launches, stream: int, /) -> int:
        """Runs them in no order with the calls."""

    def extend(self) -> int:
        """Extends the last call to what is on the current stream now."""

    def event(self, timed: bool = False, /) -> Event: ...
    def divert(self, stream: int, function: Callable[..., Any], arguments: tuple[Any, ...], /) -> Any: ...
    def capture(self) -> int:
        """Returns a number for the capture that the current stream is in, or 0."""

    def query(self, stream: int = ..., /) -> int:
        """Asks about a stream, or else about the end of the last eager call."""

    def release(self) -> None:
        """Destroys its events, and keeps none for reuse from now on."""

class Event:
    """Does what `_engines.interface.Event` does, at a fraction of the cost."""

    handle: int
    capture: int
    def fork(self) -> None: ...
    def join(self) -> None: ...
    def reached(self) -> bool: ...

class Clock:
    """Keeps `running_seconds` exact while it lives, and copies that time to a word if it is given one."""

    def __new__(cls, memory: mmap = ..., offset: int = ..., /) -> Self: ...
