"""What `symmcomm doctor` tries. Each probe runs in fresh processes, and returns facts, not verdicts."""

import ctypes
import itertools
import time
from typing import Any

import torch
import torch.distributed as dist

from .._communicator import Communicator
from .._dispatch.choose import Route, rows
from .._dispatch.table import ANY_SIZE, MIB, Hardware
from .._errors import CollectiveError
from .processes import summarize
from .team import Team
from .workload import Workload

_NO_DEVICE, _STUB_DRIVER = 100, 34  # what cuInit returns on a machine with no GPU
_PATIENCE_S = 5.0
_TRANSFER_BYTES = MIB // 4

Facts = dict[str, Any]
_OPTIONS: Facts = {"workspace_bytes": 8 * MIB, "timeout": 2 * _PATIENCE_S}


def _explain(error: Exception) -> str:
    """symmcomm's own errors speak for themselves, but here their advice about a fallback would mislead."""
    if isinstance(error, CollectiveError):
        return " ".join(str(error).partition(". There is no fallback")[0].split())
    return summarize(error)


def survey() -> Facts:
    """The GPUs and their links, as the driver reports them."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        status = _NO_DEVICE
    if status in (_NO_DEVICE, _STUB_DRIVER):
        return {"gpus": [], "links": []}
    try:
        from .._engines.cuda import topology
        from .._engines.cuda.driver import DriverError, call, cu

        if status:
            raise DriverError("cuInit", status)
        indices = range(call(cu.cuDeviceGetCount))
        gpus = [topology.describe(index) for index in indices]

        def link(first: int, second: int) -> str:
            if first != second and not call(cu.cuDeviceCanAccessPeer, first, second):
                return "none"
            return topology.link(gpus[first]["uuid"], gpus[second]["uuid"])

        facts = {"gpus": gpus, "links": [[link(first, second) for second in indices] for first in indices]}
    except (ImportError, RuntimeError) as error:
        return {"gpus": [], "links": [], "error": _explain(error)}
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        facts["torch_error"] = _explain(error)
    return facts


def _response_s(index: int) -> float:
    """How soon the GPU finishes the smallest piece of work. It polls, since a wait could last for ever."""
    from .._engines.cuda import driver
    from .._engines.cuda.driver import call, cu
    from .._engines.cuda.streams import wait_until

    times = []
    with driver.current(index):
        stream, word = (
            call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING),
            call(cu.cuMemAlloc, 4),
        )
        for _ in range(5):
            start = time.monotonic()
            call(cu.cuMemsetD32Async, word, 0, 1, stream)
            if not wait_until(lambda: driver.finished(cu.cuStreamQuery, stream), _PATIENCE_S):
                raise TimeoutError(f"the GPU did not finish a 4-byte write in {_PATIENCE_S:g} s")
            times.append(time.monotonic() - start)
    return min(times)


def each_alone(team: Team) -> list[Facts]:
    """Whether each GPU works with no peer, so that its own faults are not blamed on a link."""
    facts: Facts = {"rank": team.rank, "gpu": team.device.index}
    try:
        facts["response_s"] = _response_s(team.device.index)
        with Communicator.from_store(dist.HashStore(), 0, 1, team.device, **_OPTIONS) as communicator:
            source, target = torch.ones(8).to(team.device), torch.zeros(8).to(team.device)
            communicator.all_reduce(source, out=target)
            communicator.check()
            if not torch.equal(target.cpu(), torch.ones(8)):
                facts["error"] = "a kernel was launched, and did not write its output"
    except Exception as error:
        facts["error"] = _explain(error)
    return team.gather(facts)


def _transfer(communicator: Communicator) -> str:
    """One-shot reads the peer's memory, and two-shot also writes it."""
    wrong = []
    # Swapping the two ranks' inputs keeps the sum and changes what each holds, which shows stale reads.
    for algorithm, holder in itertools.product(
        ("one_shot", "two_shot"), (communicator.rank, 1 - communicator.rank)
    ):
        workload = Workload(
            "all_reduce", _TRANSFER_BYTES, torch.float32, "sum", holder, 2, communicator.device
        )
        communicator.all_reduce(workload.source, algorithm=algorithm)
        communicator.check()
        if workload.count_wrong(exact=True):
            wrong.append(algorithm)
    return f"{wrong[0]} gave wrong sums" if wrong else ""


def each_pair(team: Team) -> list[Facts]:
    """A communicator and a transfer between every two ranks. Pairing by XOR keeps all ranks busy at once."""
    assert dist.group.WORLD
    found = []
    for mask in range(1, 1 << (team.world - 1).bit_length()):
        team.barrier()  # a pair that waited out a deadline must not make the next one miss its own
        if (peer := team.rank ^ mask) >= team.world:
            continue
        pair = sorted((team.rank, peer))
        store = dist.PrefixStore(f"doctor/{pair}", dist.group.WORLD.get_group_store())
        try:
            with Communicator.from_store(
                store, pair.index(team.rank), 2, team.device, **_OPTIONS
            ) as communicator:
                error = _transfer(communicator)
        except RuntimeError as failure:
            error = _explain(failure)
            if team.device.type == "cuda":
                _response_s(team.device.index)  # raises if this GPU has stopped, rather than the link
        found.append((pair, error))
    errors: dict[tuple[int, ...], str] = {}
    for pair, error in sorted(entry for entries in team.gather(found) for entry in entries):
        errors[tuple(pair)] = errors.get(tuple(pair)) or error
    return [{"ranks": list(pair), "error": error or None} for pair, error in errors.items()]


def all_together(seconds: float, team: Team) -> tuple[str, Hardware | None, list[Facts]]:
    """Builds the communicator that a job would. Returns why it fell back, its hardware and its choices."""
    with Communicator(device=team.device, timeout=seconds) as communicator:
        policy = communicator._collectives.policy
        if policy.declined:
            return policy.declined, None, []
        ranges = [
            {
                "up_to": None if row.up_to == ANY_SIZE else row.up_to,
                "algorithm": row.algorithm,
                "kernels": Route(row.algorithm, row.kernels).plan().kernels,
            }
            for row in rows(policy, torch.bfloat16)
        ]
        return "", communicator._hardware, ranges
