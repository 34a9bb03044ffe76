"""Collectives of heap tensors: the same bits, and no staging copy."""

import ctypes
import gc
import itertools
import random
import signal
from unittest import mock

import pytest
import torch

from symmcomm import CollectiveError
from symmcomm.kernels import layout
from symmcomm.nn import RowParallelLinear
from tests.failures import steps
from tests.reference import assert_same_bits, inputs, reduce

MIB = 1 << 20
LANGUAGES = [
    ("cpu", "auto"),
    *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("cuda", "triton")),
]


def barrier_kernels(rank, kernels):
    """Its slots are too small for a push of these sizes."""
    return rank.shared(kernels=kernels, workspace_bytes=1 << 17, heap_bytes=8 * MIB)


def placed(comm, dice, values, in_heap):
    """A view at any element of an allocation of this rank's own size, with a guard on each side."""
    before, after = dice.choice((0, 0, 1, 8)), dice.randint(1, 300)
    size = before + len(values) + after
    whole = comm.empty(size, dtype=values.dtype) if in_heap else values.new_empty(size, device=comm.device)
    view = whole.fill_(7)[before:-after].copy_(values)
    return view, lambda: whole[:before].eq(7).all() and whole[-after:].eq(7).all()


def mixed(rank, kernels, algorithms=("two_shot", "one_shot"), **options):
    comm = rank.shared(kernels=kernels, workspace_bytes=1 << 17, heap_bytes=8 * MIB, **options)
    dice, world = random.Random(rank.rank), rank.world
    forms = (
        *itertools.product(algorithms, (False, True)),
        *itertools.product(("gather", "scatter"), (False, True)),
    )
    for seed, ((form, in_place), count, share) in enumerate(
        itertools.product(forms, (8192, 21001), (1, 0.5, 0.5))
    ):
        tensors = inputs(world, count * (world if form == "scatter" else 1), torch.bfloat16, seed)
        expected = torch.cat(tensors) if form == "gather" else reduce(tensors)
        expected = expected.chunk(world)[rank.rank] if form == "scatter" else expected
        source, source_kept = placed(comm, dice, tensors[rank.rank], dice.random() < share)
        target, target_kept = placed(comm, dice, torch.zeros_like(expected), dice.random() < share)
        if form == "gather":
            source = target.chunk(world)[rank.rank].copy_(source) if in_place else source
            comm.all_gather(source, out=target)
        elif form == "scatter":
            target = comm.reduce_scatter(source, out=source.chunk(world)[rank.rank] if in_place else target)
        else:
            target = source if in_place else target
            comm.all_reduce(source, out=target, algorithm=form, async_op=True).wait()
        assert_same_bits(target, expected, f"{form}, case {seed}")
        assert source_kept()
        assert target_kept()
        if not in_place:
            assert_same_bits(source, tensors[rank.rank])
        source.zero_(), target.zero_()


@pytest.mark.parametrize("world", [2, 3, 8])
@pytest.mark.parametrize(("kind", "kernels"), LANGUAGES)
def test_any_mix_of_heap_and_plain_tensors_and_views(pool, kind, kernels, world):
    pool(kind, world).run(mixed, kernels)


def many_chunks(rank):
    comm, dice = barrier_kernels(rank, "auto"), random.Random(rank.rank)
    for seed, in_heap in enumerate(itertools.product(itertools.product((False, True), repeat=2), repeat=2)):
        tensors = inputs(2, 150_001, torch.float32, seed)
        source, source_kept = placed(comm, dice, tensors[rank.rank], in_heap[rank.rank][0])
        target, target_kept = placed(comm, dice, torch.zeros_like(source), in_heap[rank.rank][1])
        assert_same_bits(comm.all_reduce(source, out=target), reduce(tensors), str(in_heap))
        assert_same_bits(source, tensors[rank.rank])
        assert source_kept() and target_kept()


def test_a_rank_that_relays_serves_a_peer_with_any_buffers_in_its_heap(pool):
    pool("cpu", 2).run(many_chunks)


def staging_memory(comm):
    engine = comm._executor.engine
    if comm.device.type == "cpu":
        return engine.heap.start - engine._segment_bytes, engine._segment_bytes
    geometry = engine.geometry
    return (
        geometry.workspaces + comm.rank * geometry.workspace_bytes + layout.HEADER_BYTES,
        geometry.region_bytes,
    )


