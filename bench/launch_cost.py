"""Times the host's side of an eager GPU all-reduce, against a bare launch through cuda-python.

It runs on the virtual node with launches turned off, so every path calls the same driver, which does
nothing. These are CPU times: they hold symmcomm's own cost, and none of a real driver's or a GPU's.

    python -m bench.launch_cost
"""

import ctypes
import os
import statistics
import sys
import timeit
from typing import Any

from tests import virtual_node
from tests.virtual_node import faults

CALLS, ROUNDS = 200, 1000  # a round is far shorter than a time slice, so the median round is not preempted
BARE = "cuLaunchKernel through cuda-python"
LIMITS = {"comm.all_reduce": 2.0, "symmcomm.all_reduce": 2.5}


def statements() -> tuple[dict[str, str], dict[str, Any]]:
    """What to time, and the names that it uses. The host's work does not depend on the number of ranks."""
    import torch
    import torch.distributed as dist
    from cuda.bindings import driver
    from symmcomm._dispatch.calls import Call
    from symmcomm._dispatch.choose import choose

    import symmcomm
    from symmcomm._engines.cuda import launches

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensor, comm = torch.ones(4096, dtype=torch.bfloat16, device="cuda"), symmcomm.Communicator()
    symmcomm.all_reduce(tensor)
    comm.all_reduce(tensor)
    torch.cuda.synchronize()

    gpu, call = comm._pipeline.gpu, Call("all_reduce", tensor.dtype, tensor.numel())
    assert gpu
    (launch,) = launches.collective(gpu.geometry, call, choose(comm._collectives.policy, call))
    words = (ctypes.c_uint64 * len(launch.words))(*launch.words)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(words))
    # Ready-made handles and a plain address are the cheapest arguments that cuda-python takes.
    function = driver.CUfunction(gpu._function(launch.variant)[0])
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    shape = f"{launch.blocks}, 1, 1, {launch.variant.threads}, 1, 1, 0"
    timed = {
        BARE: f"launch(function, {shape}, stream, {ctypes.addressof(parameters)}, 0)",
        "comm.all_reduce": "comm.all_reduce(tensor)",
        "symmcomm.all_reduce": "symmcomm.all_reduce(tensor)",
    }
    names = {
        "launch": driver.cuLaunchKernel,
        "function": function,
        "stream": stream,
        "kept": (words, parameters),
    }
    return timed, names | {"comm": comm, "symmcomm": symmcomm, "tensor": tensor}


def microseconds() -> dict[str, float]:
    """The paths take turns in short rounds, so that drift in the machine reaches all alike."""
    timed, names = statements()
    timers = {name: timeit.Timer(statement, globals=names) for name, statement in timed.items()}
    faults.skip_launches()
    before = sum(faults.counters().launches.values())
    rounds = [{name: timer.timeit(CALLS) for name, timer in timers.items()} for _ in range(ROUNDS)]
    launched = sum(faults.counters().launches.values()) - before
    faults.clear()
    if launched != CALLS * ROUNDS * len(timers):
        sys.exit(f"{CALLS * ROUNDS * len(timers)} calls made {launched} launches, so the times mean nothing")
    return {name: statistics.median(times[name] for times in rounds) * 1e6 / CALLS for name in timers}


def main() -> int:
    if not virtual_node.is_active():
        os.execve(sys.executable, sys.orig_argv, os.environ | virtual_node.environment(1))
    import torch

    missed = False
    for title, stream in (("the default stream", None), ("another stream", torch.cuda.Stream())):
        with torch.cuda.stream(stream):
            times = microseconds()
        torch.distributed.destroy_process_group()
        print(f"Host time per call on {title}, against a driver that does nothing")
        for name, time in times.items():
            ratio, limit = time / times[BARE], LIMITS.get(name)
            verdict = f"  (at most {limit}x: {'met' if ratio <= limit else 'MISSED'})" if limit else ""
            missed |= bool(limit and ratio > limit)
            print(f"  {name:<36}{time:6.2f} us {ratio:5.2f}x{verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
