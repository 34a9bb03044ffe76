"""The CUDA engine: packs launches for PyTorch's current stream, says when they end, and shuts down safely."""

import contextlib
import dataclasses
import functools
import itertools
import struct
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from mmap import mmap
from typing import Any

import torch

from ... import _C
from ..._base.background import in_background
from ..._base.causes import Cause, Obstacle
from ..._base.environment import log
from ..._base.waiting import wait_until
from ..._plan.algorithms import LOCAL_RMSNORM
from ..._plan.collectives import Call
from ..._plan.defaults import Hardware
from ..._plan.dtypes import WITH_NAN
from ..._plan.planner import CallPlan
from ..._torch.cuda import stream_handles
from ...kernels import layout
from ..interface import Device, KernelEngine, Prepared, Voter
from . import cache, driver, launches, modules, multicast, timing, topology
from .compiler import Variant
from .driver import DriverError, call, cu
from .launches import Geometry, Launch
from .memory import granularity
from .workspace import Workspace, free_lingering, last_calls

_OLDEST_ARCH, _CLUSTER_ARCH = 80, 90
_DEPENDENT_ARCH, _DEPENDENT_DRIVER = 90, 12030  # of a dependent launch, which an older driver's graphs refuse
_POISON_S = 2.0
_LOOK_S = 0.5
_CAPTURE_ERRORS = range(900, 909)  # CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED to _WRONG_THREAD

_kept: list[Workspace | None] = []  # that a stuck GPU may still use


@functools.cache
def _warn_of_sharing() -> None:
    log.warning("two ranks share one GPU; they take turns on it, which is slow")


