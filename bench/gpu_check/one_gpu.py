"""Times every kernel with all ranks on one GPU, each on its own stream. No link is crossed.

The ranks meet as threads. Their calls are then queued one whole rank after another, and the last rank is
timed: it never waits for a peer's host code, nor for the interpreter's lock.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import symmcomm
from symmcomm import _C
from symmcomm._cli.timing import Action, capture, repeat
from symmcomm._cli.tune import kernel_plans, plan_name
from symmcomm._cli.workload import Workload, workload_for
from symmcomm._engines.cuda import driver, launches
from symmcomm._engines.cuda.compiler import Variant, compile_cuda
from symmcomm._engines.cuda.driver import call, cu
from symmcomm._plan.algorithms import PUSH_ONE_SHOT
from symmcomm._plan.planner import CallPlan
from symmcomm._plan.tuned import TUNABLE
from symmcomm._torch.cuda import stream_handles
from tests import virtual_node

from .runner import ROOT, save

T = TypeVar("T")

DEVICE = torch.device("cuda", 0)
LABEL = "All ranks share one GPU, so no link is crossed and each rank has a share of the multiprocessors."
SIMULATED = virtual_node.is_active()
SIZES = (1 << 10, 1 << 14) if SIMULATED else (1 << 10, 1 << 14, 1 << 17, 1 << 20, 1 << 22)
CALLS, ROUNDS = (2, 1) if SIMULATED else (50, 5)
TIMEOUT_S = 10


@functools.cache
def load(source: Path, variant: Variant) -> int:
    major, minor = torch.cuda.get_device_capability(DEVICE)
    binary = compile_cuda(source, variant, 10 * major + minor)
    with tempfile.TemporaryDirectory() as folder, driver.current(0):
        Path(folder, "kernel.cubin").write_bytes(binary.cubin)
        Path(folder, "kernel.ptx").write_text(binary.ptx)  # what the virtual node runs
        module = call(cu.cuModuleLoad, bytes(Path(folder, "kernel.cubin")))
        return int(call(cu.cuModuleGetFunction, module, variant.function.encode()))


def empty_kernel() -> tuple[_C.Launcher, _C.Launches]:
    variant = Variant("empty", "cuda", 0, 1, 32)
    function = load(Path(__file__).with_name("empty.cu"), variant)
    dependent = torch.cuda.get_device_capability(DEVICE)[0] >= 9
    launcher = _C.Launcher(driver.primary_context(0), stream_handles(0), driver.DriverError, dependent)
    return launcher, launcher.prepare(launches.Launch(variant, 1, ()).pack(function), 0)


def bare_push(communicator: symmcomm.Communicator, workload: Workload) -> Action | None:
    """The yardstick, with `push_one_shot`'s launch and inboxes. None if that takes several launches.

    It counts its calls apart, so every rank must be idle whenever it takes over or hands back.
    """
    engine: Any = communicator._executor.engine
    launch, *more = launches.collective(engine.geometry, workload.call, CallPlan(PUSH_ONE_SHOT, "cuda"), 0)
    if more:
        return None
    function = load(ROOT / "bench" / "bare_push.cu", dataclasses.replace(launch.variant, stem="bare_push"))
    packed = engine._launcher.prepare(launch.pack(function), 2)
    return functools.partial(packed.run, [workload.source.data_ptr(), workload.target.data_ptr()])


class Ranks:
    def __init__(self, world: int) -> None:
        # Streams that share a hardware queue run one after the other, and ranks must run at once.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        self.world, self.streams = world, [torch.cuda.Stream(DEVICE) for _ in range(world)]

    def each(self, function: Callable[[int], T]) -> list[T]:
        """Calls `function` for every rank in turn, on its stream, then waits for the GPU.

        Without the wait, loading a kernel or allocating memory could block on a rank that waits for a peer.
        """
        results = []
        for rank, stream in enumerate(self.streams):
            with torch.cuda.stream(stream):
                results.append(function(rank))
        torch.cuda.synchronize()
        return results

    @contextlib.contextmanager
    def communicators(self) -> Iterator[list[symmcomm.Communicator]]:
        store = dist.HashStore()
        # The self-tests then find their memory cached. Allocating could wait for a rank that waits itself.
        self.each(lambda rank: torch.empty(1, device=DEVICE))
        sizes = [1 << power for power in range(11, 19)] * 8 * self.world
        [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]

        def meet(rank: int) -> symmcomm.Communicator:
            with torch.cuda.stream(self.streams[rank]):
                return symmcomm.Communicator.from_store(store, rank, self.world, DEVICE, timeout=TIMEOUT_S)

        with ThreadPoolExecutor(self.world) as threads, contextlib.ExitStack() as stack:
            yield [stack.enter_context(each) for each in threads.map(meet, range(self.world))]

    def time(self, batches: Sequence[Action], delay: Action | None = None) -> tuple[float, float]:
        """The last rank's microseconds per call, on the device and on the host, after its `delay`."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def queue(rank: int) -> float:
            batches[rank]()  # lines the ranks up
            if delay and rank == self.world - 1:
                delay()
            start.record()
            began = time.perf_counter()
            batches[rank]()
            host = time.perf_counter() - began
            end.record()
            return host * 1e6 / CALLS

        hosts, devices = [], []
        for _ in range(ROUNDS):
            hosts.append(self.each(queue)[-1])
            devices.append(start.elapsed_time(end) * 1e3 / CALLS)
        return round(statistics.median(devices), 2), round(statistics.median(hosts), 2)

    def latencies(self, actions: Sequence[Action]) -> dict[str, Any]:
        self.each(lambda rank: actions[rank]())
        eager, host = self.time([functools.partial(repeat, action, CALLS) for action in actions])
        graph, _ = self.time(self.each(lambda rank: capture(actions[rank], CALLS)))
        return {"graph_us": graph, "eager_us": eager, "host_us": host}

    def count_wrong(self, workloads: Sequence[Workload], actions: Sequence[Action]) -> int:
        wrong = 0
        for calls in (actions, self.each(lambda rank: capture(actions[rank], 1))):
            self.each(lambda rank: workloads[rank].reset())
            self.each(lambda rank, calls=calls: calls[rank]())  # type: ignore[misc]
            wrong += sum(self.each(lambda rank: workloads[rank].count_wrong(exact=True)))
        return wrong


