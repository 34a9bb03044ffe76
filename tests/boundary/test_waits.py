"""What `stats()` shows an operator: how long calls wait, in the kernels and in forwarded calls, and failures.

A late rank sleeps only once its peers are in the call, so the sleep is a lower bound on their wait.
"""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from symmcomm._engines.interface import Engine
from symmcomm._health.arrivals import Arrivals, Meeting
from symmcomm._health.control import Control
from symmcomm._runtime.fallback import Fallback
from symmcomm.kernels import layout
from tests.boundary import ways
from tests.failures import steps
from tests.ranks import until
from tests.tensor_parallel.helpers import capture
from tests.virtual_node import faults

BOUNDS = [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100]
LATE_S, BOUND_S = 0.02, 0.01
ATTEMPTS = 20


def growth(before, after):
    """Also checks that every figure is a counter."""
    grown = {
        key: {name: value - before[key].get(name, 0) for name, value in values.items()}
        for key, values in after.items()
    }
    assert all(value >= 0 for values in grown.values() for value in values.values()), grown
    return grown


def assert_one_long_wait(over, longest):
    assert list(over) == BOUNDS
    assert [over[bound] for bound in BOUNDS[:4]] == [1] * 4  # once, however many threads or steps waited
    assert longest > BOUND_S and not any(count for bound, count in over.items() if bound > longest)


def current_stats(comm):
    comm.check()
    until(comm._executor.monitor.look)  # `stats()` would not wait long for a starved virtual GPU
    return comm.stats()


def keep_first_waiting(rank, comm, call, name):
    """All the other ranks are late, so none of them is alone in that."""
    for attempt in range(ATTEMPTS):
        store, before, rank.kept["comm"] = rank.store(f"{name}-{attempt}"), current_stats(comm), comm
        if rank.rank:
            steps.await_entry(rank, [0])
            store.set(str(rank.rank), "")
            store.wait([str(each) for each in range(1, rank.world)] + ["counted"] * (rank.kind == "cuda"))
            time.sleep(LATE_S)
        call()
        if rank.rank == 0 and rank.kind == "cuda":  # a GPU counts a wait while it lasts
            until(lambda old=before: comm.stats()["waits_over"][BOUND_S] > old["waits_over"][BOUND_S])
            store.set("counted", "")
        del rank.kept["comm"]
        over = growth(before, after := current_stats(comm))["waits_over"]
        if rank.rank == 0:  # which has no wait to show if it lost its core on entering the call
            store.set("waited", str(over[BOUND_S]))
        if int(store.get("waited")):
            break
    if rank.rank == 0:
        assert_one_long_wait(over, after["longest_wait"]["kernels"])


def wait_in_a_way(rank, name):
    way = ways.shared(rank, name)
    calls = [lambda: way.sum(ways.rows(rank))]
    if name == "backend":
        calls.append(lambda: way.sum(ways.rows(rank).to(torch.int8)))  # which falls back
    for index, call in enumerate(calls):
        call(), call()
        keep_first_waiting(rank, way.comm, call, f"tally-{name}-{index}")


@ways.over(ways.WAYS)
def test_every_way_in_tallies_its_waits(pair, way):
    pair.run(wait_in_a_way, way)


def wait_for_two(rank, kernels, algorithm):
    comm = rank.shared(kernels=kernels)
    tensor = torch.zeros(1024, device=rank.device)
    calls = [lambda: comm.all_reduce(tensor, algorithm=algorithm)]
    calls[0]()
    if rank.kind == "cuda":
        calls.append(capture(calls[0])[0].replay)
    else:
        calls.append(lambda: comm.all_reduce(tensor, algorithm=algorithm, async_op=True).wait())
    for index, call in enumerate(calls):
        keep_first_waiting(rank, comm, call, f"tally-{kernels}-{algorithm}-{index}")


