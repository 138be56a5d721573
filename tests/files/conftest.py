import os
import random

import pytest

from agentreach.wire.limits import FILE_PART_BYTES
from tests.cli.conftest import as_admin, reach  # noqa: F401
from tests.files.seaweed import Seaweed
from tests.sdk.conftest import caller, new_agent, new_async_agent, offer  # noqa: F401


@pytest.fixture
def new_file(tmp_path):
    def make(name="data.bin", size=FILE_PART_BYTES + 5):
        (path := tmp_path / name).write_bytes(random.Random(name).randbytes(size))
        return path

    return make


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        server.wait_ready()
        yield server


@pytest.fixture
def bucket(seaweed, monkeypatch):
    """A location of its own. No account, endpoint or proxy of the developer's is in reach."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in seaweed.client_env.items():
        monkeypatch.setenv(name, value)
    return f"{seaweed.location}/{os.urandom(4).hex()}"
