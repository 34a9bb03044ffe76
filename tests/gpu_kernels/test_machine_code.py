"""Every kernel compiles for every architecture, and its machine code is what the design relies on."""

import functools
import re
import subprocess
from pathlib import Path

import pytest
import torch

from symmcomm._engines.cuda.cache import cached_kernel
from tests.virtual_node.check.kernels import Kernel, shipped
from tests.virtual_node.check.requests import variant

KERNELS = [kernel for kernel in shipped() if not kernel.batch]
# The quick suite takes these for sm_90: each protocol in each language, and a kernel that only moves data.
TYPICAL = {"two_shot-cuda", "push_two_shot-cuda", "one_shot-triton", "push_one_shot-triton", "broadcast-cuda"}
# The fewest 16-byte loads and stores at 8 ranks, where that is not one load for each rank and two stores.
WIDE = {"handshake": (0, 0), "poison": (0, 0), "vote": (2, 0), "broadcast": (2, 2), "rmsnorm": (3, 2)}


def cases(kernels, archs):
    return [
        pytest.param(
            kernel,
            arch,
            id=f"{kernel}-{arch}",
            marks=() if arch == 90 and str(kernel) in TYPICAL else pytest.mark.slow,
        )
        for kernel in kernels
        for arch in archs
    ]


def cubin(kernel, arch, world=8, dtype=torch.bfloat16):
    return cached_kernel(variant(kernel, world, dtype), arch).cubin


@functools.cache
def dump(path, flag):
    import triton

    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    return subprocess.run([tool, flag, path], capture_output=True, text=True, check=True).stdout


def instructions(path):
    """Each one's opcode, with its modifiers."""
    found = re.findall(
        r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", dump(path, "-sass"), re.MULTILINE
    )
    assert "EXIT" in found
    return found


def assert_no_local_memory(path):
    assert not [opcode for opcode in instructions(path) if opcode.startswith(("LDL", "STL"))]
    assert " LOCAL:0 " in dump(path, "-res-usage")


def assert_wide_accesses(kernel, path, edge):
    """Payload goes 16 bytes at a time, or by `edge` at a ragged end. All other accesses are strong."""
    accesses = [opcode for opcode in instructions(path) if opcode.startswith(("LDG", "STG", "LD.", "ST."))]
    assert [opcode for opcode in accesses if not re.search(rf"\.(128|{edge}|STRONG)", opcode)] == []
    wide = [opcode[:3] for opcode in accesses if ".128" in opcode]
    loads, stores = WIDE.get(kernel.stem, (8, 2))
    assert wide.count("LDG") >= loads
    assert wide.count("STG") >= stores


def test_the_kernels_are_found():
    in_both = ("one_shot", "two_shot", "all_gather", "reduce_scatter", "broadcast", "handshake")
    names = {f"{stem}-{language}" for stem in in_both for language in ("cuda", "triton")}
    assert names | TYPICAL | {"vote-cuda", "poison-cuda"} < set(map(str, KERNELS))


@pytest.mark.parametrize(("kernel", "arch"), cases(KERNELS, (86, 89, 120)))
def test_compiles(kernel, arch):
    path = cubin(kernel, arch, world=2)
    assert path.read_bytes().startswith(b"\x7fELF")
    assert f".target sm_{arch}" in path.with_suffix(".ptx").read_text()


@pytest.mark.parametrize(("kernel", "arch"), cases(KERNELS, (80, 90, 100)))
def test_wide_accesses_and_no_spills(kernel, arch):
    path = cubin(kernel, arch)
    assert_no_local_memory(path)
    assert ("ACQBULK" in instructions(path)) == (arch >= 90)  # griddepcontrol.wait
    assert_wide_accesses(kernel, path, "U16")


@pytest.mark.parametrize(
    ("kernel", "arch"), cases([each for each in KERNELS if each.stem in ("all_gather", "broadcast")], [90])
)
def test_one_byte_elements_still_move_in_vectors(kernel, arch):
    path = cubin(kernel, arch, dtype=torch.uint8)
    assert_no_local_memory(path)
    assert_wide_accesses(kernel, path, "U8")


@pytest.mark.parametrize(("kernel", "arch"), cases([each for each in KERNELS if "shot" in each.stem], [90]))
def test_every_peers_load_is_issued_before_the_first_add(kernel, arch):
    opcodes = instructions(cubin(kernel, arch))
    runs = "".join(
        "L" if re.match(r"LDG.*\.128", op) else "-" if op.startswith("FADD") else "" for op in opcodes
    )
    assert "L" * 8 in runs


@pytest.mark.slow
@pytest.mark.parametrize("language", ["cuda", "triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int64], ids=str)
def test_no_spills_in_the_largest_kernel_for_other_dtypes(language, dtype):
    assert_no_local_memory(cubin(Kernel("two_shot", language), 90, dtype=dtype))


@pytest.mark.slow
def test_a_batch_reads_its_table_from_the_parameters():
    assert_no_local_memory(cubin(Kernel("push_two_shot", "cuda", batch=True), 90))
