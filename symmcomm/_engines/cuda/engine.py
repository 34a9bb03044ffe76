"""The CUDA engine: loads kernels, launches them on PyTorch's current stream, and shuts down safely."""

import contextlib
import dataclasses
import functools
import math
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ... import _C
from ..._dispatch.calls import PUSH_DTYPES, Call
from ..._dispatch.choose import Route
from ..._dispatch.table import Hardware
from ..._environment import log
from ..._health.control import Control
from ..._options import Options
from ...kernels import layout
from ..base import Device
from . import driver, launches, topology
from .cache import cached_kernel
from .compiler import Variant
from .driver import DriverError, call, cu
from .launches import Geometry, Launch
from .streams import Streams, wait_until
from .workspace import Workspace, granularity

_OLDEST_ARCH = 80
_POISON_S = 2.0
_EARLIER_WORK_S = 60.0  # set-up waits at least this long for what the caller had queued
_CAPTURE_ERRORS = range(900, 909)  # CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED to _WRONG_THREAD

# (device, variant) -> (function, shared bytes). Never unloaded, since a graph may outlive its communicator.
_functions: dict[tuple[int, Variant], tuple[int, int]] = {}
_loading = threading.Lock()


@functools.cache
def _warn_of_sharing() -> None:
    log.warning("two ranks share one GPU; they take turns on it, which is slow")


