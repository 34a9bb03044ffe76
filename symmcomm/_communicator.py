"""The public communicator. It checks arguments and hands the rest on."""

import itertools
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from ._collectives import Collectives
from ._dispatch.calls import Call
from ._dispatch.choose import Plan, choose
from ._engines.fallback import Fallback
from ._environment import configure_logging
from ._options import Options, check_options, resolve_group
from ._pipeline import Pipeline
from ._rendezvous.meet import meet
from ._tensors import check_apart, check_disjoint, check_like, check_tensor, check_writable, op_name
from ._work import Work

Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType

# The open communicators, by the names under which compiled graphs know them.
by_handle: dict[str, "Communicator"] = {}
_numbers = itertools.count()


class Communicator:
    """Collectives among the ranks of one machine, on one device each.

    Every rank constructs it together, then makes the same calls in the same order. Use one communicator
    for each stream that runs concurrently. It stays open until `close()` or exit.

    Args:
        group: The process group; the default one if `None`. Only its store and the fallback are used.
        device: `"cpu"` or a CUDA device. The default is the current CUDA device, if there is one.
        kernels: The GPU kernels' language: `"auto"`, `"triton"` or `"cuda"`.
        fallback: What takes the calls that the kernels do not: `True` for the group's own backend,
            another process group, or `False` to send large messages through the kernels in chunks.
        max_bytes: Larger messages go to the fallback. By default the dispatch table decides.
        workspace_bytes: The shared memory per rank. Larger messages are chunked.
        timeout: How long a call waits for a peer, in seconds or as a `timedelta`; 600 s by default.
            A peer's death is noticed at once.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        *,
        kernels: str = "auto",
        fallback: bool | dist.ProcessGroup = True,
        max_bytes: int | None = None,
        workspace_bytes: int | None = None,
        timeout: float | timedelta | None = None,
    ) -> None:
        group = resolve_group(group)
        options = check_options(
            group,
            group.rank(),
            group.size(),
            device,
            kernels=kernels,
            fallback=fallback,
            max_bytes=max_bytes,
            workspace_bytes=workspace_bytes,
            timeout=timeout,
        )
        self._start(group.get_group_store(), options)

    @classmethod
    def from_store(
        cls,
        store: dist.Store,
        rank: int,
        world_size: int,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> "Communicator":
        """Builds a communicator with no process group. The store is not needed once this returns.

        It takes the constructor's options, but `fallback` defaults to `False`. Give each set of ranks
        its own store or `PrefixStore`.
        """
        if not isinstance(store, dist.Store):
            raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")
        communicator = cls.__new__(cls)
        communicator._start(store, check_options(None, rank, world_size, device, **options))
        return communicator

    def _start(self, store: dist.Store, options: Options) -> None:
        configure_logging()
        self._options = options
        fallback = None if options.fallback is None else Fallback(options.fallback, options.device)
        meeting = meet(store, options)
        self._hardware = meeting.hardware
        self._pipeline = Pipeline(options, meeting)
        self._collectives = Collectives(meeting.policy, self._pipeline, fallback)
        self._repeat = self._pipeline.shortcut.all_reduce
        self._handle = f"communicator {next(_numbers)}"
        by_handle[self._handle] = self

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._options.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._options.world

    @property
    def device(self) -> torch.device:
        """The device that every tensor must be on."""
        return self._options.device

    def _accept(self, tensor: Any) -> None:
        self._pipeline.check_open()
        check_tensor("tensor", tensor, self.device)

    @overload
    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: Op = ...,
        *,
        out: torch.Tensor | None = ...,
        algorithm: str = ...,
        async_op: Literal[False] = ...,
    ) -> torch.Tensor: ...

    @overload
    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: Op = ...,
        *,
        out: torch.Tensor | None = ...,
        algorithm: str = ...,
        async_op: Literal[True],
    ) -> dist.Work: ...

    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: Op = "sum",
        *,
        out: torch.Tensor | None = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> torch.Tensor | dist.Work:
        """Combines `tensor` across the ranks, in rank order. On a GPU it runs on the current stream.

        It works in place, unless `out` is given; then the input is never written. `op` is `"sum"`,
        `"avg"`, `"max"`, `"min"` or a `ReduceOp`. `algorithm` forces one of `Plan`'s.
        Returns the result tensor, or with `async_op` a `Work`.
        """
        if is_dynamo_compiling():
            from ._integrations import traced

            if async_op:
                return traced.eagerly(self._all_reduce, tensor, op, out, algorithm, async_op)
            return traced.all_reduce(self, tensor, op, out, algorithm)
        if not async_op:
            try:
                status = self._repeat(tensor, op, out, algorithm)
            except BaseException:
                self._pipeline.interrupted()
                raise
            if status == 0:
                return tensor if out is None else out
            if status:
                self._pipeline.fail(status, tensor if out is None else out)
        return self._all_reduce(tensor, op, out, algorithm, async_op)

    def _all_reduce(
        self, tensor: torch.Tensor, op: Op, out: torch.Tensor | None, algorithm: str, async_op: bool
    ) -> torch.Tensor | Work:
        self._accept(tensor)
        if not isinstance(algorithm, str):
            raise TypeError(f"algorithm must be a string, not {algorithm!r}")
        if out is None:
            check_writable("tensor", tensor)
        else:
            self._check_out(out, tensor, tensor.shape)
            check_apart(tensor, out, 0)
        target = tensor if out is None else out
        call = Call("all_reduce", tensor.dtype, tensor.numel(), op_name(op, tensor.dtype))
        work = self._pipeline.submit(self._collectives.single(call, op, algorithm, tensor, target), async_op)
        self._collectives.remember(call, op, algorithm, tensor)
        return target if work is None else work

    @staticmethod
    def _check_out(out: torch.Tensor, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
        check_like("out", out, tensor, shape)
        check_writable("out", out)

    def all_reduce_coalesced(
        self, tensors: Iterable[torch.Tensor], op: Op = "sum", *, async_op: bool = False
    ) -> list[torch.Tensor] | dist.Work:
        """All-reduces each tensor in place, with one collective per dtype.

        An empty list sends nothing. Returns the tensors, or with `async_op` a `Work`.
        """
        if is_dynamo_compiling():
            from ._integrations import traced

            if async_op:
                return traced.eagerly(self.all_reduce_coalesced, tensors, op, async_op=True)
            return traced.all_reduce_coalesced(self, tensors, op)
        self._pipeline.check_open()
        if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
            raise TypeError(f"tensors must be a list of tensors, not {type(tensors).__name__}")
        tensors = list(tensors)
        for index, tensor in enumerate(tensors):
            check_tensor(f"tensors[{index}]", tensor, self.device)
            check_writable(f"tensors[{index}]", tensor)
        check_disjoint(tensors)
        if not tensors:
            return Work(tensors, lambda seconds: True, None) if async_op else tensors
        work = self._pipeline.submit(self._collectives.coalesced(tensors, op), async_op)
        return tensors if work is None else work

    def all_gather(self, tensor: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """Joins every rank's `tensor` along dimension 0, in rank order. A scalar counts as one row.

        `tensor` may be this rank's own piece of `out`.
        """
        if is_dynamo_compiling():
            from ._integrations import traced

            return traced.all_gather(self, tensor, out)
        self._accept(tensor)
        piece = torch.atleast_1d(tensor)
        shape = (len(piece) * self.world_size, *piece.shape[1:])
        if out is None:
            out = piece.new_empty(shape)
        else:
            self._check_out(out, piece, shape)
            check_apart(piece, out, self.rank)
        call = Call("all_gather", piece.dtype, piece.numel())
        self._pipeline.submit(self._collectives.single(call, "sum", "auto", piece, out))
        return out

    def reduce_scatter(
        self, tensor: torch.Tensor, op: Op = "sum", *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Combines `tensor` across the ranks, and returns this rank's piece along dimension 0.

        `out` may be this rank's own piece of `tensor`.
        """
        if is_dynamo_compiling():
            from ._integrations import traced

            return traced.reduce_scatter(self, tensor, op, out)
        self._accept(tensor)
        if tensor.dim() == 0 or len(tensor) % self.world_size:
            raise ValueError(
                f"dimension 0 of shape {tuple(tensor.shape)} does not divide among {self.world_size} ranks"
            )
        shape = (len(tensor) // self.world_size, *tensor.shape[1:])
        if out is None:
            out = tensor.new_empty(shape)
        else:
            self._check_out(out, tensor, shape)
            check_apart(out, tensor, self.rank)
        call = Call("reduce_scatter", tensor.dtype, out.numel(), op_name(op, tensor.dtype))
        self._pipeline.submit(self._collectives.single(call, op, "auto", tensor, out))
        return out

    def all_reduce_rmsnorm(
        self, tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sums `tensor` across the ranks, adds `residual`, and applies RMSNorm over the last dimension.

        Returns `(normed, new_residual)` and writes no argument. `new_residual` has the bits of the
        unfused steps; the norm is computed in fp32, as Llama's is.
        """
        if is_dynamo_compiling():
            from ._integrations import traced

            return traced.all_reduce_rmsnorm(self, tensor, residual, weight, eps)
        both = self._all_reduce_rmsnorm(tensor, residual, weight, eps)
        return both[0], both[1]

    def _all_reduce_rmsnorm(
        self, tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        self._accept(tensor)
        if tensor.dim() == 0 or not tensor.is_floating_point():
            raise ValueError(
                f"RMSNorm needs floating-point rows, not {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        check_like("residual", residual, tensor, tensor.shape)
        check_like("weight", weight, tensor, tensor.shape[-1:])
        if not isinstance(eps, int | float):
            raise TypeError(f"eps must be a number, not {type(eps).__name__}")
        if not 0 <= eps <= torch.finfo(torch.float32).max:
            raise ValueError(f"eps must be finite and not negative, not {eps}")
        job = self._collectives.rmsnorm(tensor, residual, weight, eps)
        self._pipeline.submit(job)
        return job.results[0]

    def plan(self, tensor: torch.Tensor, op: Op = "sum") -> Plan:
        """Says how `all_reduce(tensor, op)` would run, and why. It is local and sends nothing."""
        check_tensor("tensor", tensor, self.device)
        call = Call("all_reduce", tensor.dtype, tensor.numel(), op_name(op, tensor.dtype))
        return choose(self._collectives.policy, call).plan()

    def check(self, wait: bool = True) -> None:
        """Raises `CollectiveError` if the communicator has failed.

        With `wait`, it first waits for this rank's queued calls, and for graphs replayed on the current
        stream. Without, it only reads host memory, so it is cheap enough to follow every replay.
        """
        self._pipeline.check(wait)

    def abort(self) -> None:
        """Ends all waits, on every rank, with `AbortedError`. Any thread may call it."""
        self._pipeline.monitor.abort()

    def stats(self) -> dict[str, dict[str, int]]:
        """Counts `calls` and `bytes` by algorithm, and `fallbacks` by reason.

        A captured call counts once, however often it is replayed. The keys may change between releases.
        """
        return self._collectives.stats()

    def close(self) -> None:
        """Lets this rank's calls finish for a few seconds, aborts any that remain, and frees everything.

        It never needs a peer and never raises for a failed one. Peers fail only if they call again.
        """
        by_handle.pop(self._handle, None)
        self._pipeline.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<symmcomm.Communicator rank {self.rank} of {self.world_size} on {self.device}>"
