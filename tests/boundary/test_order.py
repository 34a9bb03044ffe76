"""`Work`, order and growth: what `torch.distributed` documents, in C++ hands too."""

import gc
import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import symmcomm
from tests.boundary import ways
from tests.boundary.ways import IN_PLACE, check, over, rows
from tests.failures import steps
from tests.rank_process import HAS_BACKEND
from tests.tensor_parallel.helpers import calls

ON_CPU = pytest.mark.parametrize("kind", ["cpu"])


def start_alone(rank, way):
    rank.kept["tensor"] = rows(rank)
    work = rank.kept["work"] = ways.shared(rank, way).start(rank.kept["tensor"])
    assert not work.is_completed()
    with pytest.raises(RuntimeError, match="still running"):
        work.wait(timedelta(milliseconds=10))


def plain_call(rank, way):
    check(rank, ways.shared(rank, way).sum(rows(rank)))


def poll(rank):
    work = rank.kept.pop("work")
    steps.until(work.is_completed)
    assert work.is_success() and work.exception() is None
    for (result,) in (work.result(), work.get_future().wait(), [rank.kept["tensor"]]):
        check(rank, result)


@over(IN_PLACE)
def test_a_work_can_be_polled_and_waited_for_with_a_limit(pair, way):
    pair.run(plain_call, way)
    pair.run_on([0], start_alone, way)
    pair.run_on([1], plain_call, way)
    pair.run_on([0], poll)


def keep_an_old_work(rank):
    """Rank 0 then makes calls that cannot end yet, with the events that earlier ones have given back."""
    way = ways.shared(rank, "backend")
    for _ in range(3):
        (old := way.start(rows(rank))).wait()
        steps.until(old.is_completed)
    rank.kept["tensors"] = [rows(rank) for _ in range(3)]
    if rank.rank == 0:
        works = rank.kept["works"] = list(map(way.start, rank.kept["tensors"]))
        assert old.is_completed() and not any(work.is_completed() for work in works)


def finish_the_new_works(rank):
    for work in rank.kept.pop("works", None) or map(ways.shared(rank, "backend").start, rank.kept["tensors"]):
        work.wait()
    for tensor in rank.kept.pop("tensors"):
        check(rank, tensor)


@ways.needs_backend
def test_a_work_keeps_its_own_state_beside_later_calls(pair):
    pair.run(keep_an_old_work)
    pair.run(finish_the_new_works)


def break_a_graph(rank):
    import torch._dynamo

    group, seen = ways.shared(rank, "backend").group, []

    def step(tensor):
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        return tensor

    convert = torch._dynamo.convert_frame.CatchErrorsWrapper.__call__

    def note(self, frame, *arguments):
        seen.append(frame.f_code.co_filename)
        return convert(self, frame, *arguments)

    torch.compiler.reset()
    with mock.patch.object(torch._dynamo.convert_frame.CatchErrorsWrapper, "__call__", note):
        compiled = torch.compile(step, backend="eager")
        for _ in range(3):  # the table makes the later ones
            check(rank, compiled(rows(rank)))
    assert __file__ in seen
    return [name for name in seen if name.startswith(os.path.dirname(symmcomm.__file__))]


@ways.needs_backend
def test_dynamo_meets_no_frame_of_the_backend_after_a_graph_break(pair):
    assert pair.run(break_a_graph) == [[], []]


def forwarded_works(rank):
    tensor = torch.tensor([rank.rank])
    work = dist.reduce(tensor, 0, async_op=True)
    steps.until(work.is_completed)
    if rank.rank:
        return dist.send(tensor * 0 + 7, 0)
    return dist.recv(tensor), tensor.item()


@ON_CPU
def test_so_can_a_forwarded_one_and_it_knows_its_sender(pair):
    assert pair.run(forwarded_works)[0] == (1, 7)


def barrier_after_async_calls(rank, way):
    summing, tensors = ways.shared(rank, way), [rows(rank, 1 << 10) for _ in range(8)]
    works = [summing.start(tensor) for tensor in tensors]
    if way == "communicator":
        summing.comm.barrier()
    else:
        dist.barrier(summing.group)
    assert all(work.is_completed() for work in works)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *(("cpu", way) for way in IN_PLACE if HAS_BACKEND or way != "function"),
        # The drop-in's group is Gloo's here, whose barrier waits for no GPU.
        *(pytest.param("cuda", way, marks=pytest.mark.gpu) for way in ("communicator", "backend")),
    ],
)
def test_a_barrier_follows_asynchronous_calls(pair, way):
    pair.run(barrier_after_async_calls, way)


def opposite_orders(rank, way):
    groups = [dist.new_group(backend="symmcomm" if way == "backend" else "gloo") for _ in range(2)]
    call, tensors = (dist if way == "backend" else symmcomm).all_reduce, [rows(rank, 1), rows(rank, 2)]
    order = (rank.rank, 1 - rank.rank)
    for work in [call(tensors[index], group=groups[index], async_op=True) for index in order]:
        work.wait()
    for tensor, group in zip(tensors, groups, strict=True):
        check(rank, tensor)
        assert "fallback" not in symmcomm.get_communicator(group, rank.device).stats()["calls"]
        dist.destroy_process_group(group)


@over(["function", "backend"])
@ways.needs_backend  # and the function needs the same torch for its hook
@ON_CPU  # on a GPU, a group's first call blocks, as NCCL's does
def test_first_calls_on_two_groups_in_opposite_orders(pair, way):
    pair.run(opposite_orders, way)


