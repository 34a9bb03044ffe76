import pytest

from tests.ranks import Ranks
from tests.tensor_parallel.helpers import join_backend


@pytest.fixture(scope="package")
def backend():
    """`backend(kind, world)` gives long-lived ranks whose default group has our backend."""
    started = {}

    def ranks(kind, world):
        if (kind, world) in started and started[kind, world].broken:
            started.pop((kind, world)).close()
        if (kind, world) not in started:
            started[kind, world] = Ranks(kind, world)
            started[kind, world].run(join_backend)
        return started[kind, world]

    yield ranks
    for each in started.values():
        each.close()
