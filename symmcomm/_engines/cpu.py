"""The CPU engine's host side. The collectives themselves are in kernels/cpu/."""

import functools
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from .. import _C, _shared_memory
from .._dispatch.calls import ALGORITHMS, COLLECTIVES, KERNEL_DTYPES, KERNEL_OPS, Call
from .._dispatch.choose import Route
from .._dispatch.table import Hardware
from .._health.control import Control
from .._options import Options
from ..kernels import layout
from .base import Device


@functools.cache
def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({_C.vector_path()})"


class CpuEngine:
    push_one_shot_bytes = 0
    _native: _C.CpuEngine | None = None

    def __init__(self, options: Options) -> None:
        if options.world > layout.MAX_CPU_RANKS:
            raise ValueError(f"the CPU engine takes up to {layout.MAX_CPU_RANKS} ranks, not {options.world}")
        self.device, self._rank, self._world = options.device, options.rank, options.world
        self._segment_bytes = _C.segment_bytes(options.world, options.workspace_bytes or 0)
        if not self._segment_bytes:
            raise ValueError(
                f"workspace_bytes={options.workspace_bytes} is too small for {options.world} ranks"
            )
        self._segments: list[_shared_memory.Mapping] = []

    def describe(self) -> Device:
        return {"name": cpu_name()}

    def link(self, devices: Sequence[Device]) -> str:
        return "shared-memory"

    def hardware(self, devices: Sequence[Device], links: Sequence[str]) -> Hardware:
        return Hardware(devices[0]["name"], 0, links[0], self._world)

    def allocate(self) -> int:
        return _shared_memory.create("workspace", self._segment_bytes)

    def attach(self, descriptors: Mapping[int, int], control: Control) -> None:
        for rank in range(self._world):
            self._segments.append(_shared_memory.Mapping(descriptors[rank], self._segment_bytes))
        addresses = [segment.address for segment in self._segments]
        self._native = _C.CpuEngine(self._rank, addresses, self._segment_bytes, control.address)

    def load(self, routes: Sequence[tuple[torch.dtype, Route]]) -> None:
        """The kernels are part of the extension."""

    def set_timeout(self, seconds: float) -> None:
        assert self._native
        self._native.set_timeout(int(seconds * 1e9))

    def prepare(self, call: Call, route: Route) -> Sequence[_C.Prepared]:
        assert self._native
        signature = call.signature(route.algorithm)
        if route.falls_back:
            return (self._native.prepare(signature, 0, layout.ALL_REDUCE, layout.HANDSHAKE, 0, 0),)
        # A batch arrives packed into one tensor.
        collective = COLLECTIVES[call.collective.removesuffix("_coalesced")]
        codes = (collective, ALGORITHMS[route.algorithm], KERNEL_DTYPES[call.dtype], KERNEL_OPS[call.op])
        return (self._native.prepare(signature, call.elements, *codes),)

    def run(self, prepared: Sequence[_C.Prepared], source: int, target: int) -> int:
        return prepared[0].run(source, target)

    def drain(self, seconds: float) -> bool:
        return True

    def device_error(self) -> int:
        return 0

    def name_error(self, code: int) -> str:
        return str(code)

    def close(self) -> None:
        if self._native:
            self._native.close()
        while self._segments:
            self._segments.pop().close()

    forget = close
