"""What watchers and agents see when a registry or etcd goes away."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from agentreach.v1.registry_pb2 import Removal
from agentreach.wire.errors import ReachError
from tests.registry.watching import Watch
from tests.support.client import Client, refused
from tests.support.waiting import until
from tools.servers import Etcd

LEASE_S = 3


@contextmanager
def operating(mesh):
    token = mesh.token("operator", roles=["admin", "service"])
    with mesh, Client(mesh.address, token) as client:
        yield client


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def register(client, name, heartbeat_ms=LEASE_S * 1000 // 3):
    agent = {"agent_id": name, "instance_id": "one", "heartbeat_interval_ms": heartbeat_ms}
    return client.Register(agent=agent)


def succeeds(call, *arguments, **fields):
    try:
        call(*arguments, **fields)
    except ReachError as error:
        if not error.retryable:
            raise
        return False
    return True


def only_the_silent_agent_is_dropped(client, watch):
    def renewed_until_then():
        succeeds(client.Heartbeat, agent_id="back", instance_id="one")
        return "silent" not in watch.agents()

    until(renewed_until_then)
    assert watch.agents() == {"back"}
    assert len(watch.news("agents/back")) == 1
    assert watch.news("agents/silent")[-1] == Removal(key="agents/silent/one", expired=True)


def test_a_restarted_registry_gives_agents_a_lease_to_come_back(new_mesh):
    with operating(mesh := new_mesh(services=["registry"], etcd=None)) as client:
        client.apply("route: {name: kept, target_skill: x}")
        for name in ("back", "silent"):
            register(client, name)
        mesh["registry"].kill()
        mesh["registry"].start()
        with Watch(client) as watch:
            assert watch.agents() == {"back", "silent"}
            assert [document.name for document in watch.all("document")] == ["kept"]
            only_the_silent_agent_is_dropped(client, watch)
            assert len(watch.all("replica")) == 1


def test_a_registry_frozen_past_the_lease_blames_no_agent(new_mesh):
    with operating(mesh := new_mesh(services=["registry"])) as client, Watch(client) as watch:
        for name in ("back", "silent"):
            register(client, name)
        until(lambda: len(watch.agents()) == 2)
        with frozen(mesh["registry"].pid):
            time.sleep(LEASE_S + 1)  # The outage itself: etcd lets both leases go.
        only_the_silent_agent_is_dropped(client, watch)


@pytest.fixture
def cluster(tmp_path):
    with Etcd(tmp_path, members=3) as cluster:
        yield cluster


def test_one_lost_member_stops_nothing_and_a_lost_quorum_leaves_a_stale_view(new_mesh, cluster):
    mesh = new_mesh(services=["registry"], etcd=cluster.address)
    with operating(mesh) as client, Watch(client) as watch:
        register(client, "before", 15_000)
        cluster.kill(0)
        until(lambda: succeeds(register, client, "after", 15_000))
        client.Heartbeat(agent_id="before", instance_id="one")
        until(lambda: watch.agents() == {"before", "after"} and not watch.stale)

        cluster.kill(1)
        cluster.kill(2)
        until(lambda: watch.stale)
        with Watch(client) as late:
            assert (late.stale, late.agents()) == (True, {"before", "after"})
        with refused("STORE_UNAVAILABLE"):
            client.apply("route: {name: lost, target_skill: x}")

        cluster.start(0)
        cluster.start(2)
        until(lambda: not watch.stale)
        until(lambda: succeeds(client.Heartbeat, agent_id="before", instance_id="one"))
        assert len(watch.news("agents/")) == 2