@pytest.mark.parametrize(
    ("kind", "kernels", "algorithm"),
    [
        ("cpu", "auto", "two_shot"),
        pytest.param("cuda", "triton", "push_one_shot", marks=pytest.mark.gpu),
        pytest.param("cuda", "cuda", "two_shot", marks=pytest.mark.gpu),
        pytest.param("cuda", "cuda", "push_one_shot", marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("cuda", "triton", "one_shot", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_a_call_counts_once_however_many_are_late_and_in_a_replay_too(pool, kind, kernels, algorithm):
    pool(kind, 3).run(wait_for_two, kernels, algorithm)


def start_and_fail(rank):
    way = ways.build(rank, "communicator")
    fresh = way.comm.stats()
    assert not any(value for values in fresh.values() for value in values.values()), fresh
    assert list(fresh["waits_over"]) == list(fresh["forwarded_waits_over"]) == BOUNDS

    broken = mock.patch.object(Fallback, "start", side_effect=RuntimeError("the group is broken"))
    with broken, pytest.raises(RuntimeError, match="the group is broken"):
        way.sum(ways.rows(rank).to(torch.int8))
    rank.kept["way"] = way
    return way.comm.stats()["failures"]


def failures_after_abort(rank):
    comm = rank.kept["way"].comm
    if rank.rank == 0:
        comm.abort()
    until(lambda: comm.stats()["failures"]["AbortedError"])  # with no call of its own
    steps.caught(comm.check)
    ways.drop(rank)
    return comm.stats()["failures"]


def test_counts_start_from_zero_after_set_up_and_failures_show_on_every_rank(pair):
    kinds = "AbortedError", "CollectiveError", "CollectiveTimeoutError", "MismatchError", "PeerLostError"
    expected = dict.fromkeys(kinds, 0) | {"fallback": 1}
    assert pair.run(start_and_fail) == [expected] * 2
    assert pair.run(failures_after_abort) == [expected | {"AbortedError": 1}] * 2


def forwarded_calls(rank, group):
    """By method: the call, which rank 1 is late to, and the bytes that it counts on rank 0."""
    x, out = ways.rows(rank, 2), ways.rows(rank, 2)
    options = {"group": group, "async_op": True}
    return {
        "all_to_all_single": (lambda: dist.all_to_all_single(out, x, **options), 32),
        "gather": (lambda: dist.gather(x[0], None if rank.rank else list(out), 0, **options), 16),
        "scatter": (lambda: dist.scatter(out[0], list(x) if rank.rank else None, 1, **options), 16),
        "recv": (lambda: dist.isend(x, 0, group) if rank.rank else dist.irecv(out, 1, group), 32),
    }


def finish(rank, work):
    work.wait()
    if rank.kind == "cuda":
        torch.cuda.synchronize()


def late_to_a_forwarded_call(rank, way, name, call, lateness):
    """Rank 1 makes the call through `lateness`. Returns by how much this rank's counters have grown."""
    store, arrivals = rank.store(name), way.comm._executor.arrivals

    def settled():
        way.comm.stats()
        return not (arrivals._unreached or any(arrivals._unsettled.values()))

    def pause():
        store.wait(["entered"])
        time.sleep(LATE_S)

    finish(rank, call())  # NCCL holds up the host in a first call
    until(settled)
    before = way.comm.stats()
    work = lateness(pause, call) if rank.rank else call()
    if rank.rank == 0:
        if rank.kind == "cuda":
            torch.cuda.current_stream().synchronize()
        store.set("entered", "")
    finish(rank, work)
    until(settled)
    grown = growth(before, after := way.comm.stats())
    assert not any(grown["waited_for"].values()) and not any(grown["calls"].values())
    if rank.rank:
        assert not any(grown["forwarded_waited_for"].values())
    else:
        assert grown["forwarded_waited_for"][0] == 0 and grown["forwarded_waited_for"][1] > BOUND_S
        assert_one_long_wait(grown["forwarded_waits_over"], after["longest_wait"]["forwarded"])
    return grown


def with_a_slow_host(pause, call):
    pause()
    return call()


def with_a_slow_gpu(pause, call):
    """The host is on time, and its GPU is not."""
    faults.stall()
    try:
        torch.ones(1, device="cuda")
        work = call()
        pause()
    finally:
        faults.resume()
    return work


def be_late_to_forwarded_calls(rank):
    way = ways.build(rank, "backend")
    for method, (call, size) in forwarded_calls(rank, way.group).items():
        grown = late_to_a_forwarded_call(rank, way, method, call, with_a_slow_host)
        assert rank.rank or {name: n for name, n in grown["forwarded_bytes"].items() if n} == {method: size}
    dist.destroy_process_group(way.group)


@ways.needs_backend
def test_a_slow_rank_does_not_hide_behind_a_forwarded_call(pair):
    pair.run(be_late_to_forwarded_calls)


def have_a_slow_gpu(rank):
    way = ways.build(rank, "backend")
    x, out = ways.rows(rank, 2), ways.rows(rank, 2)
    torch.ones(1, device="cuda")  # loads the op, which a stalled GPU could not
    graph = capture(lambda: dist.all_to_all_single(out, x, group=way.group))[0]
    graph.replay()  # which no rank numbers, so the later calls still match
    call = forwarded_calls(rank, way.group)["all_to_all_single"][0]
    late_to_a_forwarded_call(rank, way, "slow-gpu", call, with_a_slow_gpu)
    del graph
    dist.destroy_process_group(way.group)


@ways.needs_backend
@pytest.mark.parametrize("kind", [pytest.param("cuda", marks=steps.ON_NODE)])
def test_nor_does_a_slow_gpu_whose_host_is_on_time(pair):
    pair.run(have_a_slow_gpu)


def receive_from_anyone_first(rank):
    way, x = ways.build(rank, "backend"), ways.rows(rank)
    if rank.rank:
        dist.send(x, 0, way.group), dist.send(x, 0, way.group)
    else:
        dist.recv(x, None, way.group), dist.recv(x, 1, way.group)
    # Taken for the first receive, the second would be matched with the first send, and so on for ever.
    assert way.comm._executor.arrivals.noted == (2 if rank.rank else 0)
    stats = way.comm.stats()
    dist.destroy_process_group(way.group)
    return stats["forwarded_bytes"]


@ways.needs_backend
@pytest.mark.parametrize("kind", ["cpu"])
def test_receives_are_only_counted_after_one_from_any_source(pair):
    assert pair.run(receive_from_anyone_first) == [{"recv_anysource": 48, "recv": 48}, {"send": 96}]


@pytest.fixture
def three():
    """Each rank's arrivals, over one control block."""
    controls = [Control(-1, rank, 3) for rank in range(3)]
    for control in controls:
        control.memory = controls[0].memory
    return [Arrivals(control, Engine(torch.device("cpu"))) for control in controls]


def arrive(three, rank, number, seconds):
    others = tuple(peer for peer in range(3) if peer != rank)
    three[rank].note(Meeting(rank, others), number, round(seconds * 1e9))


def test_a_forwarded_wait_lasts_until_the_last_arrival_and_goes_to_that_rank(three):
    arrive(three, 0, 1, 10)
    arrive(three, 2, 1, 10.5)
    assert three[0].waits()[1] == {0: 0, 1: 0, 2: 0}  # not until all have come
    arrive(three, 1, 1, 12)
    assert [each.waits()[1][1] for each in three] == [2, 0, 1.5]
    tally = three[0].waits()[0]
    assert (tally.longest(), list(tally.over().values())) == (2, [1, 1, 1, 1, 1, 1, 0, 0])
    assert three[1]._control.waited_in_forwarded(2) == [0, 1.5, 0]  # for the warning


def test_an_arrival_that_a_later_one_has_overwritten_is_not_taken_for_it(three):
    arrive(three, 0, 1, 10)
    arrive(three, 2, 1, 10)
    arrive(three, 1, 1, 10)
    arrive(three, 1, 1 + layout.ARRIVALS_IN_RING, 99)
    arrive(three, 0, 2, 20)
    arrive(three, 2, 2, 21)
    assert three[0].waits()[1] == {0: 0, 1: 0, 2: 1}


def test_no_wait_is_lost_in_a_burst_that_nobody_watches(three):
    calls = 3 * layout.ARRIVALS_IN_RING
    for number in range(1, calls + 1):
        for rank in range(3):
            arrive(three, rank, number, number + (rank == 1) / 4)
    assert three[0].waits()[1] == {0: 0, 1: calls / 4, 2: 0}
