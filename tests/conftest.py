"""Fixtures that every area shares. All of them are real processes."""

import itertools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from reach_cli.local.mesh import LocalMesh

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A shell ignores SIGINT in a background job, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_numbers = itertools.count(1)
# These build, download or wait the longest, so they start first and do not hold up the end.
_LONGEST = ("polyglot", "deploy", "chaos", "mcp_bridge", "console", "robustness", "cli")


def pytest_collection_modifyitems(items):
    rank = {area: position for position, area in enumerate(_LONGEST)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, len(rank)))


@pytest.fixture(scope="session", autouse=True)
def _no_ambient_mesh(tmp_path_factory):
    """Keeps the tests away from a mesh that the developer has running."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("REACH_")]:
            patch.delenv(name)
        patch.setenv("REACH_DEV_DIR", str(tmp_path_factory.mktemp("dev")))
        patch.setenv("REACH_SEARCH_MODEL", "off")
        yield


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    from tools.servers import Etcd

    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    from tools.servers import Postgres

    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def new_mesh(etcd, tmp_path_factory):
    """`with new_mesh(…) as mesh` gives a mesh of its own on real etcd; see LocalMesh."""

    def make(settings=None, **options):
        settings = {"REACH_ETCD_PREFIX": f"/mesh-{next(_numbers)}/", **(settings or {})}
        settings.setdefault("REACH_SEARCH_MODEL", "off")
        options.setdefault("etcd", etcd.address)
        return LocalMesh(tmp_path_factory.mktemp("mesh"), settings=settings, **options)

    return make


@pytest.fixture(scope="session")
def mesh(new_mesh):
    """Shared by all tests: use `unique` names, and do not stop its services."""
    with new_mesh() as shared:
        yield shared


@pytest.fixture
def admin(mesh):
    from tests.support.client import Client

    with Client(mesh.address, mesh.admin_token) as client:
        yield client


@pytest.fixture
def stage(mesh):
    from tests.support.stage import Stage

    with Stage(mesh) as staged:
        yield staged


@pytest.fixture
def unique():
    """`unique("echo")` is a name that no other test uses, nor one that resembles it."""
    return lambda word: f"{word}_{next(_numbers)}_{os.urandom(4).hex()}"
