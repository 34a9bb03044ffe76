"""The collectives, one record each, and a call of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..kernels.layout import ALL_REDUCE_CODE, SHAPE_COLUMN, SHAPE_ONE, SHAPE_PIECE, SHAPE_ROW, SHAPE_WHOLE
from .algorithms import ALGORITHMS, FALLBACK, LOSSLESS_PUSH, ONE_SHOT, STAGED, SWITCH_TWO_SHOT, Algorithm

# A caller's arguments beside its tensors, unchecked: the op, the algorithm, and any details but "hidden".
How = tuple[Any, ...]
PLAIN: How = "sum", "auto"


class Buffer(NamedTuple):
    """Describes one of a collective's tensor arguments."""

    name: str
    shape: int
    written: bool = False
    optional: bool = False  # it may be None
    dtype: torch.dtype | None = None  # if it is not the source's
    widens: bool = False  # beside a source of half precision it may be fp32
    like: str = "tensor"  # the argument whose dtype and shape a new result takes, if that one is given


@dataclass(frozen=True, eq=False)
class Collective:
    name: str
    code: int  # in the signature, so below 16
    # The first is the source and the second the target, which may be the same memory.
    buffers: tuple[Buffer, ...]
    # If the table names an algorithm that is not here, the first of these of the same sort, push or staged,
    # takes its place.
    algorithms: tuple[Algorithm, ...]
    reduces: bool = True
    details: tuple[str, ...] = ()  # what ranks must agree on, beyond dtype, size and op
    batched: bool = False  # it takes any number of tensors in place, and their sizes are its details
    normalises: bool = False
    gpu_bytes: int | None = None  # larger messages fall back by default, whatever the table says
    pushed_bytes: int | None = None  # larger messages are staged where all-reduce takes a two-shot push

    @cached_property
    def index(self) -> dict[str, int]:
        """Gives each buffer's position among the arguments, and among a launch's addresses."""
        return {buffer.name: index for index, buffer in enumerate(self.buffers)}

    @cached_property
    def results(self) -> dict[int, Buffer]:
        """Gives each result by its position."""
        return {index: each for index, each in enumerate(self.buffers) if each.written and not self.batched}

    def model_for(self, result: Buffer, tensors: Sequence[Any]) -> Any:
        """Returns the argument from which a new result is made."""
        return tensors[0] if (like := tensors[self.index[result.like]]) is None else like

    def is_like_an_input(self, buffer: Buffer) -> bool:
        """Returns whether it is a result that has the shape and the dtype of its `like`."""
        return buffer in self.results.values() and buffer.shape == self.buffers[0].shape and not buffer.dtype

    def pieces(self, name: str, world: int) -> int:
        """Returns how many ranks' pieces a buffer holds."""
        return world if self.buffers[self.index[name]].shape == SHAPE_WHOLE else 1


_PIECE_IN, _PIECE_OUT = Buffer("tensor", SHAPE_PIECE), Buffer("out", SHAPE_PIECE, written=True)
_REDUCTIONS = tuple(each for each in ALGORITHMS.values() if each is not FALLBACK)
_UNICAST = tuple(each for each in _REDUCTIONS if not each.multicast)

