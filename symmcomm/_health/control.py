"""The control block: each rank's record, the abort word and the verdict, laid out in kernels/layout.py."""

import functools
import mmap
import pickle
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import _C
from .._base import shared_memory
from .._plan.signature import SELF_TEST
from ..kernels import layout
from . import waits

_NOTE = struct.Struct(f"{layout.NOTE_BYTES}s")
_WORD = struct.Struct("Q")


@dataclass(frozen=True)
class Record:
    call: int = 0
    signature: int = 0
    done: int = 0
    left: bool = False
    device_error: int = 0
    faults: frozenset[int] = frozenset()
    missing: frozenset[int] = frozenset()
    tests: int = 0
    timeout: float = 0  # in seconds; that of the call which timed out, if one did
    refused: int = 0
    noted: tuple[int, str] = (0, "")  # a digested signature, and the size that it stands for
    reason: str = ""

    @property
    def number(self) -> int:
        """Of its last call, as the user counts them."""
        return max(self.call - self.tests, 0)


def control_bytes(world: int) -> int:
    arrivals = world * layout.ARRIVALS_BYTES if world <= layout.MAX_CPU_RANKS else 0  # more never share it
    return -(-(layout.record_offset(world) + arrivals) // mmap.PAGESIZE) * mmap.PAGESIZE


def _arrivals_offset(world: int, rank: int, field: int) -> int:
    return layout.record_offset(world) + rank * layout.ARRIVALS_BYTES + field


class Control:
    def __init__(self, descriptor: int, rank: int, world: int) -> None:
        self.memory = shared_memory.attach(descriptor, control_bytes(world))
        self.rank, self.world = rank, world
        gap = layout.record_offset(rank, layout.RECORD_FAULTS) - layout.CONTROL_ABORT - 8
        self._trouble = struct.Struct(
            f"Q{gap}x{layout.FAULT_POISONED}Q"
        )  # the abort word, and this rank's faults

    def close(self) -> None:
        """Goes on with a private copy, so that a thread which is late to notice needs no check."""
        private = shared_memory.attach(-1, len(self.memory))
        private[:] = self.memory
        self.memory = private

    def _words(self, offset: int, count: int = 1) -> tuple[int, ...]:
        return struct.unpack_from(f"{count}Q", self.memory, offset)

    def _set_words(self, offset: int, count: int) -> frozenset[int]:
        return frozenset(index for index, word in enumerate(self._words(offset, count)) if word)

    def _swap(self, offset: int, expected: int, desired: int) -> int:
        return _C.compare_and_swap(self.memory, offset, expected, desired)

    def word(self, rank: int, field: int) -> int:
        return self._words(layout.record_offset(rank, field))[0]

    def own(self, field: int) -> int:
        return self.word(self.rank, field)

    def _store(self, offset: int, value: int) -> None:
        """Writes a word that no other process writes, whole and after all earlier ones."""
        _C.compare_and_swap(self.memory, offset, _WORD.unpack_from(self.memory, offset)[0], value)

    def set_own(self, field: int, value: int) -> None:
        self._store(layout.record_offset(self.rank, field), value)

    def set_timeout(self, seconds: float) -> None:
        self.set_own(layout.RECORD_TIMEOUT, round(seconds * 1e9))

    def note_seen(self, calls: Sequence[tuple[int, int]]) -> None:
        """Takes what `Engine.look` returns."""
        for rank, (call, signature) in enumerate(calls):
            if call > self.own(layout.RECORD_SEEN + 16 * rank):
                self.set_own(layout.RECORD_SEEN + 16 * rank + 8, signature)
                self.set_own(layout.RECORD_SEEN + 16 * rank, call)

    def last_call(self, rank: int) -> tuple[int, ...]:
        """Returns a rank's last call and its signature, by its own record or by what any rank has seen."""
        offsets = [layout.record_offset(rank, layout.RECORD_CALL)]
        if self.world <= layout.MAX_GPU_RANKS:
            offsets += (
                layout.record_offset(peer, layout.RECORD_SEEN + 16 * rank) for peer in range(self.world)
            )
        calls = (self._words(offset, 2) for offset in offsets)
        # A pair that is half written has a signature with another call's tag.
        return max(calls, key=lambda pair: (pair[0], (pair[0] - pair[1]) % (1 << layout.TAG_BITS) == 0))

    def waited(self, rank: int) -> list[float]:
        """Returns the seconds that `rank` has waited for each one; on a GPU, as of its last look."""
        on_cpu = self._words(layout.record_offset(rank, layout.RECORD_WAITED), self.world)
        slots = layout.MAX_GPU_RANKS
        on_gpu = self._words(layout.record_offset(rank, layout.RECORD_HEADER + layout.WAITED), 2 * slots)
        return [
            (own + sum(on_gpu[peer::slots] if peer < slots else ())) / 1e9 for peer, own in enumerate(on_cpu)
        ]

    def tally(self) -> waits.Tally:
        """Returns the tally of this rank's waits in the kernels; on a GPU, as of its last look."""
        places = layout.RECORD_TALLY, layout.RECORD_HEADER + layout.TALLY
        on_cpu, on_gpu = (self._words(layout.record_offset(self.rank, each), waits.WORDS) for each in places)
        return waits.Tally(max(on_cpu, on_gpu))  # the other one is all zero

    def clear_tally(self) -> None:
        for offset in range(0, layout.TALLY_BYTES, 8):
            self.set_own(layout.RECORD_TALLY + offset, 0)

    def last_forwarded(self) -> int:
        """Returns the number of the last forwarded collective to which this rank has come."""
        return self._words(_arrivals_offset(self.world, self.rank, layout.ARRIVALS_COLLECTIVES))[0]

    def add_forwarded_wait(self, peer: int, waited_ns: int) -> None:
        offset = _arrivals_offset(self.world, self.rank, layout.ARRIVALS_WAITED + 8 * peer)
        self._store(offset, self._words(offset)[0] + waited_ns)

    def waited_in_forwarded(self, rank: int) -> list[float]:
        """Returns the seconds that `rank` has waited for each one in forwarded collectives."""
        if self.world > layout.MAX_CPU_RANKS:
            return [0.0] * self.world
        offset = _arrivals_offset(self.world, rank, layout.ARRIVALS_WAITED)
        return [each / 1e9 for each in self._words(offset, self.world)]

    def write_note(self, field: int, text: str) -> None:
        _NOTE.pack_into(self.memory, layout.record_offset(self.rank, field), text.encode())

    def record(self, rank: int) -> Record:
        word = functools.partial(self.word, rank)

        def note(field: int) -> str:
            (text,) = _NOTE.unpack_from(self.memory, layout.record_offset(rank, field))
            return str(text.rstrip(b"\0").decode(errors="ignore"))

        # Each flag is read before what it vouches for.
        faults = self._set_words(layout.record_offset(rank, layout.RECORD_FAULTS), layout.FAULT_POISONED)
        left = bool(word(layout.RECORD_LEFT))
        call, signature = self.last_call(rank)
        return Record(
            call=call,
            signature=signature >> layout.TAG_BITS << layout.TAG_BITS & ~SELF_TEST,
            done=call if left else word(layout.RECORD_DONE),
            left=left,
            device_error=word(layout.RECORD_DEVICE_ERROR),
            faults=faults,
            missing=self._set_words(layout.record_offset(rank, layout.RECORD_MISSING), self.world),
            tests=word(layout.RECORD_TESTS),
            timeout=(word(layout.RECORD_EXPIRED) or word(layout.RECORD_TIMEOUT)) / 1e9,
            refused=word(layout.RECORD_REFUSED),
            noted=(word(layout.RECORD_NOTED), note(layout.RECORD_CALL_NOTE)),
            reason=note(layout.RECORD_REASON_NOTE),
        )

    def records(self) -> list[Record]:
        return [self.record(rank) for rank in range(self.world)]

    def faults(self) -> frozenset[int]:
        """Returns the reasons for which this rank's calls have given up."""
        return self._set_words(layout.record_offset(self.rank, layout.RECORD_FAULTS), layout.FAULT_POISONED)

    def troubled(self) -> bool:
        """Returns whether any rank has raised the abort word, or a call of this rank has given up."""
        return any(self._trouble.unpack_from(self.memory, layout.CONTROL_ABORT))

    def raise_abort(self) -> None:
        self._swap(layout.CONTROL_ABORT, 0, 1)

    def verdict(self) -> Any:
        """Returns the verdict that a rank has published, if any."""
        if not (winner := self._swap(layout.CONTROL_VERDICT, 0, 0)):  # a load that acquires
            return None
        start, end = layout.record_offset(winner - 1, layout.RECORD_VERDICT), layout.record_offset(winner)
        return pickle.loads(zlib.decompressobj().decompress(self.memory[start:end]))

    def propose(self, verdict: object) -> Any:
        """Publishes `verdict` unless another rank was first. Returns the one that won."""
        offset, packed = (
            layout.record_offset(self.rank, layout.RECORD_VERDICT),
            zlib.compress(pickle.dumps(verdict)),
        )
        struct.pack_into(f"{layout.RECORD_BYTES - layout.RECORD_VERDICT}s", self.memory, offset, packed)
        self._swap(layout.CONTROL_VERDICT, 0, self.rank + 1)
        return self.verdict()
