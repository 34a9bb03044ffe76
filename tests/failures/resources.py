"""What a rank's process holds."""

import contextlib
import os
import threading
from pathlib import Path

from tests import virtual_node
from tests.virtual_node import faults


def open_names(rank=None):
    """Of its descriptors and its mappings."""
    names = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            names.append(os.readlink(f"/proc/self/fd/{number}"))
    fields = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return names + [each[5] for each in fields if len(each) == 6]


def held(rank):
    """What a communicator with kernels takes, and must give back."""
    counts = {"shared memory": sum("memfd:symmcomm" in name for name in open_names())}
    if virtual_node.is_active():
        live = faults.counters().live
        kinds = ("allocations", "handles", "reservations", "mappings", "registrations", "streams", "events")
        counts |= {kind: live[kind] for kind in kinds}
    return counts


def everything(rank):
    return held(rank) | {"descriptors": len(os.listdir("/proc/self/fd")), "threads": threading.active_count()}
