"""Times every kernel with all ranks on one GPU, each on its own stream. No link is crossed.

The ranks meet as threads. Their calls are then queued one whole rank after another, and the last rank is
timed: it never waits for a peer's host code, nor for the interpreter's lock.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import symmcomm
from symmcomm import _C
from symmcomm._api.internal import pin_plan
from symmcomm._cli.timing import Action, capture, repeat
from symmcomm._cli.tune import kernel_plans, plan_name
from symmcomm._cli.workload import Workload
from symmcomm._engines.cuda import driver
from symmcomm._engines.cuda.compiler import Variant, compile_cuda
from symmcomm._engines.cuda.driver import call, cu
from tests import virtual_node

from .runner import save

T = TypeVar("T")

DEVICE = torch.device("cuda", 0)
LABEL = "All ranks share one GPU, so no link is crossed and each rank has a share of the multiprocessors."
SIMULATED = virtual_node.is_active()
SIZES = (1 << 10, 1 << 14) if SIMULATED else (1 << 10, 1 << 14, 1 << 17, 1 << 20, 1 << 22)
CALLS, ROUNDS = (2, 1) if SIMULATED else (50, 5)
TIMEOUT_S = 10


def empty_kernel() -> tuple[_C.Launcher, _C.Launches]:
    major, minor = torch.cuda.get_device_capability(DEVICE)
    variant = Variant("empty", "cuda", 0, 1, 32)
    binary = compile_cuda(Path(__file__).with_name("empty.cu"), variant, 10 * major + minor)
    with tempfile.TemporaryDirectory() as folder, driver.current(0):
        Path(folder, "empty.cubin").write_bytes(binary.cubin)
        Path(folder, "empty.ptx").write_text(binary.ptx)  # what the virtual node runs
        module = call(cu.cuModuleLoad, bytes(Path(folder, "empty.cubin")))
        function = call(cu.cuModuleGetFunction, module, variant.function.encode())
    launcher = _C.Launcher(driver.primary_context(0), 0, major >= 9)
    return launcher, launcher.prepare([(int(function), 1, variant.threads, 0, b"", b"")])


class Ranks:
    def __init__(self, world: int) -> None:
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
        self.each(lambda rank: torch.empty(1, device=DEVICE))  # the self-test then finds memory cached

        def meet(rank: int) -> symmcomm.Communicator:
            with torch.cuda.stream(self.streams[rank]):
                return symmcomm.Communicator.from_store(store, rank, self.world, DEVICE, timeout=TIMEOUT_S)

        with ThreadPoolExecutor(self.world) as threads, contextlib.ExitStack() as stack:
            yield [stack.enter_context(each) for each in threads.map(meet, range(self.world))]

    def _time(self, batches: Sequence[Action]) -> tuple[float, float]:
        """The last rank's microseconds per call, on the device and on the host."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def queue(rank: int) -> float:
            batches[rank]()  # lines the ranks up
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
        eager, host = self._time([functools.partial(repeat, action, CALLS) for action in actions])
        graph, _ = self._time(self.each(lambda rank: capture(actions[rank], CALLS)))
        return {"graph_us": graph, "eager_us": eager, "host_us": host}

    def count_wrong(self, workloads: Sequence[Workload], actions: Sequence[Action]) -> int:
        wrong = 0
        for calls in (actions, self.each(lambda rank: capture(actions[rank], 1))):
            self.each(lambda rank: workloads[rank].reset())
            self.each(lambda rank, calls=calls: calls[rank]())  # type: ignore[misc]
            wrong += sum(self.each(lambda rank: workloads[rank].count_wrong(exact=True)))
        return wrong


def rows_at(
    ranks: Ranks, communicators: Sequence[symmcomm.Communicator], size: int
) -> Iterator[dict[str, Any]]:
    workloads = ranks.each(
        lambda rank: Workload("all_reduce", size, torch.bfloat16, "sum", rank, ranks.world, DEVICE)
    )
    spares = ranks.each(lambda rank: torch.empty_like(workloads[rank].source))
    copies = [
        functools.partial(spare.copy_, each.source) for spare, each in zip(spares, workloads, strict=True)
    ]
    yield {"kernel": "device copy", "bytes": size, **ranks.latencies(copies)}
    for plan in kernel_plans("cuda"):
        actions = []
        for each, ours in zip(workloads, communicators, strict=True):
            pin_plan(ours, each.call, plan)
            actions.append(each.on(ours, plan.algorithm.name))
        row = {"kernel": plan_name(plan), "bytes": size, **ranks.latencies(actions)}
        row["wrong"] = ranks.count_wrong(workloads, actions)
        for communicator in communicators:
            communicator.check(wait=False)
        yield row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("ranks", type=int)
    arguments = parser.parse_args()
    # Streams that share a hardware queue run one after the other, and ranks must run at once.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    ranks, (launcher, empty) = Ranks(arguments.ranks), empty_kernel()
    launches = [functools.partial(launcher.run_aside, empty, stream.cuda_stream) for stream in ranks.streams]
    if code := max(ranks.each(lambda rank: launches[rank]())):
        raise driver.DriverError("launching the empty kernel", code)
    rows = [{"kernel": "empty kernel", "bytes": 0, **ranks.latencies(launches)}]
    result = {"label": LABEL, "simulated": SIMULATED, "ranks": ranks.world, "type": "bfloat16", "rows": rows}
    save(arguments.result, result)
    with ranks.communicators() as communicators:
        engine: Any = communicators[0]._executor.engine
        result["largest_grid"] = engine.geometry.max_blocks
        for size in SIZES:
            for row in rows_at(ranks, communicators, size):
                rows.append(row)
                save(arguments.result, result)
    wrong = sum(row.get("wrong", 0) for row in rows)
    print(f"{wrong} wrong values")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
