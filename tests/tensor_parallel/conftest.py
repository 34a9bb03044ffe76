import pytest

from tests.ranks import long_lived
from tests.tensor_parallel.helpers import join_backend


@pytest.fixture(scope="package")
def backend():
    """`backend(kind, world)` gives long-lived ranks whose default group has our backend."""
    with long_lived(join_backend) as ranks:
        yield ranks
