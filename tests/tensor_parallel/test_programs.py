"""The guide's examples and the model benchmark, run as programs."""

import contextlib
import functools
import io
import os
import re
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

from tests.ranks import ROOT
from tests.tensor_parallel.helpers import real_gpus

MODEL = "distilbert/distilgpt2"


def as_under_torchrun(rank):
    """Its variables, with a file for the store so that nothing listens on a port."""
    os.environ.update(LOCAL_RANK=str(rank.device.index or 0), LOCAL_WORLD_SIZE=str(rank.world))
    place = {"store": rank.store("program"), "rank": rank.rank, "world_size": rank.world}
    dist.init_process_group = functools.partial(dist.init_process_group, **place)


def run_guide(rank):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tensor-parallel.md").read_text(), re.S)
    as_under_torchrun(rank)
    if rank.kind == "cuda" and not real_gpus():  # Inductor's own GPU kernels need a real GPU
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
    names = {}
    for example in examples:
        exec(example, names)
    return names["normed"].cpu()


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_guides_examples_run(fresh, kind):
    first, second = fresh(kind, 2).run(run_guide)
    assert torch.equal(first, second)


def run_benchmark(rank, *arguments):
    as_under_torchrun(rank)
    sys.path.insert(0, str(ROOT / "bench"))
    sys.argv = ["model.py", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ending:
        runpy.run_path(str(ROOT / "bench" / "model.py"), run_name="__main__")
    assert ending.value.code == 0
    return output.getvalue()


def reference_text(rank, count):
    from model import PROMPT
    from transformers import GPT2LMHeadModel, GPT2Tokenizer

    tokenizer, model = GPT2Tokenizer.from_pretrained(MODEL), GPT2LMHeadModel.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=count, do_sample=False)[0, -count:])


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.nccl])])
@pytest.mark.slow
def test_the_benchmark_decodes_what_transformers_does(fresh, kind):
    pytest.importorskip("transformers")
    ranks = fresh(kind, 2)
    report = ranks.run(run_benchmark, "--model", MODEL, "--tokens", "7", "--rounds", "1")[0]
    (expected,) = ranks.run_on([0], reference_text, 8)
    assert f"text: {expected!r}" in report
    assert "same tokens: yes" in report and "fallback" not in report
