"""Importing and using the package changes nothing in PyTorch, and survives what PyTorch may change."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import private_names
from tests.boundary.ways import needs_backend
from tests.ranks import ROOT, environment


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment("cpu"), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_importing_torch_loads_nothing_of_ours():
    program = (
        "import sys, torch.distributed; print([name for name in sys.modules if name.startswith('symmcomm')])"
    )
    assert run("-c", program).stdout == "[]\n"


def test_pytorch_is_unchanged_after_import_and_after_each_way_in():
    assert run(Path(__file__).with_name("bystander.py")).stdout.split()[-1] == "compared"


@pytest.mark.skipif(not needs_backend.args[0], reason="this torch can have the backend")
def test_the_backend_says_which_torch_it_needs():
    program = """if True:
        import torch.distributed as dist, symmcomm
        try:
            dist.init_process_group("symmcomm", store=dist.HashStore(), rank=0, world_size=1)
        except RuntimeError as error:
            print(error)
    """
    assert "needs torch 2.14" in run("-c", program).stdout


MISREADINGS = {
    "a tensor": "_C.read_tensor = lambda tensor: None",
    "the tracing state": "_C.is_tracing = lambda: False",
    "a missing symbol": "_C.bind_torch = mock.Mock(side_effect=[RuntimeError('it lacks a symbol'), None])",
}


@pytest.mark.parametrize("fault", MISREADINGS.values(), ids=MISREADINGS)
def test_calls_work_through_python_if_c_cannot_read_this_torch(fault):
    program = f"""if True:
        from unittest import mock
        import torch, torch.distributed as dist
        from torch.fx.experimental.proxy_tensor import make_fx
        from symmcomm import _C
        {fault}
        import symmcomm
        comm, x = symmcomm.Communicator.from_store(dist.HashStore(), 0, 1, "cpu"), torch.arange(4.0)
        with mock.patch.object(comm._executor, "submit", wraps=comm._executor.submit) as slow:
            for _ in range(3):
                assert comm.all_reduce(x, out=torch.empty(4)).tolist() == [0, 1, 2, 3]
                assert comm.all_reduce_rmsnorm(x, x, x, 1e-5)[1].tolist() == [0, 2, 4, 6]
        assert slow.call_count == 6
        assert "symmcomm.all_reduce" in make_fx(lambda x: comm.all_reduce(x * 1))(x).code
    """
    assert run("-c", program).stderr.count("slower path") == 1


def test_c_can_read_this_torch():
    from symmcomm._torch import native

    assert native.IS_BOUND
    assert sum(map(bool, native.KNOWN_OPTIONS)) == (0 if needs_backend.args[0] else 8)


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.something()",
        "from torch._inductor import config",
        "from torch.distributed.distributed_c10d import _world",
        "group._get_backend(device)",
        "getattr(options, '_timeout')",
        "tensor._local_tensor = 1",
    ],
)
def test_lint_finds_a_private_name(line):
    ours = "class A:\n    def _run(self):\n        self._kept = self._run\nA()._kept\n"
    assert not private_names.findings({"ours": ours})
    assert len(private_names.findings({"ours": ours + line})) == 1
