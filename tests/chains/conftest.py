import pytest

from tests.chains.kit import Kit


@pytest.fixture
def kit(mesh):
    with Kit(mesh) as made:
        yield made