def leaves_no_copy(rank, kernels):
    comm = barrier_kernels(rank, kernels)
    calls = {
        "all_reduce": lambda tensor: comm.all_reduce(tensor, algorithm="two_shot"),
        "all_gather": comm.all_gather,
        "reduce_scatter": comm.reduce_scatter,
    }
    for index, ((name, call), in_heap) in enumerate(itertools.product(calls.items(), (True, False))):
        value = torch.tensor([1000.5 + index])
        tensor = comm.empty(16386)[2:] if in_heap else torch.empty(16384, device=rank.device)
        plan = comm.plan(tensor, collective=name)
        assert plan.zero_copy == ("no staging copy" in plan.reason) == in_heap
        comm.barrier()
        call(tensor.fill_(value.item()))
        comm.barrier()
        staged = ctypes.string_at(*staging_memory(comm))
        copied = any((value * factor).numpy().tobytes() * 16 in staged for factor in (1, 2))
        assert copied != in_heap, name
    assert not comm.plan(comm.empty(16384, 2)[:, 0]).zero_copy
    assert comm.plan(comm.empty(8)).zero_copy == (rank.kind == "cuda")


@pytest.mark.virtual_node
@pytest.mark.parametrize(("kind", "kernels"), LANGUAGES)
def test_no_copy_is_left_in_the_workspace_and_the_plan_says_so(pool, kind, kernels):
    pool(kind, 2).run(leaves_no_copy, kernels)


def start_late(rank):
    """Rank 1 enters the call, and is then held until rank 0 has given up and reused its tensor."""
    comm = rank.kept["comm"] = rank.communicator(timeout=1 if rank.rank == 0 else steps.FOREVER_S)
    rank.kept["tensor"] = comm.empty(3000).fill_(1)
    comm.all_gather(rank.kept["tensor"])


def enter_and_stop(rank):
    rank.kept["work"] = rank.kept["comm"].all_gather(rank.kept["tensor"], async_op=True)


def give_up_and_reuse(rank):
    error = steps.caught(rank.kept["comm"].all_gather, rank.kept["tensor"])
    rank.kept["tensor"].fill_(9)
    return error


def come_back(rank):
    return steps.caught(rank.kept["work"].wait)


def test_a_late_reader_fails_once_the_owner_has_its_tensor_back(fresh):
    ranks = fresh("cpu", 2)
    ranks.run(start_late)
    ranks.run_on([1], enter_and_stop)
    ranks.signal(1, signal.SIGSTOP)
    errors = ranks.run_on([0], give_up_and_reuse)
    ranks.signal(1, signal.SIGCONT)
    errors += ranks.run_on([1], come_back)
    assert all(isinstance(error, CollectiveError) and list(error.culprits) == [1] for error in errors)


def row_layer(rank):
    """Small whole numbers, so that any order of a matmul's terms gives the same bits."""
    generator = torch.Generator().manual_seed(0)
    whole = torch.nn.Linear(6, 1024, bias=False)
    whole.weight.data = torch.randint(-3, 4, (1024, 6), generator=generator).double()  # which is never pushed
    x = torch.randint(-3, 4, (2, 140, 6), generator=generator).double()  # 2.2 MiB out
    with rank.communicator(heap_bytes=32 << 20, workspace_bytes=1 << 20) as comm:
        layer = RowParallelLinear.from_module(whole, group=comm, split_input=True).to(rank.device)

        def lay_in_heap(x):
            gc.collect()  # the last spy, which lies in a cycle
            with mock.patch.object(comm, "all_reduce", wraps=comm.all_reduce) as spy:
                outputs.append(layer(x.to(rank.device)))
            assert_same_bits(outputs[-1].detach(), whole(x).detach())
            return spy.called and comm._executor.engine.heap.holds(spy.call_args[0][0])

        outputs = []
        assert not lay_in_heap(x)  # which records its gradient
        with torch.no_grad():
            assert not lay_in_heap(x[:, :8])
            assert lay_in_heap(x) == (rank.kind == "cuda")
            assert not comm._executor.engine.heap.holds(outputs[-1])  # a forked child would see it change
            outputs.clear()
            gc.collect()
            held = comm.empty(30 << 20 if rank.rank else 0, dtype=torch.uint8)
            assert lay_in_heap(x) == (rank.kind == "cuda" and not held.numel())


def test_the_row_layer_multiplies_into_a_gpus_heap_and_returns_private_memory(pool, kind):
    pool(kind, 3).run(row_layer)
