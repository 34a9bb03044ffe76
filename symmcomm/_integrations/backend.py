"""The `symmcomm` backend of `torch.distributed`: our collectives in front of NCCL and Gloo.

It is a `ProcessGroup`, since that is the one class that every supported torch lets Python override.
`_native_group` is a plain group over the same backends, and takes whatever the kernels do not.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator, Op
from .._dispatch.calls import KERNEL_OPS
from .._shared import check_not_capturing, communicators
from .._tensors import has_plain_memory
from .backend_communicator import BackendCommunicator
from .backend_work import Finished, Joined, Tensors
from .registration import NAME

_Type = dist.ProcessGroup.BackendType
# The C path recognises an op by identity, and torch makes a new `ReduceOp` for each call.
_OPS = {getattr(dist.ReduceOp, name.upper()): name for name in KERNEL_OPS}

# Left to the base class, these can deadlock. Not every release of torch has them all.
_FORWARDED = (
    *("broadcast", "reduce", "gather", "gather_single", "gather_into_tensor", "scatter"),
    *("alltoall", "alltoall_base", "all_to_all_single", "allgather_coalesced"),
    *("send", "recv", "recv_anysource"),
)


def _native_backends(options: Any, nccl_options: Any) -> dict[str, tuple[Any, Any]]:
    """The type and the backend for each kind of device."""
    place = options.group_rank, options.group_size
    gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo/", options.store), *place, options.timeout)
    backends = {"cpu": (_Type.GLOO, gloo)}
    if torch.cuda.is_available() and dist.is_nccl_available():
        settings = dist.ProcessGroupNCCL.Options() if nccl_options is None else nccl_options
        if not isinstance(settings, dist.ProcessGroupNCCL.Options):
            raise TypeError(f"pg_options must be ProcessGroupNCCL.Options, not {type(settings).__name__}")
        settings._timeout = options.timeout
        settings.global_ranks_in_group = options.global_ranks_in_group
        settings.group_name = options.group_id
        if isinstance(parent := getattr(options, "split_from", None), dist.ProcessGroupNCCL):
            # Ranks outside the group are already waiting in this split of the parent's communicator.
            settings.split_from = parent
            settings.split_color = dist.distributed_c10d._process_group_color(options.global_ranks_in_group)
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", options.store), *place, settings)
        backends["cuda"] = _Type.NCCL, nccl
    elif torch.cuda.is_available():
        backends["cuda"] = backends["cpu"]
    return backends


def _are_plain(tensors: Tensors) -> bool:
    return bool(tensors) and all(has_plain_memory(tensor) for tensor in tensors)


def _op(opts: Any, tensor: torch.Tensor) -> Op | None:
    """None for an integer average, which NCCL defines and a communicator refuses."""
    op = getattr(opts, "reduceOp", None)
    name = "sum" if op is None else _OPS.get(op.op, op)
    return None if name is _OPS[dist.ReduceOp.AVG] and not tensor.is_floating_point() else name


class Backend(dist.ProcessGroup):
    def __init__(self, options: Any, nccl_options: Any) -> None:
        arguments = options.store, options.group_rank, options.group_size
        try:
            super().__init__(*arguments)
        except TypeError:  # older releases cannot give a subclass its store
            super().__init__(*arguments[1:])  # type: ignore[call-arg]
        self._native_group: Any = dist.ProcessGroup(*arguments)
        for device, (kind, backend) in _native_backends(options, nccl_options).items():
            for group in (self, self._native_group):
                group._register_backend(torch.device(device), kind, backend)
                group._set_default_backend(kind)
        self._timeout = options.timeout
        self._communicators: dict[torch.device, BackendCommunicator] = {}
        # Inside a coalescing block: its device, its calls so far, and whether the native backend has joined.
        self._block_device: torch.device | None = None
        self._block: list[dist.Work] = []
        self._native_block = False

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._native_group.get_group_store()

    def _communicator_on(self, device: torch.device) -> BackendCommunicator:
        """Built on first use, so that a group which only broadcasts or sends needs no workspace."""
        if device not in self._communicators:
            check_not_capturing(device)
            self._communicators[device] = BackendCommunicator(self._native_group, device, self._timeout)
        return self._communicators[device]

    def _ours(self, tensor: torch.Tensor) -> BackendCommunicator:
        if self._native_block:
            self._close_native_block()  # it would hold back a fallback call whose result we then copy
        return self._communicator_on(tensor.device)

    def _track(self, work: dist.Work) -> dist.Work:
        if self._block_device is not None and work is not None:
            self._block.append(work)
        return work

    def _forward(self, method: str, *args: Any, **kwargs: Any) -> Any:
        device = self._block_device
        if (
            device is not None
            and not self._native_block
            and self._native_group._get_backend(device).supports_coalescing
        ):
            self._native_group._start_coalescing(device)
            self._native_block = True
        work = getattr(self._native_group, method)(*args, **kwargs)
        return work if self._native_block else self._track(work)

    def _close_native_block(self) -> None:
        self._native_block = False
        self._track(self._native_group._end_coalescing(self._block_device))

    def _start_coalescing(self, device: torch.device) -> None:
        self._block_device, self._block = device, []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        if self._native_block:
            self._close_native_block()
        works, self._block_device, self._block = self._block, None, []
        return Joined([], works)

    def allreduce(self, tensors: Any, opts: Any = None, **others: Any) -> dist.Work:  # type: ignore[override]
        if not isinstance(opts, c10d.AllreduceOptions):  # the shorter forms of ProcessGroup.allreduce
            op, opts = others.get("op", opts), c10d.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
            tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        if len(tensors) != 1 or not has_plain_memory(tensors[0]) or (op := _op(opts, tensors[0])) is None:
            return self._forward("allreduce", tensors, opts)
        forward = functools.partial(self._native_group.allreduce, tensors, opts)
        return self._track(self._ours(tensors[0]).reduce_one(tensors[0], op, opts.asyncOp, forward))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        opts = opts or c10d.AllreduceCoalescedOptions()
        ops = [_op(opts, tensor) for tensor in tensors]
        if not tensors:
            return Finished([])
        if not _are_plain(tensors) or any(op is None for op in ops):
            return self._forward("allreduce_coalesced", tensors, opts)
        assert ops[0] is not None
        return self._track(self._ours(tensors[0]).reduce_many(tensors, ops[0], opts.asyncOp))

    def _exchange(self, collective: str, method: str, target: Any, source: Any, opts: Any) -> dist.Work:
        op = _op(opts, source)
        if not _are_plain([target, source]) or op is None:
            return self._forward(method, target, source, opts)
        forward = functools.partial(getattr(self._native_group, method), target, source, opts)
        return self._track(self._ours(source).exchange(collective, target, source, op, opts.asyncOp, forward))

    def _allgather_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> dist.Work:
        return self._exchange("all_gather", "_allgather_base", output, input, opts or c10d.AllgatherOptions())

    def _reduce_scatter_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> dist.Work:
        opts = opts or c10d.ReduceScatterOptions()
        return self._exchange("reduce_scatter", "_reduce_scatter_base", output, input, opts)

    def _each(
        self, single: Callable[..., dist.Work], outputs: Tensors, inputs: Tensors, opts: Any
    ) -> dist.Work:
        works = [single(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        return Joined(outputs, [work for work in works if work is not None])

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._each(self._allgather_base, outputs, inputs, opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._each(self._reduce_scatter_base, outputs, inputs, opts)

    # The names that newer releases of torch call.
    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base  # type: ignore[assignment]
    all_gather_single_coalesced = allgather_into_tensor_coalesced  # type: ignore[assignment]
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced  # type: ignore[assignment]
    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing

    def _splits_evenly(self, pieces: Any, lists: Any) -> bool:
        """Every rank knows every size, so all decide alike."""
        if len(pieces) != 1 or len(lists) != 1 or len(lists[0]) != self.size():
            return False
        even = all(tensor.numel() == pieces[0].numel() for tensor in lists[0])
        return even and _are_plain([*pieces, *lists[0]])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs, opts = [outputs], [inputs], None
        opts = opts or c10d.AllgatherOptions()
        if not self._splits_evenly(inputs, outputs):
            return self._forward("allgather", outputs, inputs, opts)
        return self._track(
            self._ours(inputs[0]).exchange_lists("all_gather", outputs[0], inputs, "sum", opts.asyncOp)
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        if not isinstance(opts, c10d.ReduceScatterOptions):
            op, opts = opts, c10d.ReduceScatterOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        if isinstance(outputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        if not self._splits_evenly(outputs, inputs) or (op := _op(opts, outputs[0])) is None:
            return self._forward("reduce_scatter", outputs, inputs, opts)
        return self._track(
            self._ours(outputs[0]).exchange_lists("reduce_scatter", outputs, inputs[0], op, opts.asyncOp)
        )

    def barrier(self, opts: Any = None, **others: Any) -> dist.Work:  # type: ignore[override]
        """A barrier follows the group's earlier calls, which the native backend cannot see."""
        if isinstance(opts, c10d.BarrierOptions) and not opts.asyncOp:
            self._for_each(Communicator.check)
        return self._native_group.barrier(*(() if opts is None else (opts,)), **others)

    def _for_each(self, action: Callable[[Communicator], None]) -> None:
        for communicator in list(self._communicators.values()):
            action(communicator)

    def _close(self) -> None:
        self._for_each(Communicator.close)
        for device in self._communicators:
            communicators.pop((self, device), None)

    def abort(self) -> None:
        self._for_each(Communicator.abort)
        self._native_group.abort()  # first, since freeing memory may wait for a stuck NCCL kernel
        self._close()

    def shutdown(self) -> None:
        self._close()
        self._native_group.shutdown()


def _forwarder(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._forward(method, *args, **kwargs)


for _method in _FORWARDED:
    if hasattr(dist.ProcessGroup, _method):
        setattr(Backend, _method, _forwarder(_method))