class CudaEngine:
    geometry: Geometry

    def __init__(self, options: Options) -> None:
        if options.world > layout.MAX_GPU_RANKS:
            raise ValueError(f"the GPU kernels take up to {layout.MAX_GPU_RANKS} ranks, not {options.world}")
        self.device, self._index, self._options = options.device, options.device.index, options
        self.push_one_shot_bytes = 0
        torch.cuda.init()
        with driver.current(self._index):
            self._description = topology.describe(self._index)
            self._description["granule"] = granularity(self._index)
            self._arch = self._description["arch"]
            if self._arch < _OLDEST_ARCH:
                raise RuntimeError(
                    f"the kernels need sm_{_OLDEST_ARCH} or later, and this GPU is sm_{self._arch}"
                )
            self._launcher = _C.Launcher(driver.primary_context(self._index), self._arch >= 90)
            self._own_stream: Any = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.streams = Streams(self._index, self._launcher)
        self._workspace: Workspace | None = None
        self._poison: _C.Prepared | None = None
        self._poisoned = False

    def describe(self) -> Device:
        return self._description

    def link(self, devices: Sequence[Device]) -> str:
        return topology.slowest([topology.link(self._description["uuid"], peer["uuid"]) for peer in devices])

    def hardware(self, devices: Sequence[Device], links: Sequence[str]) -> Hardware:
        sharing = Counter(device["uuid"] for device in devices)
        if len(sharing) < len(devices) and self._options.rank == 0:
            _warn_of_sharing()
        # Blocks wait for each other, so every rank's grid must fit at once. A shared GPU also keeps
        # room for each rank's next kernel, which a dependent launch makes resident early.
        shares = [device["multiprocessors"] // (2 * sharing[device["uuid"]] - 1) for device in devices]
        self._max_blocks = max(1, min(*shares, layout.MAX_BLOCKS))
        self._granule = max(device["granule"] for device in devices)
        name = " + ".join(sorted({device["name"] for device in devices}))
        return Hardware(
            name, min(device["arch"] for device in devices), topology.slowest(links), len(devices)
        )

    def allocate(self) -> int:
        options = self._options
        self._workspace = Workspace(
            self._index, options.rank, options.world, options.workspace_bytes, self._granule
        )
        with driver.current(self._index):
            return self._workspace.allocate(self._own_stream)

    def attach(self, descriptors: Mapping[int, int], control: Control) -> None:
        assert self._workspace
        with driver.current(self._index):
            self.geometry = self._workspace.attach(descriptors, control, self._max_blocks)
        self._control = control
        self.push_one_shot_bytes = launches.capacity(self.geometry, "push_one_shot")

    def load(self, routes: Sequence[tuple[torch.dtype, Route]]) -> None:
        geometry = self.geometry
        variants = [
            launches.variant(geometry.world, route.algorithm, route.kernels, dtype) for dtype, route in routes
        ]
        variants.append(launches.handshake(geometry, 0).variant)
        # Each rank starts elsewhere in the list, so that a cold cache is filled in parallel.
        first = geometry.rank * len(variants) // geometry.world
        for variant in variants[first:] + variants[:first]:
            self._function(variant)
        self._poison = self.pack(launches.poison(geometry))
        # A failure fills outputs with PyTorch's kernel, and loading that then could wait for a stuck GPU.
        for dtype in PUSH_DTYPES:
            torch.empty(1024, dtype=dtype, device=self.device).fill_(torch.nan)
        # The self-test has a short deadline, which earlier work on the stream must not use up.
        self.streams.enter()
        if not self.drain(max(self._options.timeout, _EARLIER_WORK_S)):
            raise RuntimeError("the device did not finish the work that was queued on it")

    def set_timeout(self, seconds: float) -> None:
        self.geometry = dataclasses.replace(self.geometry, timeout_ns=int(seconds * 1e9))

    def _function(self, variant: Variant) -> tuple[int, int]:
        key = (self._index, variant)
        if key not in _functions:
            if self.streams.capturing():
                raise RuntimeError(
                    f"kernel {variant} is not loaded yet, and cannot be during CUDA graph capture:"
                    " make the same call once on every rank before capturing"
                )
            with _loading, driver.current(self._index):
                if key not in _functions:
                    kernel = cached_kernel(variant, self._arch)
                    module = call(cu.cuModuleLoad, bytes(kernel.cubin))
                    function = call(cu.cuModuleGetFunction, module, variant.function.encode())
                    _functions[key] = (int(function), kernel.shared_bytes)
        return _functions[key]

    def pack(self, launch: Launch) -> _C.Prepared:
        function, shared_bytes = self._function(launch.variant)
        words = array("Q", launch.words).tobytes()
        return self._launcher.prepare(function, launch.blocks, launch.variant.threads, shared_bytes, words)

    def prepare(self, call: Call, route: Route) -> Sequence[_C.Prepared]:
        return [self.pack(launch) for launch in launches.collective(self.geometry, call, route)]

    def run(self, prepared: Sequence[_C.Prepared], source: int, target: int) -> int:
        code = self._launch(prepared, source, target)
        if code in _CAPTURE_ERRORS:  # nothing has run, so the communicator is unharmed
            raise DriverError("the launch into a CUDA graph", code)
        return code

    def _launch(self, prepared: Sequence[_C.Prepared], source: int, target: int) -> int:
        try:
            stream = self.streams.enter()
        except DriverError as error:
            return error.code
        for launch in prepared:
            if code := launch.run(source, target, stream):
                return code
        return 0

    def drain(self, seconds: float) -> bool:
        return self.streams.drain(seconds)

    def wait(self, give_up: Callable[[], object]) -> int:
        """Waits for the queued calls, or until `give_up()`. Returns 0 or the driver's error."""
        try:
            self.streams.drain(math.inf, give_up)
        except DriverError as error:
            return error.code
        return 0

    def device_error(self) -> int:
        """An error that has broken the context shows in any call."""
        try:
            with driver.current(self._index):
                driver.finished(cu.cuStreamQuery, self._own_stream)
        except DriverError as error:
            return error.code
        return 0

    name_error = staticmethod(driver.error_name)

    def poison(self, seconds: float) -> bool:
        """Keeps every later kernel away from shared memory. Says whether the earlier ones ended in time.

        Unlike `drain`, it sees a graph that is replaying on any stream.
        """
        launch = self._poison
        if launch is None or self._poisoned:
            return True

        def idle() -> bool:
            if code := launch.run(0, 0, int(self._own_stream)):
                raise DriverError("cuLaunchKernelEx", code)
            ran = wait_until(lambda: driver.finished(cu.cuStreamQuery, self._own_stream), seconds)
            return ran and not self._control.own(layout.RECORD_SEQUENCE) & layout.SEQUENCE_RUNNING

        try:
            with driver.current(self._index):
                self._poisoned = wait_until(idle, seconds)
        except DriverError:
            self._poisoned = bool(self.device_error())  # a broken context runs nothing more
        return self._poisoned

    def close(self) -> None:
        idle = self.poison(_POISON_S)
        with contextlib.suppress(DriverError):
            idle = idle and (self._poison is None or self.drain(_POISON_S))
        if not idle:
            # Freeing would wait for the device, or pull memory from under a kernel.
            log.warning("rank %d: the GPU may still be busy, so its workspace is kept", self._options.rank)
            self._control.pin()
        with contextlib.suppress(DriverError), driver.current(self._index):
            if idle and self._workspace:
                self._workspace.free(keep_state=self.streams.ever_captured)
            call(cu.cuStreamDestroy, self._own_stream)

    def forget(self) -> None:
        """A forked child has no context."""
