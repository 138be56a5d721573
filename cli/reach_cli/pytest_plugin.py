"""Fixtures that pytest finds wherever the package is installed. They import nothing until used."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from reach_cli.local.mesh import LocalMesh
    from reach_cli.local.trial import TrialMesh


@pytest.fixture(scope="session")
def _reach_services(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LocalMesh]:
    from reach_cli.local.mesh import WITHOUT_MODEL, LocalMesh

    mesh = LocalMesh(tmp_path_factory.mktemp("reach"), settings=WITHOUT_MODEL)
    mesh.start()
    yield mesh
    mesh.kill()


@pytest.fixture
def reach_mesh(_reach_services: LocalMesh, monkeypatch: pytest.MonkeyPatch) -> Iterator[TrialMesh]:
    """A throw-away mesh, which `connect()` finds. A test's agents and documents end with it."""
    from reach_cli.local.trial import TrialMesh

    for name in ("REACH_TOKEN_FILE", "REACH_CA_FILE", "REACH_CERT_FILE", "REACH_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in _reach_services.env.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as cleanup:
        yield TrialMesh(_reach_services, cleanup)
