"""Soaks symmcomm: random calls, then ranks killed or stopped at random moments, with regrouping after each.

    python bench/soak.py --device cpu --calls 1000000 --kills 100 --stalls 10

It exits with 1 on a wrong sum, a wrong verdict, a hang or a leak, and on a slow verdict with `--within`.
One process is never harmed, and takes a random rank in each group: its resources must stay level.
"""

import argparse
import ctypes
import functools
import gc
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import symmcomm

HANG_S = 300.0
LARGEST = 1 << 16  # elements; in fp32, more than a launch or a chunk holds
WORKSPACE_BYTES = 1 << 20
MEMORY_SLACK = 8 << 20  # for bounded caches that are still filling
WARM_UP_CALLS = 2000


class SoakError(Exception):
    pass


class Usage(NamedTuple):
    descriptors: int
    threads: int
    shared_mappings: int
    memory: int

    @staticmethod
    def now() -> "Usage":
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        shared = Path("/proc/self/maps").read_text().count("/memfd:")
        return Usage(len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared, resident)

    def __str__(self) -> str:
        return (
            f"{self.descriptors} descriptors, {self.threads} threads,"
            f" {self.shared_mappings} shared mappings, {self.memory / 2**20:.1f} MiB"
        )


@dataclass(frozen=True)
class Failure:
    kind: str
    culprits: tuple[int, ...]
    message: str
    raised_at: float  # on the monotonic clock, which all processes share


class Member:
    """One process's side. The parent calls its methods through a pipe."""

    def __init__(self, kind: str, slot: int) -> None:
        torch.set_num_threads(1)
        self.device = torch.device("cpu")
        self.algorithms = ["auto", "one_shot", "two_shot"]
        if kind == "cuda":
            self.device = torch.device("cuda", slot % torch.cuda.device_count())
            self.algorithms += ["push_one_shot", "push_two_shot"]
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()

    def join(self, path: str, rank: int, world: int, timeout: float) -> None:
        self.comm = symmcomm.Communicator.from_store(
            dist.FileStore(path, -1),
            rank,
            world,
            self.device,
            timeout=timeout,
            workspace_bytes=WORKSPACE_BYTES,
        )
        values = torch.randn(world, 2 * LARGEST, generator=torch.Generator().manual_seed(0))
        self.data = []
        for dtype in (torch.float32, torch.bfloat16):
            inputs = values.to(dtype)
            exact = functools.reduce(torch.add, inputs.float()).to(dtype)
            own = inputs[rank].to(self.device)
            self.data.append((own, exact, torch.empty_like(own)))

    def _call(self, rng: random.Random) -> None:
        """A random window of the data, so that a stale or misplaced value is a wrong one."""
        own, exact, scratch = rng.choice(self.data)
        count, start = int(LARGEST ** rng.random()) - 1, rng.randrange(LARGEST)
        algorithm, source, out = rng.choice(self.algorithms), own[start : start + count], scratch[:count]
        try:
            if rng.random() < 0.5:
                self.comm.all_reduce(source, out=out, algorithm=algorithm)
            elif rng.random() < 0.95:
                self.comm.all_reduce(out.copy_(source), algorithm=algorithm)
            else:
                self.comm.all_reduce(
                    out.copy_(source), algorithm=algorithm, async_op=True
                ).get_future().wait()
            result = out.cpu()
            self.comm.check(wait=False)
        except symmcomm.CollectiveError:
            if not (out.isnan().all() or torch.equal(out.cpu(), exact[start : start + count])):
                raise SoakError(
                    f"a failed {algorithm} of {count} elements left neither NaN nor the sum"
                ) from None
            raise
        if not torch.equal(result, exact[start : start + count]):
            raise SoakError(f"{algorithm} of {count} {own.dtype} elements gave a wrong sum")

    def calls(self, count: int | None, seed: int) -> Failure | None:
        """With no count, until the communicator fails."""
        rng = random.Random(seed)
        try:
            for _ in itertools.count() if count is None else range(count):
                self._call(rng)
        except symmcomm.CollectiveError as error:
            return Failure(type(error).__name__, error.culprits, str(error), time.monotonic())
        return None

    def leave(self) -> None:
        self.comm.close()

    def usage(self) -> Usage:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # freed memory is not a leak
            trim(0)
        time.sleep(0.2)  # a joined thread stays in /proc for a moment
        return Usage.now()


def serve(pipe: Any, kind: str, slot: int) -> None:
    member = Member(kind, slot)
    pipe.send("ready")
    while True:
        method, args = pipe.recv()
        pipe.send(getattr(member, method)(*args))


