"""Times symmcomm beside one other library's all-reduce, in the same processes.

Each library is used at its best: where it can read the input in place, the input lies in its own memory.
The adapters follow those libraries' sources, and have never run.
"""

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import symmcomm
from symmcomm._cli.errors import CommandError
from symmcomm._cli.team import Placement, Team, run_team
from symmcomm._cli.timing import Action, Schedule, measure, own_stream
from symmcomm._cli.workload import Workload

from .runner import save

DTYPE = torch.bfloat16
SIZES = (1 << 10, 1 << 14, 1 << 17, 1 << 18, 1 << 20, 1 << 22, 1 << 24)
CALLS, WARMUP, REPLAYS = 50, 5, 10
HIDDEN = 4096


@dataclass(frozen=True)
class Contender:
    name: str
    # Gives the call, or None for a size that it declines. It leaves its result in the workload's target.
    bind: Callable[[Workload], Action | None]
    around_capture: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def symmetric_memory(team: Team) -> Iterator[Contender]:
    import torch.distributed._symmetric_memory as symm_mem

    group = team.backend("nccl").group
    buffer = symm_mem.empty(SIZES[-1] // DTYPE.itemsize, dtype=DTYPE, device=team.device)
    handle = symm_mem.rendezvous(buffer, group)

    def bind(name: str, workload: Workload) -> Action:
        source = workload.source = buffer[: workload.call.elements]
        operator = getattr(torch.ops.symm_mem, name).default
        if name.endswith("_out"):
            return functools.partial(operator, source, "sum", group.group_name, workload.target)
        workload.target = source
        return functools.partial(operator, source, "sum", group.group_name)

    multicast = ["multimem_all_reduce_"] if handle.multicast_ptr else []
    for name in ("one_shot_all_reduce_out", "two_shot_all_reduce_", *multicast):
        yield Contender(f"torch {name}", functools.partial(bind, name))


def vllm(team: Team) -> Iterator[Contender]:
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

    theirs = CustomAllreduce(dist.group.WORLD, team.device, max_size=2 * SIZES[-1])
    if theirs.disabled:
        raise RuntimeError("vLLM turned its custom all-reduce off on this machine")

    def bind(workload: Workload) -> Action | None:
        def run() -> None:
            workload.target = theirs.custom_all_reduce(workload.source)

        return run if theirs.should_custom_ar(workload.source) else None

    yield Contender("vllm custom_all_reduce", bind, theirs.capture)


def flashinfer(team: Team) -> Iterator[Contender]:
    from flashinfer import comm
    from flashinfer.comm.mnnvl import TorchDistBackend

    workspace = comm.create_allreduce_fusion_workspace(
        backend="trtllm",
        world_size=team.world,
        rank=team.rank,
        max_token_num=SIZES[-1] // DTYPE.itemsize // HIDDEN,
        hidden_dim=HIDDEN,
        dtype=DTYPE,
        comm_backend=TorchDistBackend(group=dist.group.WORLD),
    )
    pattern = comm.AllReduceFusionPattern.kAllReduce

    def bind(workload: Workload) -> Action:
        rows = workload.source.view(-1, min(HIDDEN, workload.call.elements))

        def run() -> None:
            workload.target = comm.allreduce_fusion(
                input=rows, workspace=workspace, pattern=pattern, launch_with_pdl=True
            )

        return run

    yield Contender("flashinfer allreduce_fusion", bind)


LIBRARIES = {library.__name__: library for library in (symmetric_memory, vllm, flashinfer)}


def compare(library: Callable[[Team], Iterator[Contender]], path: Path, team: Team) -> int:
    """Returns the number of wrong values."""
    rows: list[dict[str, Any]] = []
    with own_stream(team.device), symmcomm.Communicator(device=team.device, fallback=False) as communicator:
        ours = Contender("symmcomm", lambda workload: workload.on(communicator))
        for contender in (ours, *library(team)):
            for size in SIZES:
                workload = Workload("all_reduce", size, DTYPE, "sum", team.rank, team.world, team.device)
                if not (action := contender.bind(workload)):
                    continue
                row: dict[str, Any] = {"library": contender.name, "bytes": size, "wrong": 0}
                for column, replays in (("eager_us", 0), ("graph_us", REPLAYS)):
                    schedule = Schedule(CALLS, WARMUP, replays, contender.around_capture)
                    times, wrong = measure(team, workload, action, schedule, exact=contender is ours)
                    row |= {column: round(times.mean, 2), "wrong": row["wrong"] + wrong}
                rows.append(row)
                if team.rank == 0:
                    save(path, {"ranks": team.world, "type": "bfloat16", "rows": rows})
    return sum(row["wrong"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("gpus", type=int)
    arguments = parser.parse_args()
    task = functools.partial(compare, LIBRARIES[arguments.library], arguments.result)
    try:
        if wrong := run_team(Placement("cuda", arguments.gpus, arguments.gpus), task):
            sys.exit(f"{wrong} wrong values")
    except CommandError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
