import pytest

from tests.boundary.ways import join
from tests.ranks import long_lived


@pytest.fixture(scope="package")
def _joined():
    with long_lived(join) as ranks:
        yield ranks


@pytest.fixture
def pair(_joined, kind):
    """Two long-lived ranks that have run `join`."""
    return _joined(kind, 2)
