import pytest

from tests.support.stage import Stage


@pytest.fixture
def stage(mesh):
    with Stage(mesh) as staged:
        yield staged
