"""A test that uses the `node` fixture runs in a process of its own, on a node with three GPUs."""

import base64
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests import virtual_node


@pytest.fixture(scope="package")
def node_server() -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [sys.executable, "-m", "tests.node.server"],
        env=os.environ | virtual_node.environment(3),
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as server:
        yield server


@pytest.fixture
def node(node_server: subprocess.Popen[bytes], tmp_path: Path) -> tuple[subprocess.Popen[bytes], Path]:
    return node_server, tmp_path / "output"


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if "node" not in pyfuncitem.funcargs:
        return None
    server, log = pyfuncitem._request.getfixturevalue("node")
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    message = pickle.dumps((log, pyfuncitem.path.stem, pyfuncitem.originalname, arguments))
    server.stdin.write(base64.b64encode(message) + b"\n")
    server.stdin.flush()
    if status := int(server.stdout.readline()):
        pytest.fail(f"exit status {status}\n{log.read_text()}", pytrace=False)
    return True
