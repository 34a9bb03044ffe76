"""A call that has been made before is found in the C table, and Python plans nothing for it."""

import itertools
import sys
from collections import Counter

import torch
import torch.distributed as dist

import symmcomm
import symmcomm.nn
from symmcomm._plan.planner import plan_call
from symmcomm._plan.signature import signature
from symmcomm._runtime.executor import Executor
from tests.tensor_parallel.helpers import join_backend
from tests.tensor_parallel.test_backend import all_gather_single

WORKSPACE = 1 << 16


def python_steps(action):
    """How often planning ran, and how often the C table declined a call."""
    steps = Counter()
    kinds = {
        plan_call.__code__: "planned",
        signature.__code__: "planned",
        Executor.submit.__code__: "declined",
    }

    def watch(frame, event, _):
        if event == "call" and frame.f_code in kinds:
            steps[kinds[frame.f_code]] += 1

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return steps


def calls_of_every_kind(rank):
    comm = rank.communicator(workspace_bytes=WORKSPACE)
    layer = symmcomm.nn.RowParallelLinear(8, 8, group=comm, device=rank.device).requires_grad_(False)

    def new(count=64, dtype=torch.float32):
        return torch.zeros(count, dtype=dtype, device=rank.device)

    def mixed(tensor):
        symmcomm.all_reduce(tensor)
        return comm.all_gather(comm.all_reduce(tensor))

    compiled = torch.compile(mixed, backend="aot_eager", fullgraph=True)
    return {
        "in place": lambda: comm.all_reduce(new()),
        "out of place": lambda: comm.all_reduce(new(), out=new()),
        "an op that is equal and not identical": lambda: comm.all_reduce(new(), "".join("max")),
        "a new ReduceOp": lambda: comm.all_reduce(new(), dist.ReduceOp(dist.ReduceOp.MIN)),
        "a forced algorithm": lambda: comm.all_reduce(new(), algorithm="".join("two_shot")),
        "chunked": lambda: comm.all_reduce(new(1 << 19), algorithm="two_shot"),
        "gather": lambda: comm.all_gather(new()),
        "scatter": lambda: comm.reduce_scatter(new()),
        "broadcast": lambda: comm.broadcast(new(), 1),
        "barrier": comm.barrier,
        "batch": lambda: comm.all_reduce_coalesced([new(), new(5)]),
        "function": lambda: symmcomm.all_reduce(new()),
        "backend": lambda: dist.all_reduce(new()),
        "backend's gather": lambda: all_gather_single(new(128), new()),
        "layer": lambda: layer(new(4)),
        "compiled": lambda: compiled(new(32)),
        "norm": lambda: comm.all_reduce_rmsnorm(new(), new(), new(), 1e-5),
        "norm in fp8": lambda: comm.all_reduce_rmsnorm_fp8(new(), None, new(), 1e-5, 0.5),
        "asynchronous": lambda: comm.all_reduce(new(), async_op=True).wait(),
        "strided": lambda: comm.all_reduce(new(128)[::2]),
        "fallback": lambda: symmcomm.all_reduce(new(), "product"),
    }


def repeat_each(rank):
    join_backend(rank)
    calls = calls_of_every_kind(rank)
    assert python_steps(calls["in place"]).keys() == {"planned", "declined"}  # the count does count
    for call in calls.values():
        call()
    found = {name: python_steps(call) for name, call in calls.items()}
    # Python copies for these, or hands them to PyTorch.
    staged = {"strided", "fallback"}
    assert {name: steps for name, steps in found.items() if steps} == {
        name: {"declined": 1} for name in staged
    }, found


def test_repeated_calls_of_every_kind_run_no_python_planning(fresh, kind):
    fresh(kind, 2).run(repeat_each)


def new_results(rank):
    comm, weight = rank.shared(), torch.ones(8, dtype=torch.bfloat16, device=rank.device)
    dense = torch.arange(64.0, device=rank.device).view(8, 8)
    for rows, residual in itertools.product((dense.bfloat16(), dense.bfloat16().T), (None, dense, dense.T)):
        given = torch.empty_like(rows), torch.empty_like(rows if residual is None else residual)
        comm.all_reduce_rmsnorm(rows, residual, weight, 1e-5, out=given[0], residual_out=given[1])
        first, second = (comm.all_reduce_rmsnorm(rows, residual, weight, 1e-5) for _ in range(2))
        for result, expected in zip((*first, *second), given * 2, strict=True):
            assert result.is_contiguous() and result.dtype == expected.dtype and torch.equal(result, expected)
        assert len({each.data_ptr() for each in (*first, *second, rows, dense)}) == 6


def test_a_repeated_norms_results_are_new_and_dense(pool, kind):
    pool(kind, 2).run(new_results)


def many_sizes(rank, rare):
    with rank.communicator() as comm:
        tensor = torch.zeros(1 << 14)
        hot = [tensor[: count + 1] for count in range(500)]
        for count in range(rare):
            comm.all_reduce(tensor[: 1000 + count])
            comm.all_reduce(hot[count % len(hot)])
        assert not python_steps(lambda: [comm.all_reduce(each) for each in hot])
        return python_steps(lambda: comm.all_reduce(tensor[:1000]))


def test_500_live_sizes_stay_in_a_bounded_table(pool):
    assert pool("cpu", 1).run(many_sizes, 10000)[0]["planned"]  # the oldest size has been dropped
