"""What the CUDA and CPU engines have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from .._C import Prepared
from .._dispatch.calls import Call
from .._dispatch.choose import Route
from .._dispatch.table import Hardware
from .._health.control import Control

Device = dict[str, Any]  # one rank's description of its device, as JSON


class Engine(Protocol):
    device: torch.device
    push_one_shot_bytes: int

    # Set-up, in the order that the rendezvous calls them.

    def describe(self) -> Device: ...

    def link(self, devices: Sequence[Device]) -> str:
        """The slowest kind of link from this rank to a peer."""

    def hardware(self, devices: Sequence[Device], links: Sequence[str]) -> Hardware: ...

    def allocate(self) -> int:
        """Returns a descriptor, which the caller closes, of this rank's initialised workspace."""

    def attach(self, descriptors: Mapping[int, int], control: Control) -> None: ...

    def load(self, routes: Sequence[tuple[torch.dtype, Route]]) -> None: ...

    def set_timeout(self, seconds: float) -> None: ...

    # Calls.

    def prepare(self, call: Call, route: Route) -> Sequence[Prepared]:
        """All that can be done ahead. It sends nothing. For a fallback route it gives the handshake."""

    def run(self, prepared: Sequence[Prepared], source: int, target: int) -> int:
        """Returns 0, or the CPU engine's fault, or the CUDA driver's error."""

    def drain(self, seconds: float) -> bool:
        """Whether the calls queued on the device finished in that time."""

    def device_error(self) -> int: ...

    def name_error(self, code: int) -> str: ...

    def close(self) -> None:
        """Never raises and never waits for a peer."""

    def forget(self) -> None:
        """Lets go of what a forked child inherited, without touching what the parent uses."""
