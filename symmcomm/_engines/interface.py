"""What the layers above may ask of an engine."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from mmap import mmap
from typing import Any

import torch

from .. import _C
from .._base.causes import Cause, Obstacle
from .._plan.collectives import Call
from .._plan.defaults import Hardware
from .._plan.planner import CallPlan
from .._torch.cuda import current_stream, stream_handles
from .._torch.tensors import Memory, memory_of
from .heap import Heap

Buffers = Mapping[str, Any]  # a call's dense tensors by name, with None for one that is left out
Device = dict[str, Any]  # one rank's description of its device, as JSON
# Takes a step's name, its action, and whether that returns a descriptor to share. Returns each rank's result.
Voter = Callable[[str, Callable[[], Any], bool], list[Any]]


class DeviceError(Obstacle):
    """The device's driver returned `code`."""

    def __init__(self, message: str, cause: Cause, code: int) -> None:
        super().__init__(message, cause)
        self.code = code


def _address(tensor: torch.Tensor | None) -> int:
    if tensor is not None and memory_of(tensor) != Memory.DENSE:
        raise ValueError("a tensor's storage was freed or shrunk while its call was pending")
    return 0 if tensor is None else tensor.data_ptr()


@dataclass(eq=False)
class Prepared:
    """A planned call with its launches packed. They lack only their buffers' addresses."""

    call: Call
    plan: CallPlan
    signature: int
    launches: _C.Launches | None = None  # which talk to the peers; ahead of a fallback, its handshake
    local: _C.Launches | None = None  # which then normalise the sum, and wait for nobody
    sequence_numbers: int = 1  # that `launches` takes
    kernels: frozenset[Hashable] = frozenset()  # that were loaded on demand, so may not have been tested

    def run(self, buffers: Buffers, timeout_ns: int = 0) -> int:
        """Runs `launches`, and returns their status. Ahead of an unfused norm they write the buffer "sum"."""
        if not (launches := self.launches):
            return 0
        tensors = [buffers["tensor"], buffers["sum"]] if self.plan.norm else buffers.values()
        impatient = True
        # While the peers are late the program goes on, and may free the memory. So it is looked at anew.
        while (status := launches.run(list(map(_address, tensors)), timeout_ns, impatient)) == _C.SUSPENDED:
            if status := launches.wait(timeout_ns):
                break
            impatient = False
        return status

    def run_local(self, buffers: Buffers) -> int:
        names = ("sum" if name == "tensor" else name for name in self.call.collective.index)
        return self.local.run([_address(buffers[name]) for name in names]) if self.local else 0


class Event:
    """The end of what a GPU's current stream holds now."""

    __slots__ = ("_engine", "_event", "_index", "capture")

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._index, self.capture = engine, engine.device.index, engine.capture()
        self._event = current_stream(self._index).record_event()

    def reached(self) -> bool:
        """Returns whether it has happened; one in a graph counts as such. May raise `DeviceError`."""
        return bool(self.capture) or self._event.query()

    def fork(self) -> None:
        """Has the current stream wait for it, and so enter any capture that it was recorded in."""
        current_stream(self._index).wait_event(self._event)

    def join(self) -> None:
        """Has the current stream wait for it, unless that would cross the edge of a capture."""
        if self.capture == self._engine.capture():
            self.fork()


class Engine:
    """Turns planned calls into launches. This one has none: it serves where the kernels are off."""

    heap: Heap | None = None
    before_loading: Callable[[], object] | None = None  # a kernel; loading may wait for all that run

    def __init__(self, device: torch.device) -> None:
        self.device, self.blocks_host = device, device.type == "cpu"

    def prepare(self, call: Call, plan: CallPlan, signature: int) -> Prepared:
        """Loads what the call needs. It sends nothing."""
        return Prepared(call, plan, signature)

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies a host tensor to the device, without waiting for earlier calls."""
        return tensor.clone()

    def prepare_vote(self, tested: Prepared, size: int) -> _C.Launches:
        """Prepares a launch that fails the communicator unless two buffers of that size are equal."""
        raise RuntimeError("this engine has no vote kernel")

    def launch_shape(self, call: Call, plan: CallPlan) -> Hashable:
        """Returns a value that is equal for plans that launch the same thing."""
        return plan.algorithm

    def capture(self) -> int:
        """Returns a number for the graph capture that the current stream is in, or 0."""
        # The default stream cannot be captured, and asking about it would start a context.
        if self.blocks_host or not torch.cuda.is_initialized() or not stream_handles(self.device.index)():
            return 0
        with torch.cuda.device(self.device):
            return int(torch.cuda.is_current_stream_capturing())

    def event(self, timed: bool = False, /) -> Event | _C.Event:
        """Records an event on a GPU's current stream. A `timed` one is for `times_of`."""
        return Event(self)

    def divert(self, stream: int, function: Callable[..., Any], arguments: tuple[Any, ...], /) -> Any:
        """Calls a function whose launches and events go to that stream, after all that the current one holds.

        PyTorch's own ops stay on the current stream. An engine with no launches calls nothing.
        """

    def extend_last_call(self) -> None:
        """Has later calls, on any stream, follow what the current stream holds now."""

    def is_idle(self) -> bool:
        """Returns whether the last call outside a graph has ended. May raise `DeviceError`."""
        return True

    def watch_unfinished(self) -> Callable[[], bool]:
        """Makes an `is_idle` that also covers the graphs replayed on the current stream so far."""
        return self.is_idle

    def look(self) -> Sequence[tuple[int, int]]:
        """Returns, by rank, the last call that this rank's device has heard of, and its signature.

        Empty if the ranks' records say so anyway, or if the device does not answer soon.
        """
        return ()

    def clear_tally(self) -> None:
        """Clears the tally of waits, if the device keeps one."""

    def times_of(self, events: Sequence[Any]) -> list[int]:
        """Returns when the device reached the first few of those events, by `time.monotonic_ns`."""
        return []

    def poison(self) -> bool:
        """Keeps any later launch away from shared memory.

        Says, with no wait, whether all earlier ones ended.
        """
        return True

    def error_in(self, status: int) -> int:
        """Returns the device error in a launch's status, or 0. Raises if no harm was done."""
        return 0

    def device_error(self) -> int:
        return 0

    def name_error(self, code: int) -> str:
        return str(code)

    def close(self) -> None:
        """Frees everything. It never raises, and never waits for a peer."""

    def forget(self) -> None:
        """Lets go of what a forked child inherited, without touching what the parent uses."""
        self.close()


class KernelEngine(Engine):
    """Adds set-up, in the order of its steps."""

    region_bytes: int

    @abstractmethod
    def describe(self) -> Device: ...

    @abstractmethod
    def link(self, devices: Sequence[Device]) -> str:
        """Returns the slowest kind of link from this rank to a peer."""

    @abstractmethod
    def hardware(self, devices: Sequence[Device], links: Sequence[str]) -> Hardware: ...

    @abstractmethod
    def allocate(self) -> int:
        """Returns a descriptor, which the caller closes, of this rank's initialised workspace."""

    @abstractmethod
    def attach(self, descriptors: Mapping[int, int], control: mmap) -> None: ...

    def multicast_obstacle(self, devices: Sequence[Device]) -> str | None:
        return "only GPUs have it"

    def start_multicast(self, vote: Voter, descriptors: Mapping[int, int]) -> None:
        """Sets up multicast. `descriptors` holds those that the last vote shared."""
        raise RuntimeError("this engine has no multicast")

    def load(self, calls: Sequence[tuple[Call, CallPlan]], seconds: float) -> None:
        """Loads their kernels, and waits that long for the device to be free for them."""
