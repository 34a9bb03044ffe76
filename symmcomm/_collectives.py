"""Turns each checked call into a job: chooses its route, and copies views to and from dense memory."""

import functools
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._C import Prepared
from ._dispatch.calls import ALGORITHMS, MAX_FUSED_HIDDEN, PUSH_DTYPES, Call
from ._dispatch.choose import Policy, Route, choose
from ._engines.cuda import launches
from ._engines.fallback import Fallback
from ._pipeline import Job, Pipeline
from ._tensors import dense, is_dense, op_name

_REMEMBERED_CALLS = 4096

Step = Callable[[], None]


class Collectives:
    def __init__(self, policy: Policy, pipeline: Pipeline, fallback: Fallback | None) -> None:
        self.policy, self._pipeline, self._fallback = policy, pipeline, fallback
        self._agreed_once = False
        self._calls: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()
        self._resolve = functools.lru_cache(_REMEMBERED_CALLS)(self._prepare)

    def _prepare(self, call: Call, algorithm: str) -> tuple[Route, Sequence[Prepared]]:
        route, engine = choose(self.policy, call, algorithm), self._pipeline.engine
        return route, engine.prepare(call, route) if engine else ()

    def _count(self, call: Call, route: Route) -> None:
        self._calls[route.algorithm] += 1
        self._bytes[route.algorithm] += call.message_bytes(self.policy.world)
        if route.falls_back:
            self._fallbacks[route.reason] += 1

    def stats(self) -> dict[str, dict[str, int]]:
        calls, sizes, repeated = self._calls.copy(), self._bytes.copy(), self._pipeline.shortcut.counts()
        for name, code in ALGORITHMS.items():
            if repeated[code][0]:
                calls[name] += repeated[code][0]
                sizes[name] += repeated[code][1]
        return {"calls": dict(calls), "bytes": dict(sizes), "fallbacks": dict(self._fallbacks)}

    def _handshake(self, prepared: Sequence[Prepared]) -> None:
        """Makes sure that all ranks fall back together."""
        assert self._fallback
        pipeline = self._pipeline
        if prepared:
            pipeline.run(prepared, 0, 0)
            # A backend that blocks the host must not be entered after a mismatch. NCCL only queues
            # work, so the host need not wait for the device, but for the first call, which may connect.
            queues = self._fallback.stream_ordered and self._agreed_once
            if pipeline.gpu and not queues and not pipeline.gpu.streams.capturing():
                pipeline.check(wait=True)
                self._agreed_once = True

    def hand_over(self, call: Call) -> bool:
        """If the call falls back, counts it and shakes hands, and leaves the call itself to the caller."""
        route, prepared = self._resolve(call, "auto")
        if route.falls_back:
            steps = _chain(lambda: self._count(call, route), lambda: self._handshake(prepared))
            self._pipeline.submit(Job([], steps))
        return route.falls_back

    def job(
        self,
        call: Call,
        op: Any,
        algorithm: str,
        gather: Callable[[], tuple[torch.Tensor, torch.Tensor]],
        scatter: Callable[[torch.Tensor], None],
        results: list[torch.Tensor],
        sources: Sequence[torch.Tensor] = (),
    ) -> Job:
        """`gather` gives the dense source and target, and `scatter` moves that target into the results."""
        route, prepared = self._resolve(call, algorithm)

        def on_kernels() -> None:
            source, target = gather()
            self._count(call, route)
            self._pipeline.run(prepared, source.data_ptr(), target.data_ptr())
            scatter(target)

        def start_fallback() -> Step:
            assert self._fallback
            source, target = gather()
            self._count(call, route)
            finish = self._fallback.start(call, op, source, target)
            return _chain(finish, lambda: scatter(target))

        def on_fallback() -> None:
            self._handshake(prepared)
            start_fallback()()

        def begin() -> Step:
            # The group's calls must keep the caller's order among its other collectives, so this one
            # is issued now, ahead of its handshake.
            return _chain(lambda: self._handshake(prepared), start_fallback())

        return (
            Job(results, on_fallback, sources, begin)
            if route.falls_back
            else Job(results, on_kernels, sources)
        )

    def single(self, call: Call, op: Any, algorithm: str, source: torch.Tensor, target: torch.Tensor) -> Job:
        """An all-reduce, all-gather or reduce-scatter."""

        def gather() -> tuple[torch.Tensor, torch.Tensor]:
            staged = dense(source)
            if is_dense(target):
                return staged, target
            reusable = staged is not source and staged.shape == target.shape
            return staged, staged if reusable else target.new_empty(target.shape)

        def scatter(result: torch.Tensor) -> None:
            if result is not target:
                target.copy_(result)

        return self.job(call, op, algorithm, gather, scatter, [target], [source])

    def remember(self, call: Call, op: Any, algorithm: str, tensor: torch.Tensor) -> None:
        """Hands an all-reduce that takes one launch to the C path, for next time."""
        route, prepared = self._resolve(call, algorithm)
        if not route.falls_back and len(prepared) == 1:
            self._pipeline.shortcut.remember(tensor, op, algorithm, prepared[0], ALGORITHMS[route.algorithm])

    def _batch(self, tensors: list[torch.Tensor], op: Any) -> Job:
        """Tensors of one dtype."""
        dtype, sizes, gpu = tensors[0].dtype, [tensor.numel() for tensor in tensors], self._pipeline.gpu
        call = Call(
            "all_reduce_coalesced", dtype, sum(sizes), op_name(op, dtype), zlib.crc32(array("q", sizes))
        )
        route = choose(self.policy, call)
        if gpu and not route.falls_back and self.policy.kernels != "triton":
            filled = [tensor for tensor in tensors if tensor.numel()]
            # Whether they fit depends on sizes alone, so all ranks decide alike whatever their layouts.
            if sample := launches.batch(gpu.geometry, call, route, [(0, tensor.nbytes) for tensor in filled]):
                gpu.pack(sample)  # loads the kernel, or raises, before any part of the batch is sent

                def in_one_launch() -> None:
                    staged = [dense(tensor) for tensor in filled]
                    launch = launches.batch(
                        gpu.geometry, call, route, [(t.data_ptr(), t.nbytes) for t in staged]
                    )
                    assert launch
                    self._count(call, route)
                    self._pipeline.run([gpu.pack(launch)], 0, 0)
                    for tensor, result in zip(filled, staged, strict=True):
                        if result is not tensor:
                            tensor.copy_(result)

                return Job(tensors, in_one_launch)

        def gather() -> tuple[torch.Tensor, torch.Tensor]:
            packed = torch.cat([tensor.reshape(-1) for tensor in tensors])
            return packed, packed

        def scatter(packed: torch.Tensor) -> None:
            for tensor, result in zip(tensors, packed.split(sizes), strict=True):
                tensor.copy_(result.view(tensor.shape))

        return self.job(call, op, "auto", gather, scatter, tensors)

    def coalesced(self, tensors: list[torch.Tensor], op: Any) -> Job:
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        jobs = [self._batch(group, op) for group in by_dtype.values()]

        def begin() -> Step:
            return _chain(*(job.begin() if job.begin else job.run for job in jobs))

        return Job(
            tensors, _chain(*(job.run for job in jobs)), (), begin if any(job.begin for job in jobs) else None
        )

    def rmsnorm(self, tensor: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> Job:
        """Its one result stacks the normed rows and the new residual."""
        gpu, hidden = self._pipeline.gpu, tensor.shape[-1]
        result = tensor.new_empty((2, *tensor.shape))
        summing = Call("all_reduce", tensor.dtype, tensor.numel())
        in_range = tensor.dtype in PUSH_DTYPES and tensor.numel() and hidden <= MAX_FUSED_HIDDEN
        if not (gpu and in_range and self.policy.kernels != "cuda"):
            reduce = self.single(summing, "sum", "auto", tensor, result[1])
            return Job([result], _chain(reduce.run, lambda: _add_and_norm(result, residual, weight, eps)))

        call, route = (
            Call("all_reduce_rmsnorm", tensor.dtype, tensor.numel(), detail=hidden),
            choose(self.policy, summing),
        )
        fused = route.algorithm == "push_one_shot" and launches.can_push_rows(gpu.geometry, call)
        with torch.no_grad():
            source, addend, scale = dense(tensor), dense(residual), dense(weight)
        target = result.data_ptr()
        norm = gpu.pack(
            launches.rmsnorm(gpu.geometry, call, fused, addend.data_ptr(), scale.data_ptr(), target, eps)
        )

        def run_fused() -> None:
            self._count(call, route)
            self._pipeline.run([norm], source.data_ptr(), target)

        if fused:
            return Job([result], run_fused, (source, addend, scale))
        reduce = self.single(summing, "sum", "auto", source, result[0])
        return Job(
            [result], _chain(reduce.run, lambda: self._pipeline.run([norm], target, target)), (addend, scale)
        )


def _chain(*steps: Step) -> Step:
    def run() -> None:
        for step in steps:
            step()

    return run


def _add_and_norm(result: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    """The unfused steps, as Llama takes them. `result[1]` holds the sum."""
    wide = result[1].add_(residual).to(torch.promote_types(result.dtype, torch.float32))
    scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    torch.mul(weight, scaled.to(result.dtype), out=result[0])
