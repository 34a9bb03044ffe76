"""The control block: each rank's record, the abort word and the verdict, laid out in kernels/layout.py."""

import mmap
import struct
import zlib
from dataclasses import dataclass

from .. import _C
from .._shared_memory import Mapping
from ..kernels import layout


@dataclass(frozen=True)
class Record:
    call: int = 0
    signature: int = 0
    done: int = 0
    left: bool = False
    device_error: int = 0
    faults: frozenset[int] = frozenset()
    missing: frozenset[int] = frozenset()


def control_bytes(world: int) -> int:
    return -(-(layout.CONTROL_RECORDS + world * layout.RECORD_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE


class Control(Mapping):
    def __init__(self, descriptor: int, rank: int, world: int) -> None:
        super().__init__(descriptor, control_bytes(world))
        self.rank, self.world = rank, world
        self.abort_address = self.address + layout.CONTROL_ABORT
        self.faults_address = self.address + self._offset(rank, layout.RECORD_FAULTS)

    @staticmethod
    def _offset(rank: int, field: int) -> int:
        return layout.CONTROL_RECORDS + rank * layout.RECORD_BYTES + field

    def _words(self, offset: int, count: int = 1) -> tuple[int, ...]:
        return struct.unpack_from(f"{count}Q", self.memory, offset)

    def _set_words(self, offset: int, count: int) -> frozenset[int]:
        return frozenset(index for index, word in enumerate(self._words(offset, count)) if word)

    def _swap(self, offset: int, expected: int, desired: int) -> int:
        if self.memory.closed:
            raise ValueError("the control block is closed")
        return _C.compare_and_swap(self.address + offset, expected, desired)

    def own(self, field: int) -> int:
        return self._words(self._offset(self.rank, field))[0]

    def set_own(self, field: int, value: int) -> None:
        self._swap(self._offset(self.rank, field), self.own(field), value)

    def record(self, rank: int) -> Record:
        def word(field: int) -> int:
            return self._words(self._offset(rank, field))[0]

        # Each flag is read before what it vouches for.
        faults = self._set_words(self._offset(rank, layout.RECORD_FAULTS), layout.FAULT_POISONED)
        left = bool(word(layout.RECORD_LEFT))
        return Record(
            call=word(layout.RECORD_CALL),
            signature=word(layout.RECORD_SIGNATURE) >> layout.TAG_BITS << layout.TAG_BITS,
            done=word(layout.RECORD_DONE),
            left=left,
            device_error=word(layout.RECORD_DEVICE_ERROR),
            faults=faults,
            missing=self._set_words(self._offset(rank, layout.RECORD_MISSING), self.world),
        )

    def records(self) -> list[Record]:
        return [self.record(rank) for rank in range(self.world)]

    def troubled(self) -> bool:
        """Whether any rank has raised the abort word, or a call of this rank has given up."""
        faults = self._words(self._offset(self.rank, layout.RECORD_FAULTS), layout.FAULT_POISONED)
        return bool(self._words(layout.CONTROL_ABORT)[0]) or any(faults)

    def raise_abort(self) -> None:
        self._swap(layout.CONTROL_ABORT, 0, 1)

    def verdict(self) -> bytes | None:
        winner = self._swap(layout.CONTROL_VERDICT, 0, 0)  # a load that acquires
        if not winner:
            return None
        start, end = self._offset(winner - 1, layout.RECORD_VERDICT), self._offset(winner, 0)
        return zlib.decompressobj().decompress(self.memory[start:end])

    def propose(self, verdict: bytes) -> bytes:
        """Publishes `verdict` unless another rank was first. Returns the one that won."""
        packed = zlib.compress(verdict)
        room = layout.RECORD_BYTES - layout.RECORD_VERDICT
        struct.pack_into(f"{room}s", self.memory, self._offset(self.rank, layout.RECORD_VERDICT), packed)
        self._swap(layout.CONTROL_VERDICT, 0, self.rank + 1)
        return self.verdict() or verdict
