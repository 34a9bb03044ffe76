"""The public communicator.

`_run` makes a call: as an op while it is traced, else by the C table if that takes it, and else by the long
way through Python. The methods that a model calls most try that same table first, to spare a Python frame.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from .._base.environment import configure_logging
from .._base.waiting import wait_until
from .._plan import collectives
from .._plan.collectives import PLAIN, Collective, How
from .._plan.planner import Plan
from .._runtime import statistics
from .._runtime.lifetime import Lifetime
from .._setup.options import PUBLIC, Options
from .._setup.steps import bootstrap
from .._torch.modes import outside_the_graph, untraced
from .._torch.native import is_tracing
from . import calls, checks, tracing
from .options import check_options, check_timeout, group_timeout, resolve_group, variable_timeout

Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType

_GATHER, _SCATTER = collectives.ALL_GATHER.code, collectives.REDUCE_SCATTER.code
_NORM = collectives.ALL_REDUCE_RMSNORM.code

# The open communicators, by their handles: see the registry.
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
        timeout: How long a call waits for a peer, in seconds or as a `timedelta`. By default it is
            `SYMMCOMM_TIMEOUT`, or follows the group's; 600 s with no group. A death is noticed at once.
        exact: `True` keeps every reduction on the exact kernels, at any size, or raises. `None` takes
            `SYMMCOMM_EXACT`; without that, sums above 2 MiB may be added in the NVSwitch, and larger ones
            by the fallback. `False` lets a tuned table add smaller ones in the switch too.
        heap_bytes: The room for `empty()` and `memory()`.
        multicast: Whether to set it up where the GPUs support it. By default, only if `auto` would use it.
    """

    _groups: Sequence[Any] = ()  # that it keeps alive until it is closed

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
        exact: bool | None = None,
        heap_bytes: int | None = None,
        multicast: bool | None = None,
    ) -> None:
        group = resolve_group(group)
        given = Options(kernels, fallback, max_bytes, workspace_bytes, timeout, exact, heap_bytes, multicast)
        options = check_options(given, group, group.rank(), group.size(), device)
        self._start(group.get_group_store(), options, group if timeout is None else None)
        self._groups = [group, options.fallback]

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
        if unknown := options.keys() - PUBLIC:
            raise TypeError(f"from_store() got an unexpected keyword argument {min(unknown)!r}")
        checked, communicator = (
            check_options(Options(**options), None, rank, world_size, device),
            cls.__new__(cls),
        )
        communicator._start(store, checked, None)
        communicator._groups = [checked.fallback]
        return communicator

    @classmethod
    def _for_group(cls, group: dist.ProcessGroup, device: torch.device, **settings: Any) -> "Communicator":
        """Builds one with default options for a way in. It does not keep the group alive."""
        options = check_options(Options(fallback=True, **settings), group, group.rank(), group.size(), device)
        store = dist.PrefixStore("shared/", group.get_group_store())  # a user may be building one too
        communicator = cls.__new__(cls)
        communicator._start(store, options, group)
        return communicator

    def _start(self, store: dist.Store, options: Options, followed: dist.ProcessGroup | None) -> None:
        """Sets up. `followed` is the group whose timeout applies."""
        configure_logging()
        self._timeout, self._timeout_lock = options.timeout, threading.RLock()
        self._followed = None if followed is None or variable_timeout() else weakref.ref(followed)
        self._executor = executor = untraced(bootstrap, store, options)
        self._call, self._all_reduce = executor.table.call, executor.table.all_reduce
        self._lifetime = Lifetime(executor, lambda: self.timeout)
        executor.monitor.periodic.append(self._follow_group)
        executor.monitor.periodic.append(lambda: executor.notifier.bypass_stuck_task(self._timeout))
        self._handle = f"communicator {next(_numbers)}, as rank {options.rank} of {options.world}"
        by_handle[self._handle] = self

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._executor.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._executor.world

    @property
    def device(self) -> torch.device:
        """The device that every tensor must be on."""
        return self._executor.device

    @property
    def timeout(self) -> float:
        """How many seconds a call waits for a peer.

        Setting it affects graphs that were captured before, too.
        """
        self._follow_group()
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: float | timedelta) -> None:
        seconds = check_timeout(timeout)
        with self._timeout_lock:
            self._followed = None
            self._set_timeout(seconds)

    def _follow_group(self) -> None:
        """Takes over the group's timeout. The watchdog calls it, since a group announces no change."""
        with self._timeout_lock:
            if group := self._followed and self._followed():
                self._set_timeout(group_timeout(group, self.device))

    def _set_timeout(self, seconds: float) -> None:
        if seconds != self._timeout:
            self._timeout = seconds
            self._executor.monitor.control.set_timeout(seconds)

    def _refuse(self, error: Exception) -> Exception:
        if not is_dynamo_compiling():
            self._executor.refusals.note(error)
        return error

    def _rounding(self, round_once: Any) -> int:
        """Checks `round_once`, and returns it as a number, since the table takes no bool."""
        try:
            return int(checks.check_round_once(round_once))
        except TypeError as error:
            raise self._refuse(error) from None

    def _submit(self, collective: Collective, *arguments: Any, **options: Any) -> Any:
        return untraced(calls.submit, self._executor, collective, *arguments, **options)

    def _run(self, collective: Collective, tensors: list[Any], async_op: bool, how: How = PLAIN) -> Any:
        """Makes a call, where None stands for a new result. Returns `tensors` filled in, or a `Work`."""
        if is_dynamo_compiling() or is_tracing():
            if async_op and is_dynamo_compiling():  # a graph cannot hold a `Work`
                return outside_the_graph(self._run, collective, tensors, async_op, how)
            if not collective.buffers:
                return tracing.ops.barrier(torch.empty(0, device=self.device), self._handle)
            return tracing.record(self._handle, self.world_size, collective, tensors, async_op, how)
        done = self._call(collective.code, how, async_op, tensors)  # which makes the results like an input
        if not done and calls.add_results(self._executor, collective, tensors):
            done = self._call(collective.code, how, async_op, tensors)
        done = done or self._submit(collective, how, async_op, *tensors)
        return done if async_op else tensors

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
        """Combines `tensor` across the ranks, as `exact` says. On a GPU it runs on the current stream.

        It works in place, unless `out` is given; then the input is never written. `op` is `"sum"`,
        `"avg"`, `"max"`, `"min"` or a `ReduceOp`. `algorithm` forces one of `Plan`'s.
        Returns the result tensor, or with `async_op` a `Work`.
        """
        target = tensor if out is None else out
        if not is_dynamo_compiling():
            # Every step here shows in a small call's time. So the table asks about tracers itself, and it is
            # fetched as an attribute, which Python caches, and not as a method.
            call = self._all_reduce
            if done := call(tensor, target, op, algorithm, async_op):
                return done if async_op else target
        done = self._run(collectives.ALL_REDUCE, [tensor, target], async_op, (op, algorithm))
        return done if async_op else target

    def all_reduce_coalesced(
        self, tensors: Iterable[torch.Tensor], op: Op = "sum", *, async_op: bool = False
    ) -> list[torch.Tensor] | dist.Work:
        """All-reduces each tensor in place, with one collective per dtype.

        An empty list sends nothing. Returns the tensors, or with `async_op` a `Work`.
        """
        if type(tensors) is not list and (
            isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable)
        ):
            raise self._refuse(TypeError(f"tensors must be a list of tensors, not {type(tensors).__name__}"))
        return self._run(collectives.ALL_REDUCE_COALESCED, list(tensors), async_op, (op, "auto"))

    @overload
    def all_gather(
        self, tensor: torch.Tensor, *, out: torch.Tensor | None = ..., async_op: Literal[False] = ...
    ) -> torch.Tensor: ...

    @overload
    def all_gather(
        self, tensor: torch.Tensor, *, out: torch.Tensor | None = ..., async_op: Literal[True]
    ) -> dist.Work: ...

    def all_gather(
        self, tensor: torch.Tensor, *, out: torch.Tensor | None = None, async_op: bool = False
    ) -> torch.Tensor | dist.Work:
        """Joins every rank's `tensor`, of any dtype, along dimension 0, in rank order. A scalar counts as
        one row.

        `tensor` may be this rank's own piece of `out`. Returns the result, or with `async_op` a `Work`.
        """
        if not (out is None or is_dynamo_compiling()):
            call = self._call  # as in `all_reduce`
            if done := call(_GATHER, PLAIN, async_op, (tensor, out)):
                return done if async_op else out
        done = self._run(collectives.ALL_GATHER, [tensor, out], async_op)
        return done if async_op else done[1]

    @overload
    def reduce_scatter(
        self,
        tensor: torch.Tensor,
        op: Op = ...,
        *,
        out: torch.Tensor | None = ...,
        async_op: Literal[False] = ...,
    ) -> torch.Tensor: ...

    @overload
    def reduce_scatter(
        self, tensor: torch.Tensor, op: Op = ..., *, out: torch.Tensor | None = ..., async_op: Literal[True]
    ) -> dist.Work: ...

    def reduce_scatter(
        self, tensor: torch.Tensor, op: Op = "sum", *, out: torch.Tensor | None = None, async_op: bool = False
    ) -> torch.Tensor | dist.Work:
        """Combines `tensor` across the ranks, and leaves each its piece along dimension 0.

        `out` may be this rank's own piece of `tensor`. Returns the piece, or with `async_op` a `Work`.
        """
        if not (out is None or is_dynamo_compiling()):
            call = self._call  # as in `all_reduce`
            if done := call(_SCATTER, (op, "auto"), async_op, (tensor, out)):
                return done if async_op else out
        done = self._run(collectives.REDUCE_SCATTER, [tensor, out], async_op, (op, "auto"))
        return done if async_op else done[1]

    @overload
    def broadcast(
        self, tensor: torch.Tensor, src: int = ..., *, async_op: Literal[False] = ...
    ) -> torch.Tensor: ...

    @overload
    def broadcast(self, tensor: torch.Tensor, src: int = ..., *, async_op: Literal[True]) -> dist.Work: ...

    def broadcast(
        self, tensor: torch.Tensor, src: int = 0, *, async_op: bool = False
    ) -> torch.Tensor | dist.Work:
        """Overwrites `tensor`, of any dtype, with that of rank `src`, which counts within the group.

        Returns `tensor`, or with `async_op` a `Work`.
        """
        if isinstance(src, float):  # the table would take 1.0 for 1
            raise self._refuse(TypeError(f"src must be a rank, not {src!r}"))
        done = self._run(collectives.BROADCAST, [tensor, tensor], async_op, ("sum", "auto", src))
        return done if async_op else tensor

    def barrier(self) -> None:
        """Returns once every rank has finished its earlier calls and entered this one.

        On a GPU it waits for the current stream too. In a CUDA graph it holds up only the stream.
        """
        self._run(collectives.BARRIER, [], False)
        if not (is_dynamo_compiling() or is_tracing() or self._executor.engine.blocks_host):
            self._executor.issued([]).wait()

    def all_reduce_rmsnorm(
        self,
        tensor: torch.Tensor,
        residual: torch.Tensor | None,
        weight: torch.Tensor,
        eps: float,
        *,
        weight_offset: float = 0.0,
        round_once: bool = False,
        out: torch.Tensor | None = None,
        residual_out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sums `tensor` across the ranks, adds any `residual`, and applies RMSNorm over the last dimension.

        Returns `(normed, new_residual)`, in `out` and `residual_out` if they are given. Each of those may be
        `tensor` or `residual`; no other argument is written. Beside a half-precision `tensor`, `residual`
        and `weight` may be fp32. `new_residual` has the residual's dtype and the bits of the unfused steps.

        Rows are scaled in fp32, rounded to `tensor`'s dtype, and multiplied by `weight + weight_offset`, as
        in Llama. `round_once` leaves out that first rounding. Gemma's norm takes it, and an offset of 1.
        """
        how = "sum", "auto", eps, weight_offset, 0 if round_once is False else self._rounding(round_once)
        tensors: list[Any] = [tensor, out, residual, weight, residual_out]
        if not is_dynamo_compiling():
            call = self._call  # as in `all_reduce`
            if call(_NORM, how, False, tensors):
                return tensors[1], tensors[4]
        _, normed, _, _, added = self._run(collectives.ALL_REDUCE_RMSNORM, tensors, False, how)
        return normed, added

    def all_reduce_rmsnorm_fp8(
        self,
        tensor: torch.Tensor,
        residual: torch.Tensor | None,
        weight: torch.Tensor,
        eps: float,
        scale: torch.Tensor | float | None = None,
        *,
        weight_offset: float = 0.0,
        round_once: bool = False,
        out: torch.Tensor | None = None,
        residual_out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Does `all_reduce_rmsnorm`, with the normed rows divided by a scale and rounded to `float8_e4m3fn`.

        `scale` is a number or an fp32 tensor of one element. With None, each row gets the scale that takes
        its largest magnitude to 448. Returns `(quantised, scales, new_residual)`. `scales` is fp32 and has a
        last dimension of 1, so `quantised.float() * scales` is near the normed rows in either case.
        """
        in_memory, number = (scale, None) if isinstance(scale, torch.Tensor) else (None, scale)
        try:
            number = 0 if number is None else checks.check_scale(number)
        except (TypeError, ValueError) as error:
            raise self._refuse(error) from None
        how = (
            "sum",
            "auto",
            eps,
            number,
            weight_offset,
            0 if round_once is False else self._rounding(round_once),
        )
        tensors = [tensor, out, residual, weight, residual_out, in_memory, None]
        _, quantised, _, _, added, _, scales = self._run(
            collectives.ALL_REDUCE_RMSNORM_FP8, tensors, False, how
        )
        return quantised, scales, added

    def empty(self, *size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Allocates as `torch.empty` does, in this rank's heap, where collectives need no staging copy.

        It sends nothing, and raises `torch.OutOfMemoryError` if the heap is full. Where the kernels are off,
        and in traced or compiled code, the tensor is a plain one.
        """
        shape: Any = size[0] if len(size) == 1 else size
        if heap := self._heap():
            like = torch.empty(shape, dtype=dtype, device="meta")
            return untraced(heap.empty, like, self.device, self._await_room)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def memory(self) -> contextlib.AbstractContextManager[object]:
        """Makes a context in which this thread's new tensors on this GPU come from the heap, in capture too.

        On a CPU, and where the kernels are off, it does nothing.
        """
        return heap.as_default(self._await_room) if (heap := self._heap()) else contextlib.nullcontext()

    def _heap(self) -> Any:
        if is_dynamo_compiling() or is_tracing():
            return None
        self._executor.check(wait=False)  # after a failure, a late peer may still write to what was freed
        return self._executor.engine.heap

    def _await_room(self, ready: Callable[[], bool]) -> bool:
        def ready_and_healthy() -> bool:
            answer = ready()
            self._executor.check(wait=False)  # the room may be free because its call has failed
            return answer

        return wait_until(ready_and_healthy, self.timeout)

    def plan(self, tensor: Any, op: Op = "sum", *, collective: str = "all_reduce") -> Plan:
        """Says how the method named `collective` would run on `tensor`, and why. It is local and sends
        nothing.

        For `all_reduce_coalesced`, `tensor` may be a list of one dtype. For `barrier` it is ignored.
        """
        known = [name for name, each in collectives.COLLECTIVES.items() if each.algorithms]
        if collective not in known:
            raise ValueError(f"unknown collective {collective!r}: use one of {', '.join(known)}")
        return untraced(calls.plan, self._executor, collectives.COLLECTIVES[collective], tensor, op)

    def check(self, wait: bool = True) -> None:
        """Raises `CollectiveError` if the communicator has failed.

        With `wait`, it first waits for this rank's queued calls, and for graphs replayed on the current
        stream. Without, it only reads host memory, so it is cheap enough to follow every replay.
        """
        self._executor.check(wait)

    def abort(self) -> None:
        """Ends all waits, on every rank, with `AbortedError`. Any thread may call it."""
        self._executor.monitor.abort()

    def stats(self) -> dict[str, dict[Any, Any]]:
        """Returns this rank's counters, which only grow. It sends nothing, and any thread may call it.

        It counts `calls` and `bytes` by algorithm, `collectives` and `collective_bytes` by collective,
        `fallbacks` by reason, and `failures` by kind. A captured call counts once. Algorithms and reasons may
        change between releases.

        `waited_for` gives, by rank, the seconds that this one has waited while that one came last, and
        `waits_over` the calls that waited for longer than each bound. Both include graph replays. The keys
        that start with `forwarded` are for what a backend passes to NCCL or Gloo, and `longest_wait` has an
        entry for each of the two.
        """
        return statistics.collect(self._executor)

    def close(self) -> None:
        """Lets this rank's calls finish, up to the timeout, and frees everything. To end them instead,
        `abort()` first.

        While an exception unwinds, they get only a few seconds. It never raises for a failed peer.
        Peers fail only if they call again.
        """
        by_handle.pop(self._handle, None)
        self._lifetime.close()
        self._groups = []

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<symmcomm.Communicator rank {self.rank} of {self.world_size} on {self.device}>"
