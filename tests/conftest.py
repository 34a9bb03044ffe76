"""Fixtures that give a test its rank processes.

A test that takes `kind` runs on CPU ranks and on CUDA ranks. `-m gpu` selects all that use CUDA ranks.
"""

import os

import pytest

from tests.ranks import REAL_GPUS, ROOT, Ranks

# Keeps the user's own cache and tuned tables out of the tests.
os.environ["SYMMCOMM_CACHE_DIR"] = str(ROOT / "build" / "test-cache")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs CUDA ranks, on real GPUs or else on the virtual node")
    config.addinivalue_line("markers", "virtual_node: needs the virtual node's faults or counters")
    config.addinivalue_line("markers", "nccl: needs two real GPUs")


def pytest_runtest_setup(item):
    if REAL_GPUS and item.get_closest_marker("virtual_node"):
        pytest.skip("needs the virtual node, and this machine has real GPUs")
    if REAL_GPUS < 2 and item.get_closest_marker("nccl"):
        pytest.skip("NCCL needs two real GPUs")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def pool():
    """`pool(kind, world)` gives long-lived ranks, for tests that leave them healthy."""
    started = {}

    def ranks(kind, world):
        if (kind, world) in started and started[kind, world].broken:
            started.pop((kind, world)).close()
        if (kind, world) not in started:
            started[kind, world] = Ranks(kind, world)
        return started[kind, world]

    yield ranks
    for each in started.values():
        each.close()


@pytest.fixture
def fresh():
    """`fresh(kind, world)` gives ranks that end with the test."""
    started = []

    def ranks(*args, **kwargs):
        started.append(Ranks(*args, **kwargs))
        return started[-1]

    yield ranks
    for each in started:
        each.close()