class Process:
    def __init__(self, kind: str, slot: int) -> None:
        context = multiprocessing.get_context("forkserver")
        self.slot = slot
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, kind, slot), daemon=True)
        self._process.start()
        theirs.close()
        self.receive()

    def send(self, method: str, *args: Any) -> None:
        self._pipe.send((method, args))

    def receive(self) -> Any:
        if not self._pipe.poll(HANG_S):
            raise SoakError(f"a rank has hung for {HANG_S:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise SoakError("a rank that was not harmed has crashed") from None

    def signal(self, number: int) -> None:
        assert self._process.pid
        os.kill(self._process.pid, number)

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def on_all(processes: Sequence[Process], method: str, *args: Any) -> list[Any]:
    for process in processes:
        process.send(method, *args)
    return [process.receive() for process in processes]


class Soak:
    def __init__(self, options: argparse.Namespace, folder: str) -> None:
        self.options, self.rng = options, random.Random(options.seed)
        self.stores = (os.path.join(folder, str(number)) for number in itertools.count())
        self.processes = [Process(options.device, slot) for slot in range(options.ranks)]
        self.keeper = self.processes[0]

    def group(self, timeout: float) -> None:
        self.rng.shuffle(self.processes)
        path = next(self.stores)
        for rank, process in enumerate(self.processes):
            process.send("join", path, rank, len(self.processes), timeout)
        for process in self.processes:
            process.receive()

    def healthy_calls(self, count: int) -> None:
        for start in range(0, count, 10_000):  # so that a hang is noticed
            failures = on_all(self.processes, "calls", min(10_000, count - start), self.rng.getrandbits(32))
            if any(failures):
                raise SoakError(f"a healthy call failed: {failures}")

    def harm_one(self, number: signal.Signals) -> float:
        """Returns how long after it was due the last survivor raised."""
        stall = number == signal.SIGSTOP
        timeout = self.options.timeout if stall else 1e6
        self.group(timeout)
        victim = self.rng.choice([process for process in self.processes if process is not self.keeper])
        rank, seed = self.processes.index(victim), self.rng.getrandbits(32)
        for process in self.processes:
            process.send("calls", None, seed)
        time.sleep(self.rng.uniform(0, 0.1))
        due = time.monotonic() + (timeout if stall else 0)
        victim.signal(number)
        failures = [process.receive() for process in self.processes if process is not victim]
        kind = "CollectiveTimeoutError" if stall else "PeerLostError"
        if {(f.kind, f.culprits, f.message) for f in failures} != {(kind, (rank,), failures[0].message)}:
            raise SoakError(f"rank {rank} got {number.name}, and the verdicts were {failures}")
        victim.end()
        self.processes.remove(victim)
        on_all(self.processes, "leave")
        if self.rng.random() < 0.3:  # regroup without a replacement first
            self.group(HANG_S)
            self.healthy_calls(10)
            on_all(self.processes, "leave")
        self.processes.append(Process(self.options.device, victim.slot))
        return float(max(failure.raised_at for failure in failures) - due)

    def usage(self) -> Usage:
        usage: Usage = on_all([self.keeper], "usage")[0]
        return usage

    def check_level(self, before: Usage) -> None:
        after = self.usage()
        print(f"  before: {before}\n  after:  {after}", flush=True)
        limits = before._replace(memory=before.memory + MEMORY_SLACK)
        if any(used > limit for used, limit in zip(after, limits, strict=True)):
            raise SoakError("resources grew")

    def run(self) -> None:
        options = self.options
        self.group(HANG_S)
        self.healthy_calls(min(options.calls, WARM_UP_CALLS) or 100)
        before = self.usage()
        self.healthy_calls(options.calls)
        print(f"{options.calls} calls at {options.ranks} ranks on {options.device}: all exact")
        self.check_level(before)
        on_all(self.processes, "leave")

        self.harm_one(signal.SIGKILL)  # the first failure loads code that stays
        before = self.usage()
        rounds = (
            (options.kills, signal.SIGKILL, "kills", "the kill"),
            (options.stalls, signal.SIGSTOP, "stalls", f"the {options.timeout:g} s timeout"),
        )
        for count, number, what, due in rounds:
            if delays := [self.harm_one(number) for _ in range(count)]:
                print(
                    f"{count} {what}: all survivors named the rank, a median of"
                    f" {statistics.median(delays):.3f} s and at most {max(delays):.3f} s after {due}"
                )
                if options.within is not None and max(delays) > options.within:
                    raise SoakError(f"that is more than {options.within:g} s")
        self.check_level(before)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--stalls", type=int, default=10, help="ranks to stop with SIGSTOP")
    parser.add_argument("--timeout", type=float, default=2.0, help="the communicator's, for stalls")
    parser.add_argument("--within", type=float, help="fail if a verdict is later than this many seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.ranks < 2:
        parser.error("--ranks must be at least 2")
    # Importing torch takes seconds, so replacements are forked from a process that has done it.
    multiprocessing.set_forkserver_preload(["symmcomm.all_reduce", "cuda.bindings.driver"])
    with tempfile.TemporaryDirectory(prefix="symmcomm-soak-") as folder:
        try:
            soak = Soak(options, folder)  # named, so that its pipes stay open until the ranks are ended
            soak.run()
        except SoakError as error:
            print(f"FAILED: {error}", file=sys.stderr)
            return 1
        finally:
            for child in multiprocessing.active_children():
                child.kill()
    return 0


if __name__ == "__main__":
    sys.exit(main())
