"""`make verify` must fail when it should."""

import dataclasses
import re

import pytest

from tests.virtual_node.check import counts, kernels
from tests.virtual_node.check.__main__ import main
from tests.virtual_node.check.edits import EDITS
from tests.virtual_node.check.kernels import Kernel, Replacement
from tests.virtual_node.check.schedule import Schedule

PUSH = Kernel("push_one_shot", "cuda")


@pytest.mark.parametrize("name", EDITS)
def test_edit_still_applies(name):
    edited = [kernel for kernel in kernels.shipped() if EDITS[name].applies(kernel)]
    assert edited
    for kernel in edited:
        assert kernels.edited_sources(kernel, EDITS[name].replacements(kernel)) != kernels.edited_sources(
            kernel, ()
        )


def test_an_outdated_edit_is_an_error():
    with pytest.raises(LookupError, match="no longer applies"):
        kernels.edited_sources(PUSH, [Replacement("sync.cuh", "no such text", "")])


def test_a_finding_replays_with_ranks_and_source_lines(capsys):
    schedule = Schedule("healthy", Kernel("one_shot", "cuda"), 2, 0, "acquire-relaxed")
    assert main(["--replay", str(schedule)]) == 1
    report = capsys.readouterr().out
    assert report == f"{schedule.run().finding}\n"
    assert report.startswith("race: ")
    assert sorted(re.findall(r"\n  rank (\d).* inlined at cuda/one_shot\.cu:\d+", report)) == ["0", "1"]


def test_counts_and_their_targets():
    row = counts.count(PUSH, 2, 64 * counts.KIB)
    assert (row.crossings, row.link_bytes, row.system_fences) == (1, 64 * counts.KIB + 8, 0)
    twin = dataclasses.replace(row, kernel=PUSH._replace(language="triton"))
    assert not list(counts.misses([row, twin]))
    for change in (
        {"crossings": 2},
        {"system_fences": 1},
        {"link_bytes": 66 * counts.KIB},
        {"widths": (4, 8)},
        {"instructions": row.instructions * 4 // 3},
    ):
        assert list(counts.misses([row, dataclasses.replace(twin, **change)])), change
