"""Host memory shared by file descriptor. It has no name, so nothing is left behind after `kill -9`."""

import ctypes
import mmap
import os


def create(name: str, size: int) -> int:
    """A descriptor of `size` zeroed bytes. Touching them here puts them on this rank's NUMA node."""
    descriptor = os.memfd_create(f"symmcomm-{name}", os.MFD_CLOEXEC)
    try:
        os.posix_fallocate(descriptor, 0, size)  # so that a lack of memory is an error now, not SIGBUS later
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Mapping:
    """Maps a descriptor, which the caller still owns, or -1 for private memory."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.size = size

    def pin(self) -> None:
        """Keeps the memory mapped until the process exits, for a device that may still use it."""
        _pinned.append(self)

    def close(self) -> None:
        if self not in _pinned:
            self.memory.close()


_pinned: list[Mapping] = []