class CudaEngine(KernelEngine):
    geometry: Geometry

    def __init__(
        self, device: torch.device, rank: int, world: int, workspace_bytes: int | None, heap_bytes: int | None
    ) -> None:
        if world > layout.MAX_GPU_RANKS:
            raise Obstacle(
                f"the GPU kernels take up to {layout.MAX_GPU_RANKS} ranks, not {world}", Cause.TOO_MANY_RANKS
            )
        super().__init__(device)
        self._index, self._rank, self._world = device.index, rank, world
        self._wanted_bytes, self.region_bytes = (workspace_bytes, heap_bytes), 0
        torch.cuda.init()
        with driver.current(self._index):
            self._description = topology.describe(self._index)
            self._description["granule"] = granularity(self._index)
            self._arch = self._description["arch"]
            if self._arch < _OLDEST_ARCH:
                raise Obstacle(
                    f"the kernels need sm_{_OLDEST_ARCH} or later, and this GPU is sm_{self._arch}",
                    Cause.OLD_GPU,
                )
            dependent = self._arch >= _DEPENDENT_ARCH and call(cu.cuDriverGetVersion) >= _DEPENDENT_DRIVER
            context, streams = driver.primary_context(self._index), stream_handles(self._index)
            self._launcher = launcher = _C.Launcher(context, streams, DriverError, dependent)
            self._own_stream = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.capture, self.event, self.divert = launcher.capture, launcher.event, launcher.divert  # type: ignore[method-assign]
        self._workspace: Workspace | None = None
        self._control: mmap | None = None
        self._clock: _C.Clock | None = None
        self._poison: _C.Launches | None = None
        self._poison_sent = self._poisoned = False
        self._looking = threading.Lock()

    def describe(self) -> Device:
        return self._description

    def link(self, devices: Sequence[Device]) -> str:
        return topology.slowest([topology.link(self._description, peer) for peer in devices])

    def hardware(self, devices: Sequence[Device], links: Sequence[str]) -> Hardware:
        sharing = Counter(device["uuid"] for device in devices)
        if len(sharing) < len(devices) and self._rank == 0:
            _warn_of_sharing()
        # Blocks wait for each other, so every rank's grid must fit at once.
        shares = [device["multiprocessors"] // sharing[device["uuid"]] for device in devices]
        self._max_blocks, self._sharers = max(1, min(shares)), sharing[self._description["uuid"]]
        self._granule = max(device["granule"] for device in devices)
        name = " + ".join(sorted({device["name"] for device in devices}))
        link = topology.group_link(links, len(sharing))
        return Hardware(name, min(device["arch"] for device in devices), link, len(devices))

    def allocate(self) -> int:
        self._workspace = Workspace(self._index, self._rank, self._world, self._wanted_bytes, self._granule)
        with driver.current(self._index):
            free_lingering(self._index)
            return self._workspace.allocate(self._own_stream, self._launcher.capture)

    def attach(self, descriptors: Mapping[int, int], control: mmap) -> None:
        assert self._workspace
        with driver.current(self._index):
            self.geometry = self._workspace.attach(descriptors, control, self._max_blocks)
        if self._arch < _CLUSTER_ARCH:
            self.geometry = dataclasses.replace(self.geometry, clusters=())
        self._control, self.region_bytes = control, self.geometry.region_bytes
        self.heap = self._workspace.heap
        self._clock = _C.Clock(control, layout.record_offset(self._rank, layout.RECORD_CLOCK))

    def multicast_obstacle(self, devices: Sequence[Device]) -> str | None:
        return multicast.obstacle(devices)

    def start_multicast(self, vote: Voter, descriptors: Mapping[int, int]) -> None:
        assert self._workspace
        workspace, made = self._workspace, []

        def create() -> int | None:
            made.append(workspace.new_multicast())
            return None if self._rank else made[0].create()

        with driver.current(self._index):
            vote("creating the multicast object", create, True)
            vote("joining the multicast object", lambda: made[0].join(descriptors[0]), True)
            vote(
                "binding the multicast object",
                lambda: made[0].bind(workspace.handle, descriptors.values()),
                False,
            )
            address = vote("mapping the multicast object", made[0].map, False)[self._rank]
        self.geometry = dataclasses.replace(self.geometry, multicast=address)

    def load(self, calls: Sequence[tuple[Call, CallPlan]], seconds: float) -> None:
        wanted = [launches.collective(self.geometry, *each, 0)[0] for each in calls]
        wanted.append(launches.vote(self.geometry))
        # Each rank starts elsewhere in the list, so that a cold cache is filled in parallel.
        first = self._rank * len(wanted) // self._world
        variants = [launch.variant for launch in wanted[first:] + wanted[:first]]
        cache.fill_cache([each for each in variants if not modules.is_loaded(self._index, each)], self._arch)
        for variant in variants:
            modules.load(self._index, variant, self._arch)
        self._poison = self.pack([launches.poison(self.geometry)])
        # A failure fills outputs with PyTorch's kernel, and loading that then could wait for a stuck GPU.
        for dtype in WITH_NAN:
            memory = torch.empty(1024, dtype=dtype, device=self.device)
            for tensor in (memory, memory[::2]):
                tensor.fill_(torch.nan)
        if not wait_until(self.event().reached, seconds):
            raise Obstacle("the device did not finish the work that was queued on it", Cause.STUCK)

    def _load_in_call(self, variant: Variant) -> tuple[int, int]:
        if not modules.is_loaded(self._index, variant):
            if self.capture():
                raise RuntimeError(
                    f"kernel {variant} is not loaded yet, and cannot be during CUDA graph capture:"
                    " make the same call once on every rank before capturing"
                )
            if self.before_loading:
                self.before_loading()
        return modules.load(self._index, variant, self._arch, in_call=True)

    def _geometry_for(self, call: Call, plan: CallPlan) -> Geometry:
        """Gives a norm half of the clusters that fit at once, and leaves a second communicator the rest."""
        if not (call.collective.normalises and self.geometry.clusters) or plan.norm == "torch":
            return self.geometry
        variant = launches.norm_variant(self._world, LOCAL_RMSNORM if plan.norm else plan.algorithm, call)
        self._load_in_call(variant)
        sizes = range(2, layout.MAX_TEAM_BLOCKS + 1)
        room = (
            modules.resident_clusters(self._index, variant, size) // (2 * self._sharers) for size in sizes
        )
        return dataclasses.replace(self.geometry, clusters=tuple(room))

    def pack(self, wanted: Sequence[Launch]) -> _C.Launches:
        packed = [launch.pack(*self._load_in_call(launch.variant)) for launch in wanted]
        buffers = max((buffer + 1 for _, buffer in wanted[0].relocations), default=0)
        return self._launcher.prepare(b"".join(packed), buffers)

    def prepare(self, call: Call, plan: CallPlan, signature: int) -> Prepared:
        geometry = self._geometry_for(call, plan)
        together = launches.collective(geometry, call, plan, signature)
        alone = launches.local(geometry, call, plan)
        kernels = frozenset(launch.variant for launch in (together[0], *alone))
        local = self.pack(alone) if alone else None
        return Prepared(call, plan, signature, self.pack(together), local, len(together), kernels)

    def launch_shape(self, call: Call, plan: CallPlan) -> Hashable:
        # All ranks must answer alike, so this ignores what their own GPUs have of clusters.
        shared = dataclasses.replace(self.geometry, clusters=Geometry.clusters)
        first = launches.collective(shared, call, plan, 0)[0]
        return first.variant, first.blocks

    def copy_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Goes through pinned memory, since a copy from pageable memory may wait for its stream."""
        with driver.current(self._index):
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def prepare_vote(self, tested: Prepared, size: int) -> _C.Launches:
        return self.pack([launches.vote(self.geometry, tested.signature, size, tested.sequence_numbers + 1)])

    def extend_last_call(self) -> None:
        if code := self._launcher.extend():
            raise DriverError("cuEventRecord", code)

    def is_idle(self) -> bool:
        return driver.finished("cuEventQuery", self._launcher.query())

    def watch_unfinished(self) -> Callable[[], bool]:
        if not self._launcher.last_capture or self.device_error() or self.capture():
            return self.is_idle
        replays = self.event()
        return lambda: self.is_idle() and replays.reached()

    def error_in(self, status: int) -> int:
        if status in _CAPTURE_ERRORS:  # nothing has run
            raise RuntimeError(f"the launch into a CUDA graph returned {driver.error_name(status)}")
        return status

    def _own_stream_is_idle(self) -> bool:
        return driver.finished("cuStreamQuery", self._launcher.query(self._own_stream))

    def device_error(self) -> int:
        """Returns the error that has broken the context, which shows in any call, or 0."""
        try:
            self._own_stream_is_idle()
        except DriverError as error:
            return error.code
        return 0

    @contextlib.contextmanager
    def _unless_closed(self) -> Iterator[Workspace | None]:
        """Lends the own stream and the workspace to any thread. The watchdog reports a broken device."""
        if self._control is None or not self._looking.acquire(timeout=_LOOK_S):
            yield None
            return
        try:
            with contextlib.suppress(DriverError):
                yield self._workspace
        finally:
            self._looking.release()

    def look(self) -> Sequence[tuple[int, int]]:
        with self._unless_closed() as workspace:
            if workspace and (control := self._control):
                with driver.current(self._index):
                    workspace.copy_header(self._own_stream)
                if wait_until(self._own_stream_is_idle, _LOOK_S, spin_s=0.001):
                    return last_calls(control, self._rank, self._world)
        return ()

    def clear_tally(self) -> None:
        with self._unless_closed() as workspace:
            if workspace:
                with driver.current(self._index):
                    workspace.clear_tally(self._own_stream)
        self.look()

    def times_of(self, events: Sequence[Any]) -> list[int]:
        with self._unless_closed() as workspace:
            if workspace and (reached := list(itertools.takewhile(_C.Event.reached, events))):
                return timing.times_of(reached, self._index, self._own_stream, self._own_stream_is_idle)
        return []

    def name_error(self, code: int) -> str:
        return driver.error_name(code)

    def poison(self) -> bool:
        """Launches the poison kernel, which unlike an event sees a graph that replays on any stream."""
        if self._poison is None or self._control is None or self._poisoned:
            return True
        try:
            if not self._own_stream_is_idle():
                return False
            offset = layout.record_offset(self._rank, layout.RECORD_SEQUENCE)
            running = struct.unpack_from("Q", self._control, offset)[0] & layout.SEQUENCE_RUNNING
            self._poisoned = self._poison_sent and not running
            if not self._poisoned:
                self._poison_sent = not self._launcher.run_on(self._poison, self._own_stream)
        except DriverError:
            self._poisoned = True  # a broken context runs nothing more
        return self._poisoned

    def close(self) -> None:
        # Never released, so that no later look starts.
        idle = self._looking.acquire(timeout=_POISON_S) and wait_until(self.poison, _POISON_S)
        with contextlib.suppress(DriverError):
            idle = idle and wait_until(self._own_stream_is_idle, _POISON_S)
        with contextlib.suppress(DriverError):
            idle = idle and (self._poison is None or wait_until(self.watch_unfinished(), _POISON_S))
        if not idle:
            # Freeing would wait for the device, or pull memory from under a kernel.
            log.warning("rank %d: the GPU may still be busy, so its workspace is kept", self._rank)
            _kept.append(self._workspace)
        workspace, graphs = idle and self._workspace, self._launcher.graphs

        def free() -> None:
            with contextlib.suppress(DriverError), driver.current(self._index):
                driver.undo(cu.cuStreamDestroy, self._own_stream)
                if workspace:
                    workspace.free(graphs)

        # It may wait for another communicator's kernel, or for NCCL's.
        if not in_background(free, _POISON_S):
            log.info("rank %d: its workspace is freed once the GPU's other kernels end", self._rank)
        self._launcher.release()
        self.forget()  # after a failed set-up nothing else does, and a traceback may hold this engine

    def forget(self) -> None:
        """Drops its references with no call of the driver, since a forked child has no context."""
        self._workspace = self._control = self._clock = self.heap = None
