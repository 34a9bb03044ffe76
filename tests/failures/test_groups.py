"""A failure breaks only the communicators that hold the failed rank, and survivors regroup."""

import socket

import torch
import torch.distributed as dist

import symmcomm
from symmcomm import PeerLostError
from tests.failures import steps
from tests.failures.steps import agreed
from tests.reference import check_all_reduce

A, B, C, D = range(4)


def join(rank, members, store=None):
    rank.kept[members] = symmcomm.Communicator.from_store(
        rank.store(store or "-".join(map(str, members))),
        members.index(rank.rank),
        len(members),
        rank.device,
        timeout=steps.FOREVER_S,
        workspace_bytes=steps.WORKSPACE,
    )
    exact_sums(rank, members)


def exact_sums(rank, members):
    for seed, count in enumerate((5, steps.COUNT, 70001)):
        check_all_reduce(rank.kept[members], count, torch.bfloat16, seed=seed)


def fail(rank, members):
    rank.kept["comm"] = rank.kept[members]
    return steps.failing_call(rank)


def test_killing_b_spares_a_and_c_and_a_then_joins_d(fresh, kind):
    ranks = fresh(kind, 4)
    for members in ((A, B), (A, C)):
        ranks.run_on(members, join, members)
    ranks.signal(B)
    agreed(ranks.run_on([A], fail, (A, B)), PeerLostError, [1])
    ranks.run_on((A, C), exact_sums, (A, C))
    ranks.run_on((A, D), join, (D, A))
    ranks.run_on([A], steps.close)
    for members in ((A, C), (D, A)):
        ranks.run_on(members, exact_sums, members)


def test_survivors_regroup_on_the_same_store_with_and_without_a_replacement(fresh, kind):
    ranks = fresh(kind, 4)
    ranks.run_on((A, B, C), join, (A, B, C), "job")
    ranks.signal(A)
    agreed(ranks.run_on((B, C), fail, (A, B, C)), PeerLostError, [0])
    ranks.run_on((B, C), steps.close)
    ranks.run_on((B, C), join, (B, C), "job")
    ranks.run_on((D, B, C), join, (D, B, C), "job")


def host_a_store(rank):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    rank.kept["store"] = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return port


def join_by_tcp(rank, port):
    store = dist.TCPStore("127.0.0.1", port)
    rank.kept[A, B] = symmcomm.Communicator.from_store(store, rank.rank, 2, "cpu")
    assert not dist.is_initialized()


def test_the_stores_host_may_die(fresh):
    ranks = fresh("cpu", 3)
    ranks.run_on((A, B), join_by_tcp, *ranks.run_on([C], host_a_store))
    ranks.signal(C)
    ranks.wait_for_exit(C)
    ranks.run_on((A, B), exact_sums, (A, B))
    ranks.signal(A)
    agreed(ranks.run_on([B], fail, (A, B)), PeerLostError, [0])
