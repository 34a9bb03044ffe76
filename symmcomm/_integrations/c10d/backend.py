"""Puts our collectives in front of NCCL and Gloo, which take whatever the kernels do not.

It sits under a stock process group, so PyTorch's dispatcher sees every call. Each method for a collective
returns a `Work`, or None once a synchronous call is done.
"""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..._api import Communicator, calls
from ..._api.options import group_timeout
from ..._base.background import in_background
from ..._base.environment import choice, log
from ..._plan import collectives
from ..._plan.collectives import FOREIGN, PLAIN, Collective
from ..._runtime.executor import Executor
from ..._runtime.fallback import ABORT_S
from ..._runtime.lifetime import Starter
from ..._runtime.request import Tensors, flatten
from ..._runtime.work import Work, join_works, new_work
from ..._torch import distributed, fixes
from ..._torch.modes import hidden_from_dynamo
from ..._torch.tensors import has_plain_memory
from . import NAME
from .forwarded import POINT_TO_POINT, Forwarded
from .methods import Method
from .warm_up import BarrierWarmUp

_CPU = torch.device("cpu")
_SHUTDOWN_S = 10.0  # after which a group that is slow to end says why it may be
_REDUCTIONS = ("reduce", "allreduce", "allreduce_coalesced", "reduce_scatter", "reduce_scatter_single")
_ROOTED = ("gather", "gather_single", "scatter")
_MOVES = (*_ROOTED, "alltoall", "all_to_all_single", "allgather_coalesced")

_live: set["Backend"] = set()  # a group holds only the C++ half


