"""Without its exit barrier a one-shot kernel gives wrong sums, and the tests can tell."""

import re
import shutil

import pytest
import torch

from symmcomm._engines.cuda.compiler import SOURCES

CALLS = 200


def wrong_sums(rank, sources, kernels):
    import symmcomm.kernels.triton
    from symmcomm._engines.cuda import compiler

    compiler.SOURCES = sources
    symmcomm.kernels.triton.__path__ = [str(sources / "triton")]
    rank.join_group()
    # With max_bytes=0 the self-test runs no one-shot kernel, and so does not refuse the broken one.
    comm = symmcomm.Communicator(device=rank.device, kernels=kernels, max_bytes=0, workspace_bytes=1 << 20)
    tensors = torch.arange(float(CALLS)).unsqueeze(1).repeat(1, 4096).to(rank.device)
    for tensor in tensors:
        comm.all_reduce(tensor, algorithm="one_shot")
    comm.check()
    return int((tensors.cpu() != rank.world * torch.arange(float(CALLS)).unsqueeze(1)).any(dim=1).sum())


@pytest.mark.gpu
@pytest.mark.virtual_node
@pytest.mark.parametrize(
    ("kernels", "file"), [("cuda", "cuda/one_shot.cu"), ("triton", "triton/one_shot.py")]
)
def test_wrong_sums_without_it(fresh, tmp_path, kernels, file):
    assert sum(fresh("cuda", 4).run(wrong_sums, SOURCES, kernels)) == 0
    copy = shutil.copytree(SOURCES, tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    edited, removed = re.subn(r".*\.exit_barrier\(.*\n", "", (copy / file).read_text())
    assert removed == 1
    (copy / file).write_text(edited)
    assert sum(fresh("cuda", 4).run(wrong_sums, copy, kernels)) > 0
