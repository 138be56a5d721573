import pytest

from reach_registry.store import embedded
from reach_registry.store import etcd as etcd_store
from tests.registry.watching import Watch
from tests.support.client import Client
from tests.support.waiting import running


@pytest.fixture(scope="session")
def pair(new_mesh):
    """Two registries on one etcd, with an audit service."""
    with new_mesh(services=["registry", "audit"]) as mesh:
        mesh.second = mesh.add_replica("registry")
        mesh.second.wait_ready()
        yield mesh


@pytest.fixture
def first(pair):
    with Client(pair.address, pair.admin_token) as client:
        yield client


@pytest.fixture
def second(pair):
    with Client(pair.second.address, pair.admin_token) as client:
        yield client


@pytest.fixture
def holder(pair, first):
    """`holder("name", roles=…)` is a client of the first registry with such a token."""
    return lambda subject, **grants: first.using(pair.token(subject, **grants))


@pytest.fixture
def watch(pair, second):
    with Watch(second.using(pair.token("watcher", roles=["service"]))) as watching:
        yield watching


@pytest.fixture(params=["embedded", "etcd"])
async def store(request, etcd, tmp_path, unique):
    if request.param == "etcd":
        store = etcd_store.EtcdStore([etcd.address], f"/{unique('store')}/")
    else:
        store = embedded.EmbeddedStore(tmp_path)
    async with running(store.run()):
        yield store
    await store.close()
