"""Shutdown, timeouts, handles that outlive their group, and work that is none of ours."""

import copy
import os
import pickle
import signal
import threading
from datetime import timedelta
from unittest import mock

import filelock
import pytest
import torch
import torch.distributed as dist

import symmcomm
from symmcomm import CollectiveTimeoutError
from symmcomm._engines.cuda import cache
from symmcomm._runtime import lifetime
from symmcomm.kernels import layout
from tests.boundary import ways
from tests.boundary.ways import IN_PLACE, WAYS, check, over, rows
from tests.failures import steps
from tests.failures.steps import agreed


def call_then_shut_down(rank, way):
    summing, tensor = rank.kept["way"], rows(rank)
    summing.start(tensor)
    closing, rounds = summing.comm._executor.table, []

    def announce():  # well after the grace, which must not apply
        rounds.extend([None] * closing.closed)
        if len(rounds) == 2:
            dist.group.WORLD.get_group_store().set(f"closing {way}", "")

    summing.comm._executor.monitor.periodic.append(announce)
    with mock.patch.object(lifetime, "_GRACE_S", 0):
        if way == "backend":
            dist.destroy_process_group(summing.group)
        else:
            summing.comm.close()
    check(rank, tensor)


def call_once_it_closes(rank, way):
    steps.until(lambda: dist.group.WORLD.get_group_store().check([f"closing {way}"]))
    check(rank, rank.kept["way"].sum(rows(rank)))


@over(IN_PLACE)
def test_an_orderly_shutdown_waits_for_a_late_peer(pair, way):
    pair.run(ways.keep, way)
    pair.start([0], call_then_shut_down, way)
    pair.run_on([1], call_once_it_closes, way)
    pair.finish([0])
    pair.run_on([1], ways.drop)  # which aborts, and so would fail a call that rank 0 had yet to finish


def time_out_alone(rank, how):
    way, short = rank.kept["way"], timedelta(seconds=0.05)
    call = way.sum
    if how == "group":
        (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(short, way.group)
    elif how == "communicator":
        way.comm.timeout = short
    else:
        options = dist.AllreduceOptions()
        options.timeout = short
        call = lambda tensor: way.group.allreduce([tensor], options).wait()  # noqa: E731
    error = steps.caught(lambda: (call(rows(rank)), way.comm.check()))
    assert way.comm.timeout == (steps.FOREVER_S if how == "call" else 0.05)
    return error


@pytest.mark.parametrize(
    ("way", "how"), [*((way, "group") for way in WAYS), ("communicator", "communicator"), ("backend", "call")]
)
def test_the_current_timeout_applies(pair, way, how):
    pair.run(ways.keep, way, steps.FOREVER_S)
    assert "after 0.05 s" in str(agreed(pair.run_on([0], time_out_alone, how), CollectiveTimeoutError, [1]))
    pair.run(ways.drop)


def wait_with_a_timeout(rank, seconds):
    rank.kept["comm"].timeout = seconds
    assert (rank.kept["comm"].all_reduce(steps.ones(rank)) == 2).all()


def test_time_for_which_the_job_was_suspended_is_nobodys_fault(fresh, kind):
    ranks, seconds = fresh(kind, 2), 2
    ranks.run(steps.connect)
    ranks.start([0], wait_with_a_timeout, seconds)
    ranks.run_on([1], steps.await_entry, [0])
    ranks.signal(0, signal.SIGSTOP)
    threading.Event().wait(seconds + 0.5)  # the suspension itself, which has only to outlast the timeout
    ranks.signal(0, signal.SIGCONT)
    ranks.run_on([1], let_it_look_at_its_clock)
    ranks.run_on([1], wait_with_a_timeout, steps.FOREVER_S)
    ranks.finish([0])


def let_it_look_at_its_clock(rank):
    threading.Event().wait(2 * layout.CLOCK_STEP_NS / 1e9)


def regroup(rank):
    def start(name, rank_now):
        dist.init_process_group("gloo", store=rank.store(name), rank=rank_now, world_size=2)

    start("first", rank.rank)
    weight = torch.eye(ways.WIDTH, device=rank.device).repeat(1, 2)
    layer = symmcomm.nn.RowParallelLinear.from_state_dict({"weight": weight})
    layers = [
        layer,
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.compile(layer, backend="aot_eager"),
    ]
    for name, rank_now in (("same", rank.rank), ("swapped", 1 - rank.rank)):
        for each in layers:
            check(rank, each(rows(rank)))
        dist.destroy_process_group()
        start(name, rank_now)
    for each in layers:
        with pytest.raises(ValueError, match=f"made for rank {rank.rank} of 2"):
            each(rows(rank))


def test_a_layer_refuses_a_group_that_was_made_again_with_other_ranks(fresh, kind):
    fresh(kind, 2).run(regroup)


def slow_lock(make=threading.RLock):
    """Lets the other threads run, as Python may while it makes a lock."""
    threading.Event().wait(0.05)
    return make()


def unregistered_and_threads(rank):
    store = dist.PrefixStore("unregistered", dist.group.WORLD.get_group_store())
    group = dist.ProcessGroup(store, rank.rank, 2)
    group._register_backend(
        rank.device, dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank.rank, 2)
    )
    found = []
    threads = [
        threading.Thread(target=lambda: found.append(symmcomm.get_communicator(group, rank.device)))
        for _ in range(3)
    ]
    with mock.patch.object(threading, "RLock", slow_lock):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(found) == 3 and len(set(found)) == 1
    ways.keep(rank, "function")  # building another communicator tidies up after destroyed groups
    symmcomm.all_reduce(tensor := rows(rank), group=group)
    check(rank, tensor)
    ways.drop(rank)