class Backend(distributed.Backend):
    _natives: list[Any]  # Gloo's backend and any other, with the default one last
    _left_out_of: str | None = None  # the name of the last split without this rank

    def __init__(self, options: Any, nccl_options: Any, nccl: Any = None) -> None:
        """Builds the native backends too. `nccl` is NCCL's for the same ranks, if there is one already."""
        super().__init__(options.group_rank, options.group_size)
        parent = getattr(options, "split_from", None)
        parent = parent._natives[-1] if isinstance(parent, Backend) else parent
        self.native_group, self._natives = distributed.new_native_group(options, nccl_options, nccl, parent)
        self._has_nccl = distributed.is_nccl(self._natives[-1])
        self._communicators: dict[torch.device, Communicator] = {}
        self._building = threading.RLock()  # its holder's set-up has deadlines
        self._forwarded: dict[torch.device, Forwarded] = {}
        self._members: list[int] = getattr(
            options, "global_ranks_in_group", [0]
        )  # empty in the default group
        self._starter, self._warm_up = Starter(), BarrierWarmUp()
        # The table's synchronous and asynchronous call by the device's index, which is -1 for the CPU.
        self._table_calls: dict[int, tuple[Any, Any]] = {}
        self._fast_path: Any = self._table_calls, self._starter.tasks
        self._unfinished: list[dist.Work] = []  # Gloo's, which a barrier must follow
        self._block: list[dist.Work] | None = None  # the calls so far, inside a coalescing block
        self._native_block: torch.device | None = None  # if the native backend has joined it
        if not self._members:  # so that its watchdog knows of a death from the start
            self.communicator_on(_CPU)
        _live.add(self)
        fixes.apply()

    def communicator_on(self, device: torch.device) -> Communicator:
        """Returns the communicator for a device. Its first use builds it, so an idle group costs nothing."""
        self._starter.wait()
        with self._building:
            if device not in self._communicators:
                settings = {"may_span_hosts": True, "lost": self._lost}
                built = Communicator._for_group(self.native_group, device, **settings)
                self._forwarded_on(device).report_to(built._executor)
                self._communicators[device] = built
                if device == _CPU:
                    self._table_calls[-1] = built._call, built._call
                else:
                    self._table_calls[device.index] = built._call, built._executor.repeat_on_side_stream
        return self._communicators[device]

    def _lost(self) -> list[int]:
        """Lists this group's ranks that the default group has seen die."""
        dead = [each._cpu().monitor.dead() for each in list(_live) if not each._members]
        return [rank for rank, member in enumerate(self._members) if dead and member in dead[0]]

    def _cpu(self) -> Executor:
        return self.communicator_on(_CPU)._executor

    # The calls that our communicators make.

    allreduce = allreduce_sparse = Method(collectives.ALL_REDUCE, "allreduce")
    allreduce_coalesced = Method(collectives.ALL_REDUCE_COALESCED, "allreduce_coalesced")
    broadcast = Method(collectives.BROADCAST, "broadcast")
    all_gather_single = Method(collectives.ALL_GATHER, "all_gather_single")
    reduce_scatter_single = Method(collectives.REDUCE_SCATTER, "reduce_scatter_single")
    _gather_pieces = Method(collectives.ALL_GATHER, "allgather")
    _scatter_pieces = Method(collectives.REDUCE_SCATTER, "reduce_scatter")
    _meet = Method(collectives.BARRIER, "barrier")

    def _start(self, device: torch.device, collective: Collective, buffers: Any, *call: Any) -> Any:
        """Issues a call so that an asynchronous one holds up neither the caller's stream nor its thread."""
        if self._native_block:
            self._close_native_block()  # it would hold back a fallback call whose result we then copy
        comm = self._communicators.get(device)
        issue = functools.partial(self._issue, device, collective, buffers, *call)
        if not call[1]:
            return issue()
        if device != _CPU:
            return (comm or self.communicator_on(device))._executor.side_stream.run(buffers, issue)
        if comm and not self._starter.is_behind():
            return issue()
        return self._starter.defer(flatten(buffers[0 if collective.batched else 1 :]), issue)

    def _issue(self, device: torch.device, collective: Collective, buffers: Any, *call: Any) -> Any:
        how, async_op, timeout, (method, arguments) = call
        comm = self.communicator_on(device)
        op, tensors, executor = how[0], flatten(buffers), comm._executor
        has_integers = not all(each.is_floating_point() or each.is_complex() for each in tensors)
        if has_integers and op in ("avg", dist.ReduceOp.AVG):  # which NCCL takes
            return self._forward(method, arguments, "the kernels take no average of integers")
        if all(map(has_plain_memory, tensors)):
            return comm._submit(collective, how, async_op, *buffers, by_size=True, timeout=timeout)
        if collective.reduces:
            calls.refuse_if_exact(executor, FOREIGN.name)
        handshake = comm._submit(FOREIGN, PLAIN, async_op, timeout=timeout)
        work = self._call_native(device, method, arguments, async_op)
        both = async_op and device == _CPU
        return join_works(flatten(buffers[1:]), [handshake, work], executor.notifier) if both else work

    def _hand_out(self, work: Any) -> Any:
        if work is True and distributed.registers_works():
            work = new_work([])
        if work is None or work is True:
            return None
        if self._block is not None:
            self._block.append(work)
        if type(work) is not Work:
            return fixes.findable(work)
        work._of_backend = True
        return work

    def _joined(self, results: Tensors, works: list[Any], on_cpu: bool) -> Work:
        work = join_works(
            results, [each for each in works if each], self._starter.notifier if on_cpu else None
        )
        work._of_backend = True
        return work

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        works = [self.all_gather_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        return self._joined(outputs, works, all(each.is_cpu for each in outputs))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        works = [self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        return self._joined(outputs, works, all(each.is_cpu for each in outputs))

    def _splits_evenly(self, pieces: Tensors, lists: list[Tensors]) -> bool:
        """Returns whether the list has a piece of one size for each rank. All ranks decide alike."""
        fits = len(pieces) == len(lists) == 1 and len(lists[0]) == self.size()
        return fits and all(tensor.numel() == pieces[0].numel() for tensor in lists[0])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        if not self._splits_evenly(inputs, outputs):
            return self._hand_out(self._forward("allgather", (outputs, inputs, opts)))
        return self._gather_pieces(outputs, inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        if not self._splits_evenly(outputs, inputs):
            return self._hand_out(self._forward("reduce_scatter", (outputs, inputs, opts)))
        return self._scatter_pieces(outputs, inputs, opts)

    def barrier(self, opts: Any) -> Any:
        """Waits for this rank's earlier calls, the native backends' too, and then has the hosts meet."""
        for device, communicator in list(self._communicators.items()):
            if device != _CPU:
                communicator.check()
        on_gpu = opts.device is not None and opts.device.type == "cuda"
        if on_gpu and not opts.asyncOp and self._cpu().policy.declined:
            return self._hand_out(self.native_group.barrier(opts))
        if on_gpu and torch.cuda.is_initialized():
            torch.cuda.current_stream(opts.device).synchronize()  # as NCCL's does
        earlier, self._unfinished = [work for work in self._unfinished if not work.is_completed()], []
        while earlier and not opts.asyncOp:
            earlier.pop(0).wait()
        self._warm_up.barriers += 1
        if (
            warms_up := self._has_nccl
            and self._warm_up.is_due
            and not opts.asyncOp
            and torch.cuda.is_initialized()
        ):
            self._warm_up.before(self._cpu().monitor)
        work = self._meet(opts)
        if warms_up:
            self._warm_up.after(self._cpu().monitor, self.native_group)
        return self._joined([], [*earlier, work], True) if earlier else work

    # The calls that go to Gloo or NCCL as they are.

    def _forwarded_on(self, device: torch.device) -> Forwarded:
        # Set-up's thread may be asking too, and a defaultdict is not atomic.
        return self._forwarded.setdefault(device, Forwarded(self.rank(), self.size(), device))

    def _forward(self, method: str, arguments: Any, reason: str = "the kernels have no such call") -> Any:
        # A call with outputs has its inputs second. One with none here counts by what it receives.
        tensors = [arguments[1]] if type(arguments[1]) is torch.Tensor else flatten(arguments[1:2])
        tensors = tensors or flatten(arguments[:1])
        if method in _REDUCTIONS and choice("SYMMCOMM_EXACT"):
            calls.refuse_if_exact(self._cpu(), f"this form of {method}")
        forwarded = self._forwarded.get(device := tensors[0].device) or self._forwarded_on(device)
        forwarded.count(method, tensors, reason)
        mark = forwarded.mark()
        in_block = self._block is not None and not self._native_block
        if in_block and distributed.backend_of(self.native_group, device).supports_coalescing:
            distributed.start_coalescing(self.native_group, device)
            self._native_block, self._fast_path = device, None
        is_collective = method not in POINT_TO_POINT
        async_op = is_collective and arguments[-1].asyncOp
        work = self._call_native(device, method, arguments, async_op)
        forwarded.note(method, arguments, mark)
        if work and is_collective and not async_op and self._block is None:
            work.wait()  # which costs less than handing the work out
            return True
        return None if self._native_block else work

    def _call_native(self, device: torch.device, method: str, arguments: Any, async_op: bool) -> Any:
        """Makes a call in order with ours. A send or a receive follows only those on the same memory."""
        on_cpu = device == _CPU
        # A second pass through the dispatcher is slow, but it alone finds the all-reduce for sparse tensors.
        native = self.native_group if method == "allreduce" else self._natives[0 if on_cpu else -1]
        issue = getattr(native, method)
        if on_cpu:
            return self._call_gloo(method, async_op, functools.partial(issue, *arguments))
        if not (communicator := self._communicators.get(device)):
            return issue(*arguments)
        side = communicator._executor.side_stream
        if async_op and not self._native_block:
            fallback = communicator._executor.fallback
            if side.calls and method in _ROOTED and fallback and fallback.stream_ordered:
                # PyTorch copies a root's own piece on the current stream, which the work does not cover.
                # So only NCCL's stream follows ours, and the call is made on the caller's.
                side.run((), fallback.end_of_stream)
                side.join(flatten(arguments))
                work = issue(*arguments)
            else:
                work = side.run((), issue, arguments) if side.calls else issue(*arguments)
            communicator._executor.follow_asynchronous_call()
            return work
        if side.calls:
            side.join(flatten(arguments) if method in POINT_TO_POINT else None)
        return issue(*arguments)

    def _call_gloo(self, method: str, async_op: bool, issue: Callable[[], Any]) -> Any:
        """Keeps a collective behind any that wait for set-up, since those may yet fall back to Gloo."""
        if method not in POINT_TO_POINT and not async_op:
            self._starter.wait()
        work = self._starter.defer([], issue) if async_op and self._starter.is_behind() else issue()
        if work and async_op:
            while self._unfinished and self._unfinished[0].is_completed():
                del self._unfinished[0]
            self._unfinished.append(work)
        return work

    def _close_native_block(self) -> None:
        device, self._native_block = self._native_block, None
        self._fast_path = self._table_calls, self._starter.tasks
        assert device
        self._hand_out(distributed.end_coalescing(self.native_group, device))
        if communicator := self._communicators.get(device):
            communicator._executor.follow_asynchronous_call()

    def start_coalescing(self) -> None:
        self._block = []

    def end_coalescing(self) -> Any:
        if self._native_block:
            self._close_native_block()
        works, self._block = self._block or [], None
        return self._joined([], works, not torch.cuda.is_initialized())

    # The group's own life.

    def getBackendName(self) -> str:
        return NAME

    options = property(lambda self: self._natives[-1].options)
    supports_coalescing = property(lambda self: bool(self._natives[-1].supports_coalescing))
    supports_splitting = property(lambda self: bool(self._natives[-1].supports_splitting))

    def perform_nocolor_split(self, device: torch.device) -> None:
        self._natives[-1].perform_nocolor_split(device)

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        self._natives[-1].eager_connect_single_device(device)

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        """Splits NCCL's backend. Every rank of this group takes part, and those outside get nothing."""
        if opts.group_name == self._left_out_of:  # PyTorch asks again for each kind of device
            return None
        if (nccl := self._natives[-1].split(store, ranks, opts)) is None:
            self._left_out_of = opts.group_name
            fixes.outside_the_split()
            return None
        options = SimpleNamespace(store=store, group_rank=nccl.rank(), group_size=nccl.size())
        options.timeout, options.process_group = distributed.timeout_in(opts), self.native_group
        return Backend(options, None, nccl)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._natives[0].monitored_barrier(opts.timeout, wait_all_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._natives:
            backend.set_timeout(timeout)
        for communicator in list(self._communicators.values()):
            communicator._follow_group()

    def _close(self) -> None:
        self._starter.stop(0)
        for communicator in list(self._communicators.values()):
            communicator.close()
        _live.discard(self)
        if not _live:
            fixes.undo()

    def abort(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.abort()
        # NCCL's abort waits for the GPU, and so for a stuck kernel in a group whose turn has yet to come.
        # It also waits for the end of every graph that holds one of its calls.
        if in_background(self.native_group.abort, ABORT_S, or_here=not self._has_nccl):
            self._close()
        else:
            in_background(self._close, 0, or_here=True)

    def shutdown(self) -> None:
        self._starter.wait()
        self._close()
        if self._has_nccl:
            self._outwait_shutdown()
        else:
            self.native_group.shutdown()

    def _outwait_shutdown(self) -> None:
        """Gives NCCL the group's timeout to end, since the caller cannot see which graphs hold its calls."""
        ended, seconds = threading.Event(), group_timeout(self.native_group, _CPU)

        def shutdown() -> None:
            try:
                self.native_group.shutdown()
            finally:
                ended.set()

        if not in_background(shutdown, _SHUTDOWN_S, or_here=True):
            log.warning(
                "rank %d: NCCL has not ended, and gets %g s more. It waits for its pending calls, and for"
                " every CUDA graph that holds one: delete graphs before destroying their process group",
                self.rank(),
                seconds,
            )
            ended.wait(seconds)


def _forwarder(method: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._hand_out(self._forward(method, arguments))


for _method in ("reduce", *_MOVES, *POINT_TO_POINT):
    setattr(Backend, _method, _forwarder(_method))
hidden_from_dynamo(Backend)
