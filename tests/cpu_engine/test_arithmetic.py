"""Every path gives the reference's bits, on x86 and on Arm, in any floating-point mode."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from . import reference
from .build import HERE, SOURCES, compile_objects, link

FILTER = HERE / "reduce_filter.c"
ARM_COMPILER = "aarch64-linux-gnu-gcc"


@pytest.fixture(scope="module")
def problems():
    """Rows of dtype, op, inputs and the right answer."""
    rows = []
    for dtype, op in reference.CASES:
        batches = [reference.hard_inputs(dtype, world) for world in (1, 2, 3, 7)]
        rng = np.random.default_rng(0)
        batches += [reference.random_bits(rng, dtype, 2 + count % 2, count) for count in range(1, 140)]
        batches.append(reference.random_bits(rng, dtype, 64, 1001))
        rows += [(dtype, op, inputs, reference.reduce(dtype, op, inputs)) for inputs in batches]
    return rows


@pytest.fixture(scope="module")
def native_filter(objects, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filter")
    everything = objects | compile_objects(folder, [FILTER], ["gcc"])
    return link(folder / "filter", everything.values(), ["gcc"])


def check(command, problems):
    request = b"".join(
        np.array([*reference.codes(dtype, op), len(inputs), inputs[0].nbytes], np.uint64).tobytes()
        + inputs.tobytes()
        for dtype, op, inputs, _ in problems
    )
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True, timeout=300).stdout
    offset = 0
    for dtype, _, _, expected in problems:
        target, copy = np.frombuffer(reply, expected.dtype, 2 * expected.size, offset).reshape(2, -1)
        reference.assert_same(dtype, target, expected)
        assert np.array_equal(copy, target)
        offset += 2 * expected.nbytes


@pytest.mark.parametrize("path", ["portable", "chosen", "hostile"])
def test_path_matches_reference(native_filter, problems, path):
    check([native_filter, path], problems)


def test_best_path_is_chosen(native_filter):
    has_avx2 = {"avx2", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())
    name = subprocess.run([native_filter, "chosen"], input="", capture_output=True, text=True).stderr
    assert name == ("avx2" if has_avx2 else "portable")


@pytest.fixture(scope="module")
def arm_filter(tmp_path_factory):
    if not shutil.which(ARM_COMPILER):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    folder = tmp_path_factory.mktemp("arm")
    objects = compile_objects(folder, [*SOURCES, FILTER], [ARM_COMPILER, "-O3"])
    return link(folder / "filter", objects.values(), [ARM_COMPILER, "-static"])


@pytest.mark.slow
def test_engine_cross_compiles_for_arm(arm_filter):
    elf_machine_aarch64 = 183
    assert arm_filter.read_bytes()[18] == elf_machine_aarch64


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs Debian's qemu-user")
def test_arm_matches_reference(arm_filter, problems):
    check(["qemu-aarch64", arm_filter, "hostile"], [row for row in problems if len(row[2]) == 3])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs Debian's qemu-user")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 build")
def test_x86_without_avx_runs(native_filter, problems):
    command = ["qemu-x86_64", "-cpu", "Nehalem", native_filter, "chosen"]
    check(command, [row for row in problems if row[3].size == 139])