def rows_at(
    ranks: Ranks, communicators: Sequence[symmcomm.Communicator], collective: str, size: int
) -> Iterator[dict[str, Any]]:
    workloads = ranks.each(
        lambda rank: workload_for(collective, size, torch.bfloat16, "sum", rank, ranks.world, DEVICE)
    )
    pairs = list(zip(communicators, workloads, strict=True))

    def row(kernel: str, actions: Sequence[Action]) -> dict[str, Any]:
        found = {"kernel": kernel, "collective": collective, "bytes": size, **ranks.latencies(actions)}
        found["wrong"] = ranks.count_wrong(workloads, actions)
        for communicator in communicators:
            communicator.check(wait=False)
        return found

    if collective == "all_reduce":
        spares = ranks.each(lambda rank: torch.empty_like(workloads[rank].source))
        copies = [
            functools.partial(spare.copy_, each.source) for spare, each in zip(spares, workloads, strict=True)
        ]
        yield {"kernel": "device copy", "bytes": size, **ranks.latencies(copies)}
        if bare := list(filter(None, itertools.starmap(bare_push, pairs))):
            yield row("bare push", bare)
    for plan in kernel_plans("cuda", collective):
        for ours, each in pairs:
            ours._executor.cache.pin(each.call, plan)
        yield row(plan_name(plan), [each.on(ours, plan.algorithm.name) for ours, each in pairs])


def report_wrong(path: Path, result: dict[str, Any], rows: Iterable[dict[str, Any]]) -> int:
    """Saves the result as its rows come, and returns the exit status."""
    result["rows"] = []
    for row in rows:
        result["rows"].append(row)
        save(path, result)
    wrong = sum(row.get("wrong", 0) for row in result["rows"])
    print(f"{wrong} wrong values")
    return 1 if wrong else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("ranks", type=int)
    parser.add_argument("--others", action="store_true", help="time the collectives other than all_reduce")
    arguments = parser.parse_args()
    ranks, (launcher, empty) = Ranks(arguments.ranks), empty_kernel()
    result = {"label": LABEL, "simulated": SIMULATED, "ranks": ranks.world, "type": "bfloat16"}

    def rows() -> Iterator[dict[str, Any]]:
        empties = [functools.partial(launcher.run_on, empty, stream.cuda_stream) for stream in ranks.streams]
        if code := max(ranks.each(lambda rank: empties[rank]())):
            raise driver.DriverError("launching the empty kernel", code)
        yield {"kernel": "empty kernel", "bytes": 0, **ranks.latencies(empties)}
        with ranks.communicators() as communicators:
            engine: Any = communicators[0]._executor.engine
            result["largest_grid"] = engine.geometry.max_blocks
            for collective in TUNABLE[1:] if arguments.others else TUNABLE[:1]:
                for size in SIZES:
                    yield from rows_at(ranks, communicators, collective, size)

    return report_wrong(arguments.result, result, rows())


if __name__ == "__main__":
    sys.exit(main())
