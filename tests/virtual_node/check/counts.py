"""What one call does, counted, and the targets that the counts must meet. None of it is a time."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from symmcomm.kernels import layout

from . import kernels, requests
from .kernels import Kernel
from .machine import Finding, Machine, Rules
from .ranks import Ranks, Setup
from .requests import Request
from .schedule import ARCHS

KIB = 1024
_HIDDEN = 4096
_LINK_TOLERANCE, _LINK_FROM_BYTES = 0.02, 64 * KIB
_MOST_TRITON_INSTRUCTIONS = 1.3
_PUSH_CROSSINGS = {"push_one_shot": 1, "push_rmsnorm": 1, "push_two_shot": 2}


@dataclass(frozen=True)
class Count:
    """Each figure is the largest among the ranks."""

    kernel: Kernel
    world: int
    size: int  # N, in bytes
    crossings: int  # on the critical path
    link_bytes: int
    system_fences: int  # releases, acquires and fences at system scope
    widths: tuple[int, ...]  # of global accesses, in bytes
    instructions: int  # of PTX, for each warp its busiest lane's

    @property
    def designed_link_bytes(self) -> float:
        stem = self.kernel.stem
        if stem == "broadcast":  # a link's bytes count for the rank that moves them, and the root moves none
            return self.size
        copies = 0 if stem == "rmsnorm" else 2 / self.world if stem.endswith("two_shot") else 1
        return copies * (self.world - 1) * self.size


def count(kernel: Kernel, world: int, size: int) -> Count:
    """One sum of aligned tensors, on a GPU with room for the largest grid."""
    dtype = requests.usual_dtype(kernel, world)
    elements = size // dtype.itemsize
    hidden = min(elements, _HIDDEN)
    sizes = (elements // hidden, hidden) if kernel.stem.endswith("rmsnorm") else (elements,)
    request = Request(kernel, world, dtype, sizes, in_place=requests.always_in_place(kernel))
    slot_bytes = size + -size % layout.SHARD_ALIGNMENT
    setup = Setup(world, ARCHS[world], slot_bytes, layout.MAX_BLOCKS, timeout_ns=0, misaligns=False)
    with Machine(world, 0, Rules(stale_percent=0)) as machine:
        ranks = Ranks(machine, setup, random.Random(0), lambda variant: kernels.program(variant, setup.arch))
        outcomes = ranks.call(request)
        machine.finish()
        if not all(outcome.succeeded() for outcome in outcomes):
            raise Finding("wrong result", f"{request} gave NaN")
        each = [machine.counts(rank) for rank in ranks.all]
    return Count(
        kernel,
        world,
        size,
        crossings=max(counts.crossings for counts in each),
        link_bytes=max(counts.link_bytes for counts in each),
        system_fences=max(counts.system_fences for counts in each),
        widths=tuple(width for width in range(17) if any(counts.bytes_by_width[width] for counts in each)),
        instructions=max(counts.instructions for counts in each),
    )


def _cuda_twin(row: Count, rows: Sequence[Count]) -> Count | None:
    wanted = (row.kernel._replace(language="cuda"), row.world, row.size)
    twins = (other for other in rows if (other.kernel, other.world, other.size) == wanted)
    return next(twins, None) if row.kernel.language == "triton" else None


def misses(rows: Sequence[Count]) -> Iterator[str]:
    for row in rows:
        name = f"{row.kernel} at {row.world} ranks and {row.size // KIB} KiB"
        crossings = _PUSH_CROSSINGS.get(row.kernel.stem)
        if crossings and (row.crossings, row.system_fences) != (crossings, 0):
            yield f"{name} has {row.crossings} crossings and {row.system_fences} system fences"
        designed = row.designed_link_bytes
        if row.size >= _LINK_FROM_BYTES and abs(row.link_bytes - designed) > _LINK_TOLERANCE * designed:
            yield f"{name} moves {row.link_bytes} link bytes, and its design {designed:.0f}"
        if twin := _cuda_twin(row, rows):
            if (row.crossings, row.widths) != (twin.crossings, twin.widths):
                yield f"{name} differs from CUDA's in its crossings or access widths"
            if (ratio := row.instructions / twin.instructions) > _MOST_TRITON_INSTRUCTIONS:
                yield f"{name} executes {ratio:.2f}x the instructions of CUDA's"


def table(rows: Sequence[Count]) -> str:
    lines = [
        "| Kernel | Ranks | KiB | Crossings | Link bytes | Of design | System fences"
        " | Widths | Instructions | Of CUDA |",
        "|---|" + "--:|" * 9,
    ]
    for row in rows:
        twin, designed = _cuda_twin(row, rows), row.designed_link_bytes
        cells = (
            *(row.kernel, row.world, row.size // KIB, row.crossings, row.link_bytes),
            f"{row.link_bytes / designed:.3f}" if designed else "",
            *(row.system_fences, ", ".join(map(str, row.widths)), row.instructions),
            f"{row.instructions / twin.instructions:.2f}" if twin else "",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)
