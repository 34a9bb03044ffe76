"""A bad argument raises before anything is sent, and harms nothing."""

import pytest
import torch
import torch.distributed as dist

import symmcomm
from tests.collectives.test_all_reduce import communicator
from tests.reference import assert_same_bits, check_all_reduce, inputs, reduce

# `x` is a 4 x 6 fp32 tensor.
REFUSALS = {
    "a list": (lambda comm, x: comm.all_reduce([1.0]), TypeError, "must be a torch.Tensor"),
    "another device": (lambda comm, x: comm.all_reduce(x.to("meta")), ValueError, "is on meta"),
    "sparse": (lambda comm, x: comm.all_reduce(x.cpu().to_sparse()), TypeError, "dense"),
    "unknown op": (lambda comm, x: comm.all_reduce(x, "mean"), ValueError, "unknown op 'mean'"),
    "op of another type": (lambda comm, x: comm.all_reduce(x, 0), TypeError, "op must be"),
    "integer average": (lambda comm, x: comm.all_reduce(x.view(torch.int32), "avg"), ValueError, "int32"),
    "unknown algorithm": (lambda comm, x: comm.all_reduce(x, algorithm="ring"), ValueError, "'ring'"),
    "algorithm of another type": (lambda comm, x: comm.all_reduce(x, algorithm=[]), TypeError, "a string"),
    "pushed integers": (
        lambda comm, x: comm.all_reduce(x.view(torch.int32), algorithm="push_one_shot"),
        ValueError,
        "cannot serve",
    ),
    "no fallback": (lambda comm, x: comm.all_reduce(x, algorithm="fallback"), ValueError, "has none"),
    "dtype with no fallback": (lambda comm, x: comm.all_reduce(x.view(torch.int8)), ValueError, "int8"),
    "expanded": (lambda comm, x: comm.all_reduce(x[0].expand(4, 6)), ValueError, "expanded"),
    "self-overlapping": (lambda comm, x: comm.all_reduce(x.unfold(1, 3, 1)), ValueError, "overlapping"),
    "out's shape": (lambda comm, x: comm.all_reduce(x, out=x.new_empty(6, 4)), ValueError, "shape"),
    "out's dtype": (lambda comm, x: comm.all_reduce(x, out=x.int()), TypeError, "dtype"),
    "out overlaps": (lambda comm, x: comm.all_reduce(x[:3], out=x[1:]), ValueError, "overlaps"),
    "out is the transpose": (
        lambda comm, x: comm.all_reduce(x[:, :4], out=x[:, :4].T),
        ValueError,
        "overlaps",
    ),
    "a tensor for a batch": (lambda comm, x: comm.all_reduce_coalesced(x), TypeError, "list of tensors"),
    "rows do not divide": (lambda comm, x: comm.reduce_scatter(x), ValueError, "divide among 3"),
    "a peer's piece": (lambda comm, x: comm.all_gather(x[:1], out=x[:3]), ValueError, "overlaps"),
    "weight's shape": (lambda comm, x: comm.all_reduce_rmsnorm(x, x, x, 1e-5), ValueError, "weight"),
    "negative eps": (lambda comm, x: comm.all_reduce_rmsnorm(x, x, x[0], -1.0), ValueError, "eps"),
}


def refusal(rank, name):
    comm = communicator(rank, "auto")
    for shape in ((4, 6), (3, 6)):  # so that the C path knows these sizes, and must refuse too
        check_all_reduce(comm, shape)
    if rank.rank == 1:  # alone, so anything that it sent would put the ranks out of step
        call, error, words = REFUSALS[name]
        original = torch.arange(24.0).view(4, 6)
        tensor = original.to(rank.device, copy=True)
        with pytest.raises(error, match=words):
            call(comm, tensor)
        assert_same_bits(tensor, original)
    check_all_reduce(comm, (4, 6), seed=1)


@pytest.mark.parametrize("name", REFUSALS)
def test_refused(pool, kind, name):
    pool(kind, 3).run(refusal, name)


def unusual(rank):
    comm = communicator(rank, "auto")
    tensors = inputs(rank.world, (5, 2), torch.float32)
    own, expected = tensors[rank.rank].to(rank.device, copy=True), reduce(tensors)
    assert_same_bits(
        comm.all_reduce(own[0].expand(5, 2), out=torch.empty_like(own)), expected[0].expand(5, 2)
    )
    assert_same_bits(comm.all_reduce(torch.nn.Parameter(own.T.clone())).detach(), expected.T)
    assert_same_bits(comm.all_reduce(own.clone(), dist.ReduceOp.MAX), reduce(tensors, "max"))
    assert_same_bits(comm.all_reduce(own.clone(), dist.ReduceOp(dist.ReduceOp.MIN)), reduce(tensors, "min"))
    with torch.inference_mode():
        inference = own.T.clone()
    assert_same_bits(comm.all_reduce(inference), expected.T)
    assert_same_bits(comm.all_reduce(own[:, 0], out=own[:, 1]), expected[:, 0])  # interleaved, yet disjoint
    if rank.kind == "cpu":
        unaligned = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).copy_(
            tensors[rank.rank].view(-1)
        )
        assert_same_bits(comm.all_reduce(unaligned).clone(), expected.view(-1))
        negated = torch.complex(own, -tensors[rank.rank]).conj().imag if rank.rank else tensors[0].clone()
        assert_same_bits(comm.all_reduce(negated).resolve_neg(), expected)


def test_unusual_but_valid_arguments(pool, kind):
    pool(kind, 3).run(unusual)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rank": 1}, ValueError, "below world_size"),
        ({"world_size": 0}, ValueError, "at least 1"),
        ({"store": {}}, TypeError, "Store"),
        ({"device": "meta"}, ValueError, "'cpu' or a CUDA device"),
        ({"device": "cuda:99"}, ValueError, "does not exist"),
        ({"kernels": "metal"}, ValueError, "kernels must be"),
        ({"kernels": "triton"}, ValueError, "needs a CUDA device"),
        ({"fallback": True}, ValueError, "needs a process group"),
        ({"fallback": "nccl"}, TypeError, "fallback must be"),
        ({"max_bytes": -1}, ValueError, "max_bytes"),
        ({"max_bytes": "8M"}, TypeError, "max_bytes"),
        ({"workspace_bytes": 100}, ValueError, "workspace_bytes"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeuot": 1}, TypeError, "timeuot"),
    ],
    ids=str,
)
def test_bad_options_leave_the_store_untouched(options, error, words):
    store = dist.HashStore()
    with pytest.raises(error, match=words):
        symmcomm.Communicator.from_store(
            **({"store": store, "rank": 0, "world_size": 1, "device": "cpu"} | options)
        )
    assert store.num_keys() == 0


def test_no_process_group_says_how_to_start_one():
    with pytest.raises(RuntimeError, match="init_process_group"):
        symmcomm.all_reduce(torch.ones(1))
