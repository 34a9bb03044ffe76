"""The tensors of one timed collective, and the answer that it must give."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from .. import Communicator
from .._api.internal import COLLECTIVES, Call, Fallback

_PERIOD = 65521  # inputs repeat, to be cheap at any size; a prime, so that misplaced data never lines up
_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "product": torch.mul,
}


@functools.lru_cache(1)
def _pattern(world: int, dtype: torch.dtype, op: str) -> tuple[torch.Tensor, torch.Tensor]:
    """One period of every rank's input, and of the result in rank order."""
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(world, _PERIOD, generator=generator, dtype=torch.float64) * 2 - 1
    if op == "product":
        values = values.sign()
    inputs = values.to(dtype) if dtype.is_floating_point else (values * 100).long().to(dtype)
    wide = inputs.float() if dtype in (torch.float16, torch.bfloat16) else inputs
    result = functools.reduce(_COMBINE[op], wide)
    return inputs, (result / world if op == "avg" else result).to(dtype)


class Workload:
    """All-reduce works in place. As in nccl-tests, `size` counts the larger of the input and the output."""

    def __init__(
        self,
        collective: str,
        size: int,
        dtype: torch.dtype,
        op: str,
        rank: int,
        world: int,
        device: torch.device,
    ) -> None:
        pieces = 1 if collective == "all_reduce" else world
        count = size // dtype.itemsize // pieces
        self.call, self.size = (
            Call(COLLECTIVES[collective], dtype, count, op),
            count * pieces * dtype.itemsize,
        )
        self._world = world
        inputs, result = _pattern(world, dtype, op)

        def tile(period: torch.Tensor, length: int) -> torch.Tensor:
            return period.to(device).repeat(-(-length // _PERIOD))[:length]

        self._input = tile(inputs[rank], count if collective == "all_gather" else count * pieces)
        if collective == "all_gather":
            self._expected = torch.cat([tile(period, count) for period in inputs])
        else:
            self._expected = tile(result.roll(-rank * count if pieces > 1 else 0), count)
        self.source = self._input.clone()
        self.target = self.source if collective == "all_reduce" else torch.empty_like(self._expected)

    def on(self, communicator: Communicator, algorithm: str = "auto") -> Callable[[], object]:
        source, target, op = self.source, self.target, self.call.op
        if self.call.collective.name == "all_gather":
            return lambda: communicator.all_gather(source, out=target)
        if self.call.collective.name == "reduce_scatter":
            return lambda: communicator.reduce_scatter(source, op, out=target)
        return lambda: communicator.all_reduce(source, op, algorithm=algorithm)

    def on_group(self, group: dist.ProcessGroup) -> Callable[[], object]:
        """The backend's own collective, with none of symmcomm's checks before it."""
        source, target, call = self.source, self.target, self.call
        if call.collective.name == "all_reduce" and call.op != "avg":
            op = getattr(dist.ReduceOp, call.op.upper())
            return lambda: dist.all_reduce(source, op, group)
        fallback = Fallback(group, source.device)  # knows each backend's and torch version's spelling
        return lambda: fallback.start(call, call.op, (source, target))()

    def reset(self) -> None:
        self.target.zero_()
        self.source.copy_(self._input)

    def count_wrong(self, exact: bool) -> int:
        """After `reset` and one call. Other libraries round at each step, so they cannot be `exact`."""
        result, dtype = self.target.view(-1), self.call.dtype
        if exact or not dtype.is_floating_point:
            return int(torch.count_nonzero(result != self._expected))
        # There are fewer roundings than ranks, of partial sums no larger than the number of ranks.
        tolerance = torch.finfo(dtype).eps * self._world**2 / 2
        return result.numel() - int(torch.count_nonzero((result - self._expected).abs_() <= tolerance))
