"""Every path gives the reference's bits, on x86 and on Arm, in any floating-point mode."""

import itertools
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from . import reference
from .build import HERE, KERNELS, SOURCES, compile_objects, link

FILTER = HERE / "reduce_filter.c"
ARM_COMPILER = "aarch64-linux-gnu-gcc"
OPTIONS = [(0.0, False), (1.0, True), (0.0, True), (-0.3, False)]  # the offset, and whether to round once

NEEDS = {
    "avx512": {"avx512f", "avx512dq", "avx512bw"},
    "avx2": {"avx2", "f16c"},
    "neon": {"asimd"},
    "portable": set(),
}
FLAGS = set(Path("/proc/cpuinfo").read_text().split())
PATHS = [name for name, flags in NEEDS.items() if flags <= FLAGS]


def request(dtype, op, inputs, norm=(0,) * 7, numbers=(0, 0, 0)):
    words = *reference.codes(dtype, op), len(inputs), inputs[0].nbytes, *norm
    return struct.pack("11Q3d", *words, *numbers) + inputs.tobytes()


def reductions():
    for dtype, op in reference.CASES:
        batches = [reference.hard_inputs(dtype, world) for world in (1, 2, 3, 7)]
        rng = np.random.default_rng(0)
        batches += [reference.random_bits(rng, dtype, 2 + count % 2, count) for count in range(1, 140)]
        batches.append(reference.random_bits(rng, dtype, 64, 1001))
        for inputs in batches:
            answers = [reference.reduce(dtype, op, inputs)] * 2
            if len(inputs) == 2:
                in_whole_lines = inputs[0].nbytes // 64 * 64 // inputs.itemsize
                answers += [each[:in_whole_lines] for each in (*answers, *inputs)]
            yield request(dtype, op, inputs), [(dtype, each) for each in answers]


def norm_problem(types, inputs, residual, weight, scale, span, options, has_residual=True):
    wide = [each != types[0] for each in types[1:]]
    form = len(weight), has_residual, *wide, scale is not None, span * inputs.itemsize, options[1]
    question = request(types[0], "SUM", inputs, form, (1e-5, scale or 0, options[0]))
    answers = reference.norm(types, inputs, residual if has_residual else None, weight, 1e-5, scale, *options)
    return question + residual.tobytes() + weight.tobytes(), answers


def norms():
    rng = np.random.default_rng(0)

    def ordinary(dtype, *shape):
        return reference.rounded(
            dtype, (rng.normal(size=shape) * 2.0 ** rng.integers(-9, 3, shape)).astype(np.float32)
        )

    floats = "FLOAT32", "FLOAT16", "BFLOAT16"
    for types in dict.fromkeys((d, r, w) for d in floats for r in (d, "FLOAT32") for w in (d, "FLOAT32")):
        dtype = types[0]
        for turn, hidden in enumerate((*range(1, 70), 1000, 4096)):
            inputs, residual = ordinary(dtype, 1 + turn % 4, 3 * hidden), ordinary(types[1], 3 * hidden)
            scale, span = (None, 0, 0.003)[turn % 3], int(rng.integers(1, 4 * hidden))
            weight, options = ordinary(types[2], hidden), OPTIONS[turn // 4 % 4]
            yield norm_problem(types, inputs, residual, weight, scale, span, options, turn % 5 > 0)
        # Rows that end at, beside and between the subtrees of every path. Only fp32 shows each last bit of a
        # factor, so the halves take more rows.
        for turn, hidden in enumerate((127, 128, 256, 257, 511, 512, 704, 1025, 2880, 5120, 7168, 20001)):
            count = hidden * (8 if dtype == "FLOAT32" or len(set(types)) > 1 else 200_000 // hidden)
            inputs, residual = ordinary(dtype, 2, count), ordinary(types[1], count)
            yield norm_problem(
                types, inputs, residual, ordinary(types[2], hidden), None, 9000, OPTIONS[1 + turn % 2]
            )
        # Every half pattern and the special values, as an input, as a residual and as a weight.
        hard = [reference.hard_inputs(each, 1)[0, : (1 << 16) + 6000] for each in types]
        for scale, options in itertools.product((None, 0, 1), OPTIONS[:2]):
            count = min(map(len, hard)) // 19 * 19
            inputs, residual = np.stack([hard[0][:count], ordinary(dtype, count)]), hard[1][-count:]
            yield norm_problem(types, inputs, residual, ordinary(types[2], 19), scale, 5000, options)
            ones = [reference.rounded(each, np.ones(len(hard[2]), np.float32)) for each in types]
            yield norm_problem(types, ones[0][None], ones[1], hard[2], scale, 5000, options)


@pytest.fixture(scope="module")
def problems():
    """Each a request, and the right results with their types."""
    return [*reductions(), *norms()]


@pytest.fixture(scope="module")
def native_filter(objects, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filter")
    everything = objects | compile_objects(folder, [FILTER], ["gcc"])
    return link(folder / "filter", everything.values(), ["gcc"])


def check(command, problems, path):
    questions = b"".join(question for question, _ in problems)
    reply = subprocess.run(command, input=questions, capture_output=True, check=True, timeout=300)
    assert reply.stderr.decode() == path
    offset = 0
    for dtype, expected in (answer for _, answers in problems for answer in answers):
        reference.assert_same(
            dtype, np.frombuffer(reply.stdout, expected.dtype, expected.size, offset), expected
        )
        offset += expected.nbytes
    assert offset == len(reply.stdout)


@pytest.mark.parametrize("mode", [[], ["hostile"]], ids=["usual", "hostile"])
@pytest.mark.parametrize("path", PATHS)
def test_path_matches_reference(native_filter, problems, path, mode):
    check([native_filter, path, *mode], problems, path)


def test_best_path_is_chosen(native_filter, problems):
    check([native_filter], problems[:1], PATHS[0])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 build")
def test_avx512s_source_matches_reference_without_the_instructions(objects, problems, tmp_path):
    """QEMU has no AVX-512. So the compiler splits that path's vectors, and the portable conversions serve."""
    text = (KERNELS / "cpu" / "path_portable.c").read_text()
    edits = {"VECTOR_BYTES 16": "VECTOR_BYTES 64"}
    for first in (0, 1):
        narrow, wider = (
            ", ".join(f"{v}[{i}]" for v in "ab" for i in range(first, lanes, 2)) for lanes in (4, 16)
        )
        edits[narrow] = wider
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (wide := tmp_path / "path_portable.c").write_text(text)
    everything = objects | compile_objects(tmp_path, [wide, FILTER], ["gcc", "-O1", "-Wno-psabi"])
    check([link(tmp_path / "filter", everything.values(), ["gcc"]), "portable"], problems, "portable")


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
@pytest.mark.parametrize("path", ["neon", "portable"])
def test_arm_matches_reference(arm_filter, problems, path):
    check(["qemu-aarch64", arm_filter], problems[:1], "neon")
    check(["qemu-aarch64", arm_filter, path, "hostile"], problems, path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs Debian's qemu-user")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 build")
@pytest.mark.parametrize(("model", "path"), [("Nehalem", "portable"), ("max", "avx2")])
def test_an_older_x86_takes_its_own_path(native_filter, problems, model, path):
    check(["qemu-x86_64", "-cpu", model, native_filter], problems[::7], path)
