"""A schedule in which a one-shot kernel gives right sums with its exit barrier, and wrong ones without.

Both GPUs are stopped at a known store, so nothing depends on which is faster.
"""

import pytest
import torch

from symmcomm._base.waiting import wait_until
from symmcomm._engines.cuda import modules
from symmcomm._engines.cuda.cache import CachedKernel
from tests.ranks import PATIENCE_S
from tests.virtual_node import faults
from tests.virtual_node.check import requests
from tests.virtual_node.check.edits import EDITS
from tests.virtual_node.check.kernels import Kernel, compile_edited

INPUTS = [(1.0, 10.0), (2.0, 20.0)]  # by rank, then by call
# A block's stores to its peer are the entry flag, the signature and the exit flag. So rank 1 stops just
# before it reads. Rank 0 stops at its exit flag or, if there is none, once it has staged the second call.
PEER_STORES = [3, 2]


def start(rank, language):
    rank.kept["comm"] = rank.communicator(kernels=language, workspace_bytes=1 << 20)


def substitute(rank, variant, cubin, shared_bytes):
    """After set-up, whose self-test might notice. Calls of a new size then take this kernel."""
    del modules._loaded[rank.device.index, variant]
    modules.cached_kernel = lambda *_: CachedKernel(cubin, shared_bytes)


def call_twice_and_stop(rank, elements):
    rank.kept["tensors"] = [torch.full((elements,), value, device=rank.device) for value in INPUTS[rank.rank]]
    torch.cuda.synchronize()
    faults.stall(after_peer_stores=PEER_STORES[rank.rank], device=rank.device.index)
    for tensor in rank.kept["tensors"]:
        rank.kept["comm"].all_reduce(tensor, algorithm="one_shot")
    assert wait_until(faults.is_stalled, PATIENCE_S)


def go_on(rank):
    faults.resume()
    rank.kept["comm"].check()
    return [set(tensor.tolist()) for tensor in rank.kept["tensors"]]


@pytest.mark.gpu
@pytest.mark.virtual_node
@pytest.mark.parametrize("language", ["cuda", pytest.param("triton", marks=pytest.mark.slow)])
def test_wrong_sums_without_it(fresh, tmp_path, language):
    ranks = fresh("cuda", 2)
    ranks.run(start, language)
    ranks.run(call_twice_and_stop, 64)
    assert ranks.run(go_on) == [[{3.0}, {30.0}], [{3.0}, {30.0}]]

    kernel = Kernel("one_shot", language)
    variant = requests.variant(kernel, 2, torch.float32)
    broken = compile_edited(variant, 90, EDITS["no-exit-barrier"].replacements(kernel))
    (tmp_path / "broken.cubin").write_bytes(broken.cubin)
    (tmp_path / "broken.ptx").write_text(broken.ptx)
    ranks.run(substitute, variant, tmp_path / "broken.cubin", broken.shared_bytes)
    ranks.run(call_twice_and_stop, 128)
    assert ranks.run(go_on) == [[{3.0}, {30.0}], [{12.0}, {30.0}]]  # rank 1 read rank 0's second input