def train(rank, backend, how):
    torch.manual_seed(0)
    model = DistributedDataParallel(
        torch.nn.Linear(ways.WIDTH, 1), process_group=dist.new_group(backend=backend)
    )
    step = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    with model.join(divide_by_initial_world_size=False, enable=how == "uneven"):
        for _ in range(2 + (how == "uneven") * 2 * rank.rank):
            step(rows(rank)).sum().backward()
            gc.collect()  # C++ alone holds each Work now
    return model.module.weight.grad.tolist()


@pytest.mark.parametrize("how", ["uneven", "compiled"])
@ways.needs_backend
@ON_CPU
def test_ddp_trains_as_on_gloo(pair, how):
    assert pair.run(train, "symmcomm", how) == pair.run(train, "gloo", how)


def abandon_a_fallback(rank):
    comm, tensor = rank.kept["way"].comm, rows(rank)
    work = comm.all_reduce(tensor, algorithm="fallback", async_op=True)
    comm.abort()
    steps.caught(work.wait)
    rank.kept["tensor"] = tensor.fill_(5)


def let_gloo_finish(rank):
    group = rank.kept["way"].group
    if rank.rank:
        dist.all_reduce(rows(rank).view(-1), group=group)  # pairs with the abandoned call
    dist.barrier(group)
    return rank.rank or rank.kept["tensor"].unique().tolist()


@ON_CPU
def test_a_failed_fallback_never_writes_its_tensor_later(pair):
    pair.run(ways.keep, "communicator")
    pair.run_on([0], abandon_a_fallback)
    assert pair.run(let_gloo_finish)[0] == [5]
    pair.run(ways.drop)


def python_steps(action, *args):
    count = 0

    def watch(frame, event, argument):
        nonlocal count
        count += 1
        return watch

    sys.settrace(watch)
    try:
        action(*args)
    finally:
        sys.settrace(None)
    return count


def grow(rank, way):
    summing = ways.shared(rank, way)

    def batch(count):
        columns = list(torch.zeros(3, count, device=rank.device).T)
        if way == "backend":
            return summing.group.allreduce_coalesced(columns).wait()
        return summing.comm.all_reduce_coalesced(columns)

    def queue(count):
        for work in [
            summing.start(torch.zeros(2, dtype=torch.int8, device=rank.device)) for _ in range(count)
        ]:
            work.wait()

    for action in (batch, queue) if rank.kind == "cpu" else (batch,):
        action(20)
        small, large = (python_steps(action, count) for count in (30, 300))
        assert small < large < 15 * small, (action, small, large)


@over(["communicator", "backend"])
def test_ten_times_the_tensors_or_calls_take_about_ten_times_the_steps(pair, way):
    pair.run(grow, way)


def build_beside_a_first_async_call(rank):
    for _ in range(5):
        group, tensor = dist.new_group(backend="gloo"), rows(rank)
        work = symmcomm.all_reduce(tensor, group=group, async_op=True)
        with symmcomm.Communicator(group, "cpu") as comm:
            check(rank, comm.all_reduce(rows(rank, scale=100)), 100)
        work.get_future().wait()
        check(rank, tensor)
        dist.destroy_process_group(group)
    del group, comm
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def test_a_first_asynchronous_call_neither_crosses_another_set_up_nor_leaks_its_group(fresh):
    ranks = fresh("cpu", 2)
    ranks.run(ways.join)
    assert ranks.run(build_beside_a_first_async_call) == ranks.run(build_beside_a_first_async_call)


def sparse_future_and_barrier(rank, way):
    summing, tensors = ways.shared(rank, way), [rows(rank).to_sparse() for _ in range(2)]
    summing.start(tensors[0]).get_future().wait()
    work = summing.start(tensors[1])
    dist.barrier(summing.group)
    for tensor in tensors:
        check(rank, tensor.to_dense())
    work.wait()


@over(["function", "backend"])
@ON_CPU
def test_a_sparse_calls_future_completes_and_a_barrier_follows_it(pair, way):
    pair.run(sparse_future_and_barrier, way)


def barriers_by_device(rank):
    group = ways.shared(rank, "backend").group
    comms = [symmcomm.get_communicator(group, device) for device in ("cpu", rank.device)]
    comms[1].barrier()
    dist.all_reduce(rows(rank), group=group)
    before = [calls(comm) for comm in comms]
    dist.barrier(group)
    return [(calls(comm) - earlier)["kernels"] for comm, earlier in zip(comms, before, strict=True)]


@pytest.mark.parametrize("kind", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_backends_barrier_meets_on_the_host_even_after_gpu_calls(pair):
    assert pair.run(barriers_by_device) == [[1, 0]] * 2


def with_works_registered(rank):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        for _ in range(2):
            check(rank, functional.wait_tensor(ways.shared(rank, "backend").sum(rows(rank))))


@ON_CPU
def test_a_synchronous_call_may_be_waited_for_as_a_graph_input(pair):
    pair.run(with_works_registered)


def chain_onto_a_later_future(rank):
    futures = rank.kept["futures"] = [rank.kept["way"].start(rows(rank)).get_future() for _ in range(2)]
    futures.append(futures[0].then(lambda _: futures[1].wait()))


def two_calls(rank):
    for _ in range(2):
        check(rank, rank.kept["way"].sum(rows(rank)))


def wait_for_the_chain(rank):
    comm = rank.kept["way"].comm
    comm.check()
    comm.timeout = 0.05
    check(rank, rank.kept.pop("futures")[2].wait()[0])


@ON_CPU
def test_a_callback_that_waits_for_a_later_future_is_freed(pair):
    pair.run(ways.keep, "backend")
    pair.run_on([0], chain_onto_a_later_future)
    pair.run_on([1], two_calls)
    pair.run_on([0], wait_for_the_chain)
    pair.run(ways.drop)
