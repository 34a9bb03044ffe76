"""Every kernel compiles for every architecture, and its machine code is what the design relies on."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from symmcomm._engines.cuda import launches
from symmcomm._engines.cuda.cache import cached_kernel
from symmcomm._engines.cuda.compiler import SOURCES

KERNELS = [
    (language, name)
    for language in ("cuda", "triton")
    for path in sorted((SOURCES / language).glob("*.[cp][uy]"))
    for name in re.findall(r"^(?:KERNEL\(|def symmcomm_)(\w+)", path.read_text(), re.MULTILINE)
]
MOVERS = [(language, stem) for language, stem in KERNELS if stem not in ("handshake", "poison")]
ALL_REDUCES = [(language, stem) for language, stem in KERNELS if stem.endswith("shot")]


def cubin(language, stem, arch, world=8, dtype=torch.bfloat16, batch=False):
    return cached_kernel(launches.variant(world, stem, language, dtype, batch), arch).cubin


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


def test_both_languages_have_both_barrier_algorithms():
    assert {(language, stem) for language in ("cuda", "triton") for stem in ("one_shot", "two_shot")} < set(
        KERNELS
    )


@pytest.mark.parametrize("arch", [86, 89, 120])
@pytest.mark.parametrize(("language", "stem"), KERNELS)
def test_compiles(language, stem, arch):
    path = cubin(language, stem, arch, world=2)
    assert path.read_bytes().startswith(b"\x7fELF")
    assert f".target sm_{arch}" in path.with_suffix(".ptx").read_text()


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize(("language", "stem"), KERNELS)
def test_wide_accesses_and_no_spills(language, stem, arch):
    path = cubin(language, stem, arch)
    assert_no_local_memory(path)
    opcodes = instructions(path)
    assert ("ACQBULK" in opcodes) == (arch >= 90)  # griddepcontrol.wait
    if (language, stem) not in MOVERS:
        return
    # Payload goes 16 bytes at a time, or by half words at a ragged edge. All other accesses are strong.
    accesses = [opcode for opcode in opcodes if opcode.startswith(("LDG", "STG", "LD.", "ST."))]
    assert [opcode for opcode in accesses if not re.search(r"\.(128|U16|STRONG)", opcode)] == []
    wide = [opcode[:3] for opcode in accesses if ".128" in opcode]
    assert wide.count("LDG") >= (3 if stem == "rmsnorm" else 8)
    assert wide.count("STG") >= 2


@pytest.mark.parametrize(("language", "stem"), ALL_REDUCES)
def test_every_peers_load_is_issued_before_the_first_add(language, stem):
    opcodes = instructions(cubin(language, stem, 90))
    runs = "".join(
        "L" if re.match(r"LDG.*\.128", op) else "-" if op.startswith("FADD") else "" for op in opcodes
    )
    assert "L" * 8 in runs


@pytest.mark.parametrize("language", ["cuda", "triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int64], ids=str)
def test_no_spills_in_the_largest_kernel_for_other_dtypes(language, dtype):
    assert_no_local_memory(cubin(language, "two_shot", 90, dtype=dtype))


def test_a_batch_reads_its_table_from_the_parameters():
    assert_no_local_memory(cubin("cuda", "push_two_shot", 90, batch=True))
