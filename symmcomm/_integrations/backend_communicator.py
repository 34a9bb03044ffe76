"""A communicator that takes calls in the forms that `torch.distributed` hands to a backend."""

import dataclasses
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from .._communicator import Communicator, Op
from .._dispatch.calls import Call
from .._options import check_options
from .._pipeline import Job
from .._tensors import check_apart, check_tensor, check_writable, dense, op_name
from .backend_work import Finished, Joined, Queued, Tensors

Forward = Callable[[], dist.Work]  # makes the same call on the native backend


class BackendCommunicator(Communicator):
    def __init__(self, native: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
        options = check_options(native, native.rank(), native.size(), device, fallback=True, timeout=timeout)
        self._start(native.get_group_store(), dataclasses.replace(options, may_span_hosts=True))
        self._on_gpu = device.type == "cuda"

    def _check_now(self) -> None:
        self._pipeline.monitor.check()

    def _submit(self, job: Job, asynchronous: bool) -> dist.Work:
        if asynchronous and not self._on_gpu:
            work = self._pipeline.submit(job, async_op=True)
            assert work
            return Joined(job.results, [work])
        self._pipeline.submit(job)
        return Queued(job.results, self.device, self._check_now) if asynchronous else Finished(job.results)

    def _hands_over(self, call: Call, tensors: Tensors) -> bool:
        """Our fallback occupies the caller's stream; NCCL's asynchronous calls overlap with compute."""
        contiguous = all(tensor.is_contiguous() for tensor in tensors)
        return self._on_gpu and contiguous and self._collectives.hand_over(call)

    def reduce_one(self, tensor: torch.Tensor, op: Op, asynchronous: bool, forward: Forward) -> dist.Work:
        if not asynchronous:
            return Finished([self.all_reduce(tensor, op)])
        if not self._on_gpu:
            return Joined([tensor], [self.all_reduce(tensor, op, async_op=True)])
        if self._hands_over(
            Call("all_reduce", tensor.dtype, tensor.numel(), op_name(op, tensor.dtype)), [tensor]
        ):
            return forward()
        return Queued([self.all_reduce(tensor, op)], self.device, self._check_now)

    def reduce_many(self, tensors: Tensors, op: Op, asynchronous: bool) -> dist.Work:
        if asynchronous and not self._on_gpu:
            work = self.all_reduce_coalesced(tensors, op, async_op=True)
            assert isinstance(work, dist.Work)
            return Joined(tensors, [work])
        self.all_reduce_coalesced(tensors, op)
        return Queued(tensors, self.device, self._check_now) if asynchronous else Finished(tensors)

    def _describe(self, collective: str, op: Op, sources: Tensors, targets: Tensors) -> Call:
        """Checks an all-gather or a reduce-scatter. To torch only the sizes matter, not the shapes."""
        self._pipeline.check_open()
        dtype = sources[0].dtype
        for tensor in (*sources, *targets):
            check_tensor("each tensor", tensor, self.device)
            if tensor.dtype != dtype:
                raise TypeError(f"{collective} needs tensors of one dtype, not {dtype} and {tensor.dtype}")
        for target in targets:
            check_writable("the output", target)
        (piece,), whole = (sources, targets) if collective == "all_gather" else (targets, sources)
        if (total := sum(tensor.numel() for tensor in whole)) != piece.numel() * self.world_size:
            raise ValueError(
                f"{collective} among {self.world_size} ranks pairs {piece.numel()} elements with"
                f" {piece.numel() * self.world_size}, not with {total}"
            )
        return Call(collective, dtype, piece.numel(), op_name(op, dtype))

    def exchange(
        self,
        collective: str,
        target: torch.Tensor,
        source: torch.Tensor,
        op: Op,
        asynchronous: bool,
        forward: Forward,
    ) -> dist.Work:
        """An all-gather or a reduce-scatter between two tensors."""
        call = self._describe(collective, op, [source], [target])
        piece, whole = (source, target) if collective == "all_gather" else (target, source)
        if piece.is_contiguous() and whole.is_contiguous():  # otherwise one of them is staged
            check_apart(piece.view(-1), whole.view(-1), self.rank)
        if asynchronous and self._hands_over(call, [source, target]):
            return forward()
        return self._submit(self._collectives.single(call, op, "auto", source, target), asynchronous)

    def exchange_lists(
        self, collective: str, targets: Tensors, sources: Tensors, op: Op, asynchronous: bool
    ) -> dist.Work:
        """The same, with the larger side given as one tensor per rank."""
        call = self._describe(collective, op, sources, targets)

        def pack() -> tuple[torch.Tensor, torch.Tensor]:
            flat = [dense(source).view(-1) for source in sources]
            return torch.cat(flat) if flat[1:] else flat[0], flat[0].new_empty(len(targets), call.elements)

        def unpack(rows: torch.Tensor) -> None:
            for target, row in zip(targets, rows, strict=True):
                target.copy_(row.view(target.shape))

        return self._submit(
            self._collectives.job(call, op, "auto", pack, unpack, targets, sources), asynchronous
        )
