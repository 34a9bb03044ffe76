"""A call as a user would ask for it: random ones that reach a given kernel, their inputs and results."""

import functools
import math
import random
from dataclasses import dataclass

import torch
from symmcomm._dispatch.calls import ALGORITHMS, Call
from symmcomm._dispatch.choose import Policy, Route, choose
from symmcomm._dispatch.table import ANY_SIZE, Row

from symmcomm._engines.cuda import launches
from symmcomm.kernels import layout
from tests import reference

from .kernels import Kernel

EPS = 1e-5
_FLOAT_BY_WORLD = {2: torch.float32, 4: torch.float16, 8: torch.bfloat16}
_POOL_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Request:
    kernel: Kernel
    world: int
    dtype: torch.dtype
    sizes: tuple[
        int, ...
    ]  # elements: one rank's piece, a batch's tensors, or RMSNorm's rows and their length
    op: str = "sum"
    in_place: bool = False
    blocks: int = 0
    seed: int = 0
    with_marker: bool = False  # the input has the word that means "not arrived yet"

    def __str__(self) -> str:
        how = f"{self.op}, {'in' if self.in_place else 'out of'} place"
        return f"{self.kernel} ({self.dtype}, sizes {list(self.sizes)}, {how})"

    @property
    def normalises(self) -> bool:
        return self.kernel.stem.endswith("rmsnorm")

    @property
    def call(self) -> Call:
        if self.normalises:
            return Call("all_reduce_rmsnorm", self.dtype, math.prod(self.sizes), detail=self.sizes[1])
        if self.kernel.batch:
            return Call(
                "all_reduce_coalesced", self.dtype, sum(self.sizes), self.op, hash(self.sizes) % 2**32
            )
        collective = (
            self.kernel.stem if self.kernel.stem in ("all_gather", "reduce_scatter") else "all_reduce"
        )
        return Call(collective, self.dtype, self.sizes[0], self.op)

    @property
    def route(self) -> Route:
        """The real dispatcher's choice, from a table whose one row names the kernel."""
        algorithm = self.kernel.stem if self.kernel.stem in ALGORITHMS else "one_shot"
        table = (Row(ANY_SIZE, algorithm, self.kernel.language, self.blocks),)
        return choose(Policy(self.world, table, self.kernel.language, has_fallback=False), self.call)


def dtypes(kernel: Kernel) -> tuple[torch.dtype, ...]:
    floats_only = kernel.stem.startswith("push") or kernel.stem.endswith("rmsnorm")
    return reference.FLOATS if floats_only else reference.DTYPES


def usual_dtype(kernel: Kernel, world: int) -> torch.dtype:
    """Each variant costs a compilation, and the protocol is the same in all, so each world size has one."""
    return _FLOAT_BY_WORLD.get(world) or dtypes(kernel)[-1 - (len(kernel.stem) + ord(kernel.stem[0])) % 3]


def draw(rng: random.Random, kernel: Kernel, world: int, dtype: torch.dtype, slot_bytes: int) -> Request:
    """Sizes run from one element to a few blocks, and past a workspace with `slot_bytes` for each rank."""
    threads = launches.variant(world, kernel.stem, kernel.language, dtype).threads
    tile = threads * layout.VECTOR_BYTES * (world if kernel.stem.endswith("two_shot") else 1)
    most = rng.choice((64, tile // 8, tile, 2 * tile, 2 * tile, 3 * tile))

    def elements(most_bytes: int) -> int:
        whole = max(1, rng.randint(most_bytes // 2, most_bytes) // dtype.itemsize)
        return whole if rng.random() < 0.5 else max(whole // 64 * 64, 1)

    if kernel.stem == "handshake":
        sizes: tuple[int, ...] = (0,)
    elif kernel.stem.endswith("rmsnorm"):
        rows = rng.randint(1, 4)
        sizes = (rows, elements(min(most, slot_bytes // rows - layout.VECTOR_BYTES)))
    elif kernel.batch:
        count = rng.choice((1, 2, 5, layout.MAX_SEGMENTS))
        sizes = tuple(elements(max(min(most, slot_bytes) // count - 16, 16)) for _ in range(count))
    else:
        sizes = (elements(most),)
    reduces = kernel.stem in (*ALGORITHMS, "reduce_scatter", "handshake")
    return Request(
        kernel,
        world,
        dtype,
        sizes,
        op=rng.choice(reference.ops_for(dtype)) if reduces else "sum",
        in_place=kernel.batch
        or kernel.stem == "rmsnorm"
        or (kernel.stem in ALGORITHMS and rng.random() < 0.5),
        blocks=rng.choice((0, 0, 1, 2)),
        seed=rng.getrandbits(32),
        with_marker=rng.random() < 0.3,
    )


@dataclass(frozen=True)
class Data:
    """By rank, flat."""

    inputs: list[torch.Tensor]
    results: list[torch.Tensor]
    residual: torch.Tensor | None = None
    weight: torch.Tensor | None = None


@functools.cache
def _pool(dtype: torch.dtype) -> torch.Tensor:
    return reference.inputs(1, _POOL_ELEMENTS, dtype)[0]


@functools.lru_cache(maxsize=16)
def data(request: Request) -> Data:
    rng, world, stem = random.Random(request.seed), request.world, request.kernel.stem

    def values(count: int) -> torch.Tensor:
        start = rng.randrange(_POOL_ELEMENTS)
        pool = _pool(request.dtype)
        return torch.cat([pool[start : start + count], *[pool[:count]] * (count // len(pool) + 1)])[:count]

    inputs = [
        values(request.call.elements * (world if stem == "reduce_scatter" else 1)) for _ in range(world)
    ]
    # A result that is nothing but that word could not be told from a failure's.
    if request.with_marker and request.call.bytes > 8:
        words = inputs[0].nbytes // 4
        start = 4 * rng.randrange(words)
        rng.choice(inputs).view(torch.uint8)[start : start + 4] = 0xFF
    if stem == "all_gather":
        return Data(inputs, [torch.cat(inputs)] * world)
    total = reference.reduce(inputs, request.op)
    if stem == "reduce_scatter":
        return Data(inputs, list(total.chunk(world)))
    if not request.normalises:
        return Data(inputs, [total] * world)
    residual, weight = values(len(total)), values(request.sizes[1])
    new_residual = total + residual
    rows = new_residual.view(request.sizes).float()
    normed = weight * (rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + EPS)).to(request.dtype)
    result = torch.cat([normed.flatten(), new_residual])
    return Data([total] * world if stem == "rmsnorm" else inputs, [result] * world, residual, weight)
