"""Seeded random sequences of calls, of any size, dtype, op, layout and algorithm, match the reference."""

import math
from dataclasses import dataclass

import pytest
import torch

from tests.reference import DTYPES, FLOATS, assert_same_bits, inputs, ops_for, reduce

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

GUARD = 7


@dataclass(frozen=True)
class Layout:
    order: tuple  # of the dimensions in memory
    step: int
    offset: int

    def view(self, arena, shape):
        strides, stride = [0] * len(shape), self.step
        for dimension in (each for each in self.order if each < len(shape)):
            strides[dimension], stride = stride, stride * max(shape[dimension], 1)
        return arena.as_strided(shape, strides, self.offset)

    def arena(self, shape, dtype):
        return torch.full((self.offset + self.step * math.prod(shape) + 8,), GUARD, dtype=dtype)


@dataclass(frozen=True)
class Step:
    shape: tuple
    dtype: torch.dtype
    op: str
    algorithm: str
    mode: str
    repeats: int  # the second time takes the C path
    layouts: tuple  # one per rank, and one more for `out`


LAYOUTS = st.one_of(
    st.just(Layout((2, 1, 0), 1, 0)),
    st.builds(Layout, st.permutations(range(3)).map(tuple), st.integers(1, 3), st.integers(0, 9)),
)
SHAPES = st.one_of(
    st.lists(st.integers(0, 19), max_size=3).map(tuple),
    st.tuples(st.builds(lambda power, near: max(2**power + near, 0), st.integers(0, 16), st.integers(-2, 2))),
)


@st.composite
def one_step(draw, kind, kernels):
    dtype = torch.bfloat16 if kernels == "triton" else draw(st.sampled_from(DTYPES))
    algorithms = ["auto", "one_shot", "two_shot"]
    if kind == "cuda" and dtype in FLOATS:
        algorithms += ["push_one_shot"] + ["push_two_shot"] * (kernels != "triton")
    return Step(
        draw(SHAPES),
        dtype,
        draw(st.sampled_from(ops_for(dtype))),
        draw(st.sampled_from(algorithms)),
        draw(st.sampled_from(["in place", "out", "async", "refused"])),
        draw(st.integers(1, 2)),
        draw(st.tuples(*[LAYOUTS] * 4)),
    )


def run_steps(rank, kernels, sequence):
    comm, checks = rank.shared(kernels=kernels, workspace_bytes=1 << 17), []
    for seed, step in enumerate(each for each in sequence for _ in range(each.repeats)):
        tensors = inputs(rank.world, step.shape, step.dtype, seed)
        layouts = step.layouts[rank.rank], step.layouts[-1]
        expected = [layout.arena(step.shape, step.dtype) for layout in layouts]
        layouts[0].view(expected[0], step.shape).copy_(tensors[rank.rank])
        arenas = [arena.to(rank.device, copy=True) for arena in expected]
        tensor, out = (layout.view(arena, step.shape) for layout, arena in zip(layouts, arenas, strict=True))
        if step.mode == "refused":
            if rank.rank == seed % rank.world:  # on one rank alone, and so it must send nothing
                with pytest.raises(ValueError):
                    comm.all_reduce(tensor, step.op, out=out.unsqueeze(0))
        else:
            written = int(step.mode == "out")
            options = {"out": out if written else None, "async_op": step.mode == "async"}
            comm.all_reduce(tensor, step.op, algorithm=step.algorithm, **options)
            layouts[written].view(expected[written], step.shape).copy_(reduce(tensors, step.op))
        checks += [(arena, each, step) for arena, each in zip(arenas, expected, strict=True)]
    comm.check()
    for check in checks:
        assert_same_bits(*check)


@pytest.mark.parametrize(
    ("kind", "kernels", "examples"),
    [
        ("cpu", "auto", 150),
        pytest.param("cuda", "cuda", 50, marks=pytest.mark.gpu),
        pytest.param("cuda", "triton", 25, marks=pytest.mark.gpu),
    ],
)
def test_any_sequence_of_calls(pool, kind, kernels, examples):
    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.lists(one_step(kind, kernels), min_size=1, max_size=6))
    def check(sequence):
        pool(kind, 3).run(run_steps, kernels, sequence)

    check()
