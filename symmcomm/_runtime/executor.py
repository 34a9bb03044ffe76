"""Runs a communicator's calls in order, and turns what goes wrong into the verdict that all ranks raise.

There is one commit point. Before it, a call is checked, planned, loaded and staged, and an exception does
no harm. After it, peers may have heard of the call, so any exception aborts the communicator in this rank's
name.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from .._base.causes import Obstacle
from .._base.waiting import wait_until
from .._engines.interface import DeviceError, Engine, Prepared
from .._health.arrivals import Arrivals
from .._health.monitor import Monitor
from .._health.refusals import Refusals
from .._health.stragglers import Stragglers
from .._plan.collectives import Call
from .._plan.planner import Policy
from .._torch.modes import hidden_from_dynamo, is_profiling, profiler_event, untraced
from ..errors import CollectiveError
from .call_cache import CallCache
from .fallback import Fallback
from .queue import Task, Worker
from .request import Request, Tensors, fill_with_nan, flatten
from .self_test import SelfTest
from .side_stream import SideStream
from .unfused import add_and_normalise
from .work import Completion, Work, new_work


@hidden_from_dynamo
class Executor:
    def __init__(
        self, policy: Policy, engine: Engine, monitor: Monitor, fallback: Fallback | None, tests: SelfTest
    ) -> None:
        self.policy, self.engine, self.monitor, self.fallback, self._tests = (
            policy,
            engine,
            monitor,
            fallback,
            tests,
        )
        self.device, self.rank, self.world = engine.device, monitor.control.rank, policy.world
        self.runner, self.notifier = Worker("symmcomm-calls"), Worker("symmcomm-futures")
        self.cache = CallCache(self, self.runner.tasks, monitor.control.memory, policy, engine, self.rank)
        self.table, self.side_stream = self.cache.table, SideStream(engine)
        self.refusals = Refusals(monitor, lambda: self.table.accepted, self.is_idle)
        monitor.control.clear_tally()  # of set-up's waits
        engine.clear_tally()
        self.stragglers, self.arrivals = Stragglers(monitor), Arrivals(monitor.control, engine)
        self.fallback_failures = 0
        self._last_users: dict[int, Task] = {}  # of each storage, among the queued calls
        self._calls_before = 0
        engine.before_loading, monitor.spell_size = self._outwait_fallback, self.cache.spell_size
        monitor.periodic += self._watch_device, self.arrivals.settle, self.stragglers.watch

    def check_open(self) -> None:
        if self.table.closed:
            raise RuntimeError("this communicator is closed, or belongs to the process that forked this one")

    def request(
        self, call: Call, algorithm: str, tensors: Sequence[Any], op: Any, copies: bool = False
    ) -> Request:
        """Plans and loads a call, and the tests of its kernels."""
        try:
            request = Request(self.cache.find(call, algorithm), tensors, op, copies)
            request.tests = self._tests.load_for(self.policy, request.prepared)
            return request
        except Obstacle as error:  # its peers may have the kernel, and be in the call already
            self._blame_device(error)
            raise self.monitor.abort(f"cannot make the call: {error}").error() from error

    def submit(
        self, requests: Sequence[Request], results: Tensors, async_op: bool, timeout: float | None
    ) -> Work | None:
        """Runs the requests as one call, with a timeout of its own if that is given."""
        event = is_profiling() and _event(
            [each.prepared for each in requests], [each.given for each in requests]
        )
        with event or contextlib.nullcontext(), self.table:
            self.check_open()
            if async_op and self.engine.blocks_host and not self.monitor.failure():
                return self._enqueue(requests, results, timeout)
            self.runner.wait()
            with self._before_commit(requests):
                self.side_stream.join()
                if self.table.before:
                    self.table.before()
                self._stage(requests)
            self.table.accepted += 1
            self._commit(requests, timeout)
            return self.issued(results) if async_op else None

    def repeat_on_side_stream(self, *call: Any) -> Any:
        """Takes the arguments of the table's `call`, and has that make it on the side stream."""
        return self.side_stream.run(call[-1], self.table.call, call, only_launches=not self.table.before)

    def _stage(self, requests: Sequence[Request]) -> None:
        heap, registers = self.engine.heap, self.fallback and self.fallback.registers_pools
        with torch.inference_mode():  # copies may write any tensor, as the kernels do
            for request in requests:
                # NCCL must not get registered memory on only some ranks, and a rank's heap is its own affair.
                if request.needs_fallback and registers and heap and heap.may_pool(flatten(request.given)):
                    request.stage_outside_pools()
                else:
                    request.stage()
                request.tests = self._tests.stage(request.tests)

    def _commit(self, requests: Sequence[Request], timeout: float | None, resumes: bool = False) -> None:
        with self._after_commit(requests), torch.inference_mode():
            for request in requests:
                self._perform(request, timeout, resumes)
            self.engine.extend_last_call()  # the call ends after its copies
            if (
                self.fallback
                and self.fallback.stream_ordered
                and any(each.needs_fallback for each in requests)
            ):
                self.fallback.has_ended["ours"] = self.engine.event().reached

    def _perform(self, request: Request, timeout: float | None, resumes: bool) -> None:
        """Makes the whole of any call: its launches, and what they leave to the fallback and PyTorch."""
        prepared, plan, timeout_ns = request.prepared, request.prepared.plan, round((timeout or 0) * 1e9)
        for test in request.tests:
            self._raise_for(test(timeout_ns))
        if not resumes:
            self.cache.count(
                prepared, self._tests.covers(prepared) and not (plan.falls_back or plan.packed or plan.norm)
            )
        self._raise_for(prepared.run(request.buffers, timeout_ns))
        if plan.falls_back:
            self._await_handshake(prepared.call)
        if request.needs_fallback:
            request.is_with_group = True
            (request.finish_fallback or self._start_fallback(request, timeout))()
            request.is_with_group = False
        self._raise_for(prepared.run_local(request.buffers))
        if plan.norm == "torch":
            add_and_normalise(prepared.call, request.buffers)
        request.deliver()

    def _start_fallback(self, request: Request, timeout: float | None) -> Callable[[], None]:
        assert self.fallback
        names = ("tensor", "sum" if request.prepared.plan.norm else "out") if request.buffers else ()
        return self.fallback.start(
            request.prepared.call, request.op, [request.buffers[name] for name in names], timeout
        )

    def follow_asynchronous_call(self) -> None:
        """Has the next call wait for one that the process group has just queued on NCCL's stream."""

        if self.fallback and self.fallback.stream_ordered:
            self.fallback.note_asynchronous_call()
            self.table.before = self._join_fallback_once

    def _join_fallback_once(self) -> None:
        self.table.before = None
        assert self.fallback
        self.fallback.join()

    def _await_handshake(self, call: Call) -> None:
        """Waits for the handshake, if the backend may block the host and so must not meet a mismatch.

        NCCL only queues work, but for the first use of each of its algorithms.
        """
        assert self.fallback
        sort = call.collective, call.dtype, call.op, call.bytes.bit_length()  # likely of one algorithm
        if not (self.engine.blocks_host or sort in self.fallback.connected or self.engine.capture()):
            self._await_device()
            self.monitor.check()
            if self.fallback.stream_ordered:
                self.fallback.connected.add(sort)

    def _outwait_fallback(self) -> None:
        """Waits for NCCL's kernels here, since with a peer lost nothing could end a wait in the driver."""
        if fallback := self.fallback:
            wait_until(lambda: not fallback.is_busy() or self.monitor.failure(), math.inf)
            if fallback.is_busy():
                self.monitor.check()

    def _enqueue(
        self, requests: Sequence[Request], results: Tensors, timeout: float | None, resumes: bool = False
    ) -> Work:
        """Hands an asynchronous CPU call to the runner's thread.

        Its fallback calls must keep the caller's order among the group's other collectives, so they are
        issued now, ahead of their handshakes. They get copies, which nothing reads if this call fails first.
        """
        self.runner.start()
        storages = set().union(*(each.storages() for each in requests))
        early = [each for each in requests if each.needs_fallback]
        for earlier in filter(None, map(self._last_users.get, storages if early else ())):
            earlier.done.wait()
        for each in early:
            each.copies = True
        self._stage(early)

        def run() -> None:
            try:
                with self._after_commit(requests):
                    if not resumes:  # a suspended call may have all its data by now
                        self.monitor.check()
                    self._stage([each for each in requests if not each.needs_fallback])
                self._commit(requests, timeout, resumes)
            finally:
                for storage in storages:
                    if self._last_users.get(storage) is task:
                        self._last_users.pop(storage, None)

        task = Task(run)
        work = new_work(results, task.finish, self.notifier)
        self._last_users.update(dict.fromkeys(storages, task))
        try:
            with self._after_commit(requests), torch.inference_mode():
                for each in early:
                    each.is_with_group = True
                    each.finish_fallback, each.is_with_group = self._start_fallback(each, timeout), False
                self.table.accepted += 1
                self.runner.add(task)
        except BaseException:
            task.done.set()
            raise
        return work

    # The C table calls the next four: the first while a profiler runs, and the others with its outcome.

    def open_event(self, prepared: Prepared, tensors: list[Any]) -> Iterator[None]:
        def hold_open() -> Iterator[None]:
            with _event([prepared], [tensors]):
                yield

        next(held := hold_open())
        return held

    def issued(self, results: Tensors) -> Work:
        if self.engine.blocks_host:
            return new_work(results)
        try:
            event = self.engine.event()
        except RuntimeError as error:
            self._blame_device(error)
            raise
        return new_work(results, Completion(event, self.monitor), None if event.capture else self.notifier)

    def suspended(self, tensors: Tensors, prepared: Prepared) -> Work:
        """Queues the rest of an asynchronous call that has sent its first part, and whose peers are late."""
        collective = prepared.call.collective
        results = tensors if collective.batched else [tensors[index] for index in collective.results]
        try:
            return untraced(lambda: self._enqueue([Request(prepared, tensors)], results, None, resumes=True))
        except BaseException as error:
            self.failed(results, prepared, error)

    def failed(self, results: Tensors, prepared: Prepared, outcome: int | BaseException) -> NoReturn:
        if not self._capturing():  # a launch of this call may be on the side stream and overwrite the NaN
            self.side_stream.follow()
        with self._after_commit([] if prepared.call.is_root(self.rank) else results):
            if isinstance(outcome, BaseException):
                raise outcome
            self._raise_for(outcome)
        raise AssertionError("a failure must raise")

    def _raise_for(self, status: int) -> None:
        if status:
            code = self.engine.error_in(status)
            raise (self.monitor.report_device_error(code) if code else self.monitor.settle()).error()

    @contextlib.contextmanager
    def _before_commit(self, requests: Sequence[Request]) -> Iterator[None]:
        try:
            self.monitor.check()
            try:
                yield
            except RuntimeError as error:
                self._blame_device(error)
                raise
        except CollectiveError:
            fill_with_nan(_targets(requests, self.rank))
            raise

    @contextlib.contextmanager
    def _after_commit(self, affected: Sequence[Request] | Tensors) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # The process group's own failure is its business, and leaves the ranks' kernels in step.
            if isinstance(error, Exception) and any(getattr(each, "is_with_group", 0) for each in affected):
                self.fallback_failures += 1
                self._blame_device(error)
                raise
            if self._capturing() and not isinstance(error, CollectiveError):  # nothing has been sent
                raise
            try:
                if not isinstance(error, CollectiveError):
                    self._blame_device(error)
                    # A retry would pair its first chunk with a peer's later one.
                    self.monitor.abort(
                        f"failed in mid-call, with {error!r}" if isinstance(error, Exception) else ""
                    )
            finally:
                fill_with_nan(_targets(affected, self.rank))
            raise

    def _capturing(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return bool(self.engine.capture())
        return False

    def _blame_device(self, error: BaseException) -> None:
        """Raises the verdict if the device is broken, on which PyTorch's own ops raise too."""
        may_be_device = isinstance(error, RuntimeError) and not isinstance(error, CollectiveError)
        if may_be_device and (code := self.engine.device_error()):
            raise self.monitor.report_device_error(code).error() from error

    def _watch_device(self) -> None:
        if code := self.engine.device_error():
            self.monitor.report_device_error(code)

    def _await_device(self) -> None:
        """Waits for this rank's kernels, which have deadlines. The caller holds the table's lock."""
        try:
            finished = self.engine.watch_unfinished()
            wait_until(lambda: finished() or self.monitor.failure(), math.inf, spin_s=0.001)
        except DeviceError as error:
            raise self.monitor.report_device_error(error.code).error() from error

    def is_busy(self) -> bool:
        """Tells the watchdog if anything has happened since it last asked. A GPU may replay unseen."""
        before, self._calls_before = self._calls_before, self.table.accepted + self.arrivals.noted
        has_calls = (
            before != self._calls_before or self.table.holder or self.runner.tasks or self.notifier.tasks
        )
        return bool(has_calls or not self.engine.blocks_host or self.refusals.is_open())

    def is_idle(self) -> bool:
        """Returns whether every accepted call has ended. Replayed graphs are not among those."""
        with contextlib.suppress(DeviceError):
            return not self.table.holder and not self.runner.tasks and self.engine.is_idle()
        return True

    def check(self, wait: bool) -> None:
        self.check_open()
        if wait:
            self.runner.wait()
            with contextlib.nullcontext() if self.engine.blocks_host else self.table:
                self._await_device()
        self.monitor.check()


def _event(
    calls: Sequence[Prepared], tensors: list[Sequence[Any]]
) -> contextlib.AbstractContextManager[object]:
    """Makes the profiler's event for a call, with its tensors' shapes and, in its name, its algorithm."""
    algorithms = ", ".join(dict.fromkeys(each.plan.algorithm.name for each in calls))
    shown = [part for given in tensors for each in given for part in flatten([each]) or [None]]  # type: ignore[list-item]
    return profiler_event(f"symmcomm.{calls[0].call.collective.name}[{algorithms}]", shown)


def _targets(affected: Sequence[Request] | Tensors, rank: int) -> Tensors:
    return flatten(each.targets(rank) if isinstance(each, Request) else each for each in affected)
