"""The default table's choices. No ranks are needed: dispatch is a pure function."""

import pytest
import torch
from symmcomm._dispatch.calls import Call, describe
from symmcomm._dispatch.choose import Policy, choose
from symmcomm._dispatch.table import KIB, MIB, Hardware, default_table


def chosen(size, world=8, dtype=torch.bfloat16, arch=90, link="nvlink", **options):
    policy = Policy(world, default_table(Hardware("GPU", arch, link, world)), **options)
    return choose(policy, Call("all_reduce", dtype, size // dtype.itemsize)).algorithm


@pytest.mark.parametrize(
    ("limit", "below", "above", "setting"),
    [
        (128 * KIB, "push_one_shot", "push_two_shot", {}),
        (384 * KIB, "push_one_shot", "push_two_shot", {"world": 4}),
        (16 * MIB, "push_one_shot", "fallback", {"world": 2}),
        (512 * KIB, "push_one_shot", "push_two_shot", {"arch": 100}),
        (128 * KIB, "push_one_shot", "one_shot", {"kernels": "triton"}),
        (256 * KIB - 4, "one_shot", "two_shot", {"dtype": torch.int32}),
        (512 * KIB - 4, "one_shot", "two_shot", {"dtype": torch.int32, "world": 3}),
        (16 * MIB, "two_shot", "fallback", {}),
        (16 * MIB, "two_shot", "two_shot", {"has_fallback": False, "max_bytes": 16 * MIB}),
        (64 * MIB, "two_shot", "fallback", {"max_bytes": 64 * MIB}),
        (256 * KIB, "push_two_shot", "fallback", {"link": "pcie"}),
        (4 * KIB, "push_one_shot", "push_two_shot", {"push_one_shot_bytes": 4 * KIB}),
    ],
    ids=str,
)
def test_thresholds(limit, below, above, setting):
    assert (chosen(limit, **setting), chosen(limit + 4, **setting)) == (below, above)


def test_signatures_tell_calls_apart_and_read_back():
    call = Call("all_reduce", torch.bfloat16, 4096)
    assert str(describe(call.signature("one_shot"))) == "all_reduce (bf16, 4096 elements, sum, one_shot)"
    changes = [
        {},
        {"dtype": torch.float16},
        {"dtype": torch.uint8},
        {"elements": 4096 + 2**32},
        {"op": "product"},
    ]
    changes += [
        {"collective": "all_gather"},
        *({"collective": "all_reduce_rmsnorm", "detail": n} for n in (64, 128)),
    ]
    signatures = [
        call._replace(**change).signature(name) for change in changes for name in ("two_shot", "fallback")
    ]
    assert len({str(describe(signature)) for signature in signatures}) == len(signatures)