ALL_REDUCE = Collective("all_reduce", ALL_REDUCE_CODE, (_PIECE_IN, _PIECE_OUT), _REDUCTIONS)
ALL_GATHER = Collective(
    "all_gather",
    1,
    (_PIECE_IN, Buffer("out", SHAPE_WHOLE, written=True)),
    (
        replace(STAGED, stem="all_gather", dtypes=None),
        replace(LOSSLESS_PUSH, stem="push_all_gather"),
    ),
    reduces=False,
    pushed_bytes=2 << 20,  # its push copies the whole output after the exchange, and the other during it
)
REDUCE_SCATTER = Collective(
    "reduce_scatter",
    2,
    (Buffer("tensor", SHAPE_WHOLE), _PIECE_OUT),
    (
        replace(STAGED, stem="reduce_scatter", slotted=True),
        replace(LOSSLESS_PUSH, stem="push_reduce_scatter", dtypes=ONE_SHOT.dtypes),
    ),
)
ALL_REDUCE_RMSNORM = Collective(
    "all_reduce_rmsnorm",
    3,
    (
        *(_PIECE_IN, _PIECE_OUT),
        Buffer("residual", SHAPE_PIECE, optional=True, widens=True),
        Buffer("weight", SHAPE_ROW, widens=True),
        Buffer("residual_out", SHAPE_PIECE, written=True, widens=True, like="residual"),
    ),
    (*_UNICAST, SWITCH_TWO_SHOT),
    details=("hidden", "eps", "weight_offset", "round_once"),
    normalises=True,
)
ALL_REDUCE_RMSNORM_FP8 = replace(
    ALL_REDUCE_RMSNORM,
    name="all_reduce_rmsnorm_fp8",
    code=8,
    buffers=(
        _PIECE_IN,
        _PIECE_OUT._replace(dtype=torch.float8_e4m3fn),
        *ALL_REDUCE_RMSNORM.buffers[2:],
        Buffer("scale", SHAPE_ONE, optional=True, dtype=torch.float32),
        Buffer("scales", SHAPE_COLUMN, written=True, dtype=torch.float32),
    ),
    details=("hidden", "eps", "scale", "weight_offset", "round_once"),  # a scale that is no number is 0
)
ALL_REDUCE_COALESCED = replace(
    ALL_REDUCE, name="all_reduce_coalesced", code=4, algorithms=_UNICAST, batched=True
)
BARRIER = Collective("barrier", 5, (), (replace(FALLBACK, name=ONE_SHOT.name, code=ONE_SHOT.code),), False)
# Stands for a call on tensors that only the process group can take, so that all ranks notice if one has them.
FOREIGN = Collective("a call on a sparse or wrapped tensor", 6, (), (), reduces=False)
BROADCAST = Collective(
    "broadcast",
    7,
    (_PIECE_IN, _PIECE_OUT),
    (
        replace(STAGED, stem="broadcast", dtypes=None, reads_heap=False),
        replace(LOSSLESS_PUSH, stem="push_broadcast"),
    ),
    reduces=False,
    details=("src",),
    gpu_bytes=1 << 20,  # every copy leaves through the root's link, which NCCL's ring spares
)

COLLECTIVES = {each.name: each for each in list(globals().values()) if isinstance(each, Collective)}


class Call(NamedTuple):
    """All that decides how a call runs. Every rank's must be the same."""

    collective: Collective
    dtype: torch.dtype = torch.uint8
    elements: int = 0  # of one rank's piece: the input of all_gather, the output of reduce_scatter
    op: str = "sum"
    details: tuple[float, ...] = ()
    dtypes: tuple[torch.dtype | None, ...] = ()  # of a norm's buffers, with None for one that is left out

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def message_bytes(self, world: int) -> int:
        """Returns the size of the largest buffer."""
        whole = any(buffer.shape == SHAPE_WHOLE for buffer in self.collective.buffers)
        return self.bytes * (world if whole else 1)

    def result_bytes(self, rank: int, world: int) -> int:
        """Returns the size of the target, which a failure fills with NaN. A root's is never written."""
        return 0 if self.is_root(rank) else self.bytes * self.collective.pieces("out", world)

    def is_root(self, rank: int) -> bool:
        return self.detail("src", -1) == rank

    def detail(self, name: str, default: float = 0) -> float:
        return dict(zip(self.collective.details, self.details, strict=False)).get(name, default)

    def has(self, name: str) -> bool:
        """Returns whether a norm's optional buffer is given."""
        return name in self.collective.index and self.dtypes[self.collective.index[name]] is not None

    def buffer_dtype(self, name: str) -> torch.dtype:
        """Returns a buffer's dtype, or the usual one if it is left out or the call does not say."""
        index = self.collective.index[name]
        return (self.dtypes and self.dtypes[index]) or self.collective.buffers[index].dtype or self.dtype

    def part_bytes(self) -> list[int]:
        """Returns the size of each tensor in a batch."""
        return [int(count) * self.dtype.itemsize for count in self.details]
