"""Times the host's side of a GPU call, by every way in, against a bare launch through cuda-python.

It runs on the virtual node with launches turned off, so every path calls the same driver, which does
nothing. These are CPU times: they hold symmcomm's own cost, and none of a real driver's or a GPU's.
The host's work does not depend on the number of ranks, so there is one.

    python -m bench.launch_cost
"""

import ctypes
import itertools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

import symmcomm
from bench.ratios import PLAIN, TURNS, Row, backend_rows, microseconds, report
from symmcomm._engines.cuda import driver, launches, modules
from symmcomm._plan.collectives import ALL_REDUCE, Call
from symmcomm._plan.planner import plan_call
from tests import virtual_node
from tests.virtual_node import faults

CALLS, ROUNDS, SIZES = 50, 400, 300
BARE, ALLOCATING, PICKING, SWITCHING = (
    "a bare launch",
    "allocating two tensors",
    "picking one of 300 tensors",
    "changing stream",
)
NORM_IN_PLACE = "comm.all_reduce_rmsnorm in place"
# A call in a graph is timed as what a long chain of them takes beyond a chain of one, for each further link.
# The results of a chain take turns in the same memory, so that leaves out allocation and Dynamo's guards.
LINKS = 33
ONE_SUM, SUMS = "a graph of one all-reduce", "each further one, beyond that"
ONE_NORM, NORMS = "a graph of one all-reduce, add and norm", "each further three, fused, beyond that"
ROWS = {
    BARE: Row("", unit=BARE),
    PLAIN: Row("comm.all_reduce(x)", 2, unit=BARE),
    "symmcomm.all_reduce": Row("symmcomm.all_reduce(x)", 2.5, unit=BARE),
    "comm.all_gather(x, out=y)": Row("comm.all_gather(x, out=y)", 2),
    "comm.reduce_scatter(x, out=y)": Row("comm.reduce_scatter(x, out=y)", 2),
    "comm.broadcast": Row("comm.broadcast(x, 0)", 2),
    "comm.all_reduce_coalesced of two": Row("comm.all_reduce_coalesced([x, y])", 4),
    ALLOCATING: Row("torch.empty_like(x), torch.empty_like(x)", calls=0),
    "comm.all_reduce_rmsnorm, beyond that": Row("comm.all_reduce_rmsnorm(x, y, y, 1e-5)", 4, ALLOCATING),
    PICKING: Row("next(sizes)", calls=0),
    "comm.all_reduce over 300 sizes, beyond that": Row("comm.all_reduce(next(sizes))", None, PICKING),
    SWITCHING: Row("torch.cuda.set_stream(next(streams)); torch.cuda.set_stream(stream)", calls=0),
    "a call on another stream, beyond that": Row(
        "torch.cuda.set_stream(next(streams)); comm.all_reduce(x); torch.cuda.set_stream(stream)",
        None,
        SWITCHING,
    ),
    NORM_IN_PLACE: Row("comm.all_reduce_rmsnorm(x, y, weight, 1e-5, out=x, residual_out=y)"),
    ONE_SUM: Row("sums(x, 1)"),
    SUMS: Row(f"sums(x, {LINKS})", 2, ONE_SUM, calls=LINKS),
    ONE_NORM: Row("norms(x, y, weight, 1)"),
    NORMS: Row(f"norms(x, y, weight, {LINKS})", 2, ONE_NORM, NORM_IN_PLACE, calls=LINKS),
    "the op of other compilers, with its result": Row("op(x, 'sum', 'auto', handle_of_comm)"),
}


@torch.compile(backend="symmcomm", fullgraph=True, dynamic=False)
def sums(x: torch.Tensor, links: int) -> torch.Tensor:
    for _ in range(links):
        dist.all_reduce(x := x.clone())
    return x


@torch.compile(backend="symmcomm", fullgraph=True, dynamic=False)
def norms(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, links: int) -> Any:
    for _ in range(links):
        dist.all_reduce(x := x.clone())
        residual = residual + x
        x = torch.nn.functional.rms_norm(residual, weight.shape, weight, 1e-5)
    return x, residual


def bare_launch(comm: symmcomm.Communicator, tensor: torch.Tensor) -> tuple[Row, dict[str, Any]]:
    """Of the same kernel.

    Ready-made handles and a plain address are the cheapest arguments that cuda-python takes.
    """
    engine: Any = comm._executor.engine
    call = Call(ALL_REDUCE, tensor.dtype, tensor.numel())
    (launch,) = launches.collective(engine.geometry, call, plan_call(comm._executor.policy, call), 0)
    words = (ctypes.c_uint64 * len(launch.words))(*launch.words)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(words))
    shape = f"{launch.blocks}, 1, 1, {launch.variant.threads}, 1, 1, 0"
    return Row(f"launch(function, {shape}, handle, {ctypes.addressof(parameters)}, 0)", unit=BARE), {
        "launch": driver.cu.cuLaunchKernel,
        "function": driver.cu.CUfunction(modules.load(0, launch.variant, engine.describe()["arch"])[0]),
        "handle": driver.cu.CUstream(torch.cuda.current_stream().cuda_stream),
        "kept": (words, parameters),
    }


def run(title: str, comm: symmcomm.Communicator, rows: dict[str, Row], names: dict[str, Any]) -> bool:
    x, y = (torch.ones(4096, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    rows[BARE], bare = bare_launch(comm, x)
    names = names | bare | {"torch": torch, "symmcomm": symmcomm, "comm": comm, "x": x, "y": y}
    names |= {
        "sizes": itertools.cycle([x[: 8 * (index + 1)] for index in range(SIZES)]),
        "weight": torch.ones_like(x),
        "sums": sums,
        "norms": norms,
        "op": torch.ops.symmcomm.all_reduce.default,
        "handle_of_comm": comm._handle,
        "stream": torch.cuda.current_stream(),
        "streams": itertools.cycle([torch.cuda.Stream(), torch.cuda.Stream()]),
    }
    # This loads and tests the kernels. The bare launch has no buffers, so it must never really run.
    microseconds({name: row for name, row in rows.items() if name != BARE}, names, 1, 1)
    torch.cuda.synchronize()
    faults.skip_launches()
    microseconds(rows, names, SIZES, 1)
    before = sum(faults.counters().launches.values())
    times = microseconds(rows, names, CALLS, ROUNDS)
    launched = sum(faults.counters().launches.values()) - before
    faults.clear()
    if launched != (calls := CALLS * TURNS * ROUNDS * sum(row.calls for row in rows.values())):
        sys.exit(f"{calls} calls made {launched} launches, so the times mean nothing")
    for long, short in ((SUMS, ONE_SUM), (NORMS, ONE_NORM)):
        times[long] = times[short] + (times[long] - times[short]) / (LINKS - 1)
    return report(f"Host time per call on {title}, against a driver that does nothing", rows, times)


def main() -> int:
    if not virtual_node.is_active():
        os.execve(
            sys.executable,
            sys.orig_argv,
            os.environ | virtual_node.environment(1) | {"GLOO_SOCKET_IFNAME": "lo"},
        )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    comm, (rows, names), met = symmcomm.Communicator(), backend_rows(torch.device("cuda")), True
    for title, stream in (("the default stream", None), ("another stream", torch.cuda.Stream())):
        with torch.cuda.stream(stream):
            met &= run(title, comm, ROWS | rows, names)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