def test_a_group_that_torch_did_not_register_gets_one_communicator_and_keeps_it(pair):
    pair.run(unregistered_and_threads)


def beside_unrelated_work(rank, way):
    """A call that no peer ever joins stands for a long kernel."""
    summing, first, second = ways.shared(rank, way), torch.cuda.Stream(), torch.cuda.Stream()
    with rank.communicator(timeout=steps.FOREVER_S) as other:
        with torch.cuda.stream(first):
            check(rank, summing.sum(rows(rank)))
            tensor, spare = rows(rank), rows(rank)
            if rank.rank == 0:
                blocked = other.all_reduce(spare, async_op=True)
        with torch.cuda.stream(second):
            result = summing.sum(tensor)
            summing.comm.check()
            check(rank, result)
        assert rank.rank or not blocked.is_completed()
        dist.barrier(ways.shared(rank, "function").group)
        other.abort()


@over(["communicator", "backend", "layer"])
@pytest.mark.parametrize("kind", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_call_does_not_wait_for_later_work_on_the_last_calls_stream(pair, way):
    pair.run(build_a_gloo_group)
    pair.run(beside_unrelated_work, way)


def build_a_gloo_group(rank):
    ways.shared(rank, "function")


def with_the_cache_locked(rank):
    """As another job holds it, which was stopped while compiling."""
    comm, locks, compile_kernel = rank.communicator(), [], cache._build

    def build_behind_a_lock(stem, *args):
        stem.parent.mkdir(parents=True, exist_ok=True)
        locks.append(filelock.FileLock(stem.with_suffix(".lock")))
        with locks[-1]:
            return compile_kernel(stem, *args)

    os.environ["SYMMCOMM_CACHE_DIR"] = f"{rank.folder}/{rank.rank}"
    with mock.patch.multiple(cache, CALL_PATIENCE_S=0.05, _build=build_behind_a_lock):
        assert comm.broadcast(rows(rank), 0)[0].tolist() == [0, 1, 2, 3]
    return len(locks)


@pytest.mark.gpu
def test_a_held_lock_in_the_kernel_cache_does_not_hang_a_call(fresh):
    assert fresh("cuda", 2).run(with_the_cache_locked) == [2, 2]  # a broadcast has two kernels
