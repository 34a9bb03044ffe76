"""From a call to its kernel launches: pure functions that need no GPU.

The grid, and so which block owns which bytes, depends only on what all ranks share.
"""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..._dispatch.calls import KERNEL_DTYPES, KERNEL_OPS, Call
from ..._dispatch.choose import Route
from ...kernels import layout
from .compiler import Variant

_LARGEST_REGION = 1 << 30  # offsets within a launch are signed 32-bit
_PUSH_BLOCKS, _PUSH_THREADS = layout.MAX_BLOCKS, 256
_BARRIER_BLOCKS, _BARRIER_THREADS = 64, 512
_NORM_BLOCKS = 64  # one fills a multiprocessor, and a second communicator's grid must fit beside them
_NORM_THREADS = 512  # fixes the order in which a row's squares are added, so both norm kernels share it


@dataclass(frozen=True)
class Geometry:
    """Where a communicator's memory lies, as one rank's GPU sees it."""

    rank: int
    world: int
    workspaces: int
    workspace_bytes: int
    region_bytes: int
    state: int
    control: int
    max_blocks: int  # that fit on every rank's device at once
    timeout_ns: int = 0


@dataclass(frozen=True)
class Launch:
    """The `source`, `target` and `result` words are offsets: the launcher adds the tensors' addresses."""

    variant: Variant
    blocks: int
    words: tuple[int, ...]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def region_bytes(workspace_bytes: int, world: int) -> int:
    """A region splits into one aligned slot per rank."""
    unit = world * layout.SHARD_ALIGNMENT
    return min((workspace_bytes - layout.HEADER_BYTES) // layout.REGIONS, _LARGEST_REGION) // unit * unit


def capacity(geometry: Geometry, stem: str) -> int:
    """The most bytes of one rank's piece that one launch takes."""
    slots = geometry.world if stem in ("push_one_shot", "push_rmsnorm", "reduce_scatter") else 1
    return geometry.region_bytes // slots


def variant(world: int, stem: str, kernels: str, dtype: torch.dtype, batch: bool = False) -> Variant:
    threads = _PUSH_THREADS if stem.startswith("push") else _BARRIER_THREADS
    code = layout.FLOAT32 if stem == "all_gather" else KERNEL_DTYPES[dtype]  # it only moves bytes
    return Variant(stem, kernels, code, world, _NORM_THREADS if stem.endswith("rmsnorm") else threads, batch)


def _words(geometry: Geometry, **given: int) -> tuple[int, ...]:
    values = vars(geometry) | given
    return tuple(values.get(name, 0) for name in layout.ARGUMENTS)


def _blocks(geometry: Geometry, kernel: Variant, route: Route, size: int) -> int:
    owned = _round_up(size, geometry.world * layout.SHARD_ALIGNMENT) // geometry.world
    wanted = -(
        -(owned if kernel.stem.endswith("two_shot") else size) // (kernel.threads * layout.VECTOR_BYTES)
    )
    default = _PUSH_BLOCKS if kernel.stem.startswith("push") else _BARRIER_BLOCKS
    return min(wanted, route.blocks or default, geometry.max_blocks)


def handshake(geometry: Geometry, signature: int) -> Launch:
    return Launch(
        Variant("handshake", "cuda", 0, geometry.world, 32), 1, _words(geometry, signature=signature)
    )


def poison(geometry: Geometry) -> Launch:
    return Launch(Variant("poison", "cuda", 0, 1, 32), 1, _words(geometry))


def collective(geometry: Geometry, call: Call, route: Route) -> list[Launch]:
    """An all-reduce, all-gather or reduce-scatter: one launch, or one per chunk beyond the workspace."""
    signature = call.signature(route.algorithm)
    if route.falls_back or not call.elements:
        return [handshake(geometry, signature)]
    stem = route.algorithm if call.collective.startswith("all_reduce") else call.collective
    kernel, chunk = variant(geometry.world, stem, route.kernels, call.dtype), capacity(geometry, stem)
    launches = []
    for start in range(0, call.bytes, chunk):
        size = min(chunk, call.bytes - start)
        words = _words(
            geometry,
            source=start,
            target=start,
            bytes=size,
            stride=call.bytes,
            result_bytes=call.bytes * (geometry.world if stem == "all_gather" else 1),
            continues=int(start > 0),
            signature=signature,
            op=KERNEL_OPS[call.op],
        )
        launches.append(Launch(kernel, _blocks(geometry, kernel, route, size), words))
    return launches


def batch(geometry: Geometry, call: Call, route: Route, segments: Sequence[tuple[int, int]]) -> Launch | None:
    """All-reduces (address, bytes) segments in place, or gives None if they do not fit one launch."""
    ends = list(itertools.accumulate(_round_up(size, layout.VECTOR_BYTES) for _, size in segments))
    if not 0 < len(segments) <= layout.MAX_SEGMENTS or ends[-1] > capacity(geometry, route.algorithm):
        return None
    kernel = variant(geometry.world, route.algorithm, "cuda", call.dtype, batch=True)
    words = _words(
        geometry, bytes=ends[-1], signature=call.signature(route.algorithm), op=KERNEL_OPS[call.op]
    )
    table = [(*segment, end) for segment, end in zip(segments, ends, strict=True)]
    table += [(0, 0, 2**32 - 1)] * (layout.MAX_SEGMENTS - len(table))
    return Launch(kernel, _blocks(geometry, kernel, route, ends[-1]), (*words, *itertools.chain(*table)))


def can_push_rows(geometry: Geometry, call: Call) -> bool:
    row = _round_up(call.detail * call.dtype.itemsize, layout.VECTOR_BYTES)
    return call.elements // call.detail * row <= capacity(geometry, "push_rmsnorm")


def rmsnorm(
    geometry: Geometry, call: Call, fused: bool, residual: int, weight: int, target: int, eps: float
) -> Launch:
    """`target` gets the normed rows, then the new residual. Unless `fused`, the source is the sum."""
    rows = call.elements // call.detail
    words = _words(
        geometry,
        bytes=call.bytes,
        stride=call.detail * call.dtype.itemsize,
        result_bytes=2 * call.bytes,
        signature=call.signature("push_one_shot"),
    )
    (eps_bits,) = struct.unpack("I", struct.pack("f", eps))
    extra = {"residual": residual, "weight": weight, "new_residual": target + call.bytes, "eps": eps_bits}
    return Launch(
        variant(geometry.world, "push_rmsnorm", "triton", call.dtype)
        if fused
        else variant(1, "rmsnorm", "triton", call.dtype),
        min(rows, _NORM_BLOCKS, geometry.max_blocks) if fused else rows,
        (*words, *(extra[name] for name in layout.NORM_ARGUMENTS)),
    )
