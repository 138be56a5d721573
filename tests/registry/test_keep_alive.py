"""Heartbeats on a stream, and the leases that agents then share."""

import asyncio
import re
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

from agent_reach_sdk import AsyncAgent, Capability
from agentreach.v1.common_pb2 import Agent
from agentreach.v1.registry_pb2 import AnnounceRequest, KeepAliveRequest, Replica
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import bearer, open_channel
from agentreach.wire.status import reach_errors
from reach_model.endpoints import AllowList
from reach_model.identity import Caller
from reach_registry import cohorts, keys
from reach_registry.agents import Agents
from reach_registry.catalog import Catalog
from reach_registry.cohorts import MIN_HOLDERS
from reach_registry.feed import Feed
from reach_registry.mirror import Mirror
from reach_registry.outages import CONTACT_INTERVAL_S
from reach_registry.outbox import Outbox
from reach_registry.presence import Presence
from reach_registry.replicas import Replicas
from tests.support.client import refused
from tests.support.waiting import eventually, running

ADMIN = Caller("admin", "human", ("admin",))
NAMES = [f"agent{number}" for number in range(MIN_HOLDERS)]


class Crowd:
    """A registry's parts, with a list of the leases that it has renewed."""

    def __init__(self, store):
        self.catalog, self.renewed, renew = Catalog(Feed()), [], store.renew
        store.renew = lambda lease: self.renewed.append(lease) or renew(lease)
        self.mirror = Mirror(store, self.catalog.apply, lambda stale: None)
        outbox = Outbox(self.mirror, self.catalog)
        self.presence = presence = Presence(self.mirror, self.catalog, outbox)
        self.agents = Agents(self.mirror, self.catalog, outbox, presence, AllowList([]))

    async def register(self, name, **fields):
        await self.agents.register(Agent(agent_id=name, instance_id="one", **fields), ADMIN)

    async def beat(self, names):
        return await asyncio.gather(*(self.agents.paced_beat(name, "one", ADMIN) for name in names))

    def leases(self, names):
        return {self.catalog.leases.get(keys.agent(name, "one")) for name in names}

    async def unite(self, **fields):
        async def united():
            await self.beat(NAMES)
            return len(self.leases(NAMES)) == 1

        await asyncio.gather(*(self.register(name, **fields) for name in NAMES))
        await eventually(united)
        await eventually(lambda: not self.agents._cohorts._jobs)
        self.renewed.clear()
        return self.leases(NAMES).pop()


@pytest.fixture
async def crowd(store):
    crowd = Crowd(store)
    async with running(crowd.mirror.follow()):
        await crowd.mirror.loaded.wait()
        yield crowd


async def test_heartbeats_that_come_together_cost_one_renewal(crowd):
    shared = await crowd.unite()
    waits = await crowd.beat(NAMES)
    assert crowd.renewed == [shared]
    assert all(0 < wait <= 15 for wait in waits)


async def test_a_silent_agent_is_left_on_a_lease_that_nobody_renews(crowd):
    shared = await crowd.unite(heartbeat_interval_ms=1000)
    silent, *others = NAMES

    async def lapsed():
        await crowd.beat(others)
        return keys.agent(silent, "one") in crowd.catalog.lapsed

    await eventually(lapsed)
    assert shared not in crowd.renewed
    assert crowd.leases(others).isdisjoint({None, shared})


@pytest.mark.parametrize("how", ["paced", "plain", "register"])
async def test_one_holder_never_renews_the_lease_of_the_others(crowd, how):
    shared = await crowd.unite()
    eager, *others = NAMES
    if how == "paced":
        await crowd.beat([eager])
    elif how == "plain":
        await crowd.agents.heartbeat(eager, "one", ADMIN)
    else:
        await crowd.register(eager, not_ready=True)
    assert shared not in crowd.renewed
    assert crowd.leases(others) == {shared}
    assert crowd.leases([eager]).isdisjoint({None, shared})


async def test_a_holder_that_deregisters_disturbs_no_other(crowd):
    shared = await crowd.unite()
    gone, *others = NAMES
    await crowd.agents.deregister(gone, "one", ADMIN)
    await crowd.beat(others)
    assert (crowd.renewed, crowd.leases(others)) == ([shared], {shared})
    with refused("LEASE_LOST"):
        await crowd.beat([gone])


async def test_holders_whose_shared_lease_ran_out_get_new_ones(crowd):
    shared = await crowd.unite(heartbeat_interval_ms=1000)
    await eventually(lambda: len(crowd.catalog.lapsed) == len(NAMES))
    await crowd.beat(NAMES)
    assert crowd.leases(NAMES).isdisjoint({None, shared})


@pytest.mark.parametrize("how", ["shared with the silent", "ran out"])
async def test_agents_that_return_together_get_one_new_lease_between_them(crowd, monkeypatch, how):
    back, silent = NAMES[:3], NAMES[3:6]
    await asyncio.gather(*(crowd.register(name, heartbeat_interval_ms=1000) for name in NAMES))
    if how == "ran out":
        await eventually(lambda: len(crowd.catalog.lapsed) == len(NAMES))
    else:
        for names in zip(back, silent, strict=True):
            agents = [keys.agent(name, "one") for name in names]
            await crowd.presence.move({key: crowd.catalog.leases[key] for key in agents}, 60)
    granted, grant = [], crowd.mirror.store.grant
    monkeypatch.setattr(crowd.mirror.store, "grant", lambda ttl: granted.append(ttl) or grant(ttl))
    monkeypatch.setattr(cohorts, "time", SimpleNamespace(monotonic=lambda: 0.0))  # one slot
    await crowd.beat(back)
    assert granted == [3]
    assert len(crowd.leases(back) - crowd.leases(silent)) == 1


async def test_an_agent_that_leaves_during_its_heartbeat_is_not_put_under_a_lease(crowd):
    await crowd.register("gone")
    key = keys.agent("gone", "one")
    lease = crowd.catalog.leases[key]
    await crowd.agents.deregister("gone", "one", ADMIN)
    assert await crowd.presence.move({key: lease}, 45) == []
    assert not crowd.catalog.leases


async def test_an_agent_that_was_heard_is_not_dropped_for_a_slow_move(crowd, monkeypatch):
    await crowd.unite(heartbeat_interval_ms=1000)
    store, key = crowd.mirror.store, keys.agent(NAMES[0], "one")
    grant, commit = store.grant, store.commit

    async def grant_after_the_others_expired(ttl_s):
        await eventually(lambda: crowd.catalog.agents.keys() <= {key})
        monkeypatch.setattr(store, "commit", commit_slowly)
        return await grant(ttl_s)

    async def commit_slowly(guards, write):
        await asyncio.sleep(CONTACT_INTERVAL_S * 1.1)
        return await commit(guards, write)

    monkeypatch.setattr(store, "grant", grant_after_the_others_expired)
    async with running(crowd.presence.expire()):
        await crowd.beat(NAMES[:1])
    assert set(crowd.renewed) == {crowd.catalog.leases[key]}


async def test_a_registry_that_renews_too_late_does_not_drop_its_own_replicas(crowd):
    await crowd.register("silent", heartbeat_interval_ms=2000)  # outlasts a replica's lease
    replicas = Replicas(crowd.mirror, crowd.catalog, crowd.presence)
    listing = replicas.listing(Replica(service="router", replica_id="r", address="127.0.0.1:1"))
    async with running(crowd.presence.expire()), aclosing(listing):
        await anext(listing)  # It renews only while it is read.
        await eventually(lambda: not crowd.catalog.agents)
        assert crowd.catalog.lapsed == crowd.catalog.replicas.keys() == {keys.REPLICAS + "r"}


@asynccontextmanager
async def keeping_alive(address, token):
    async with open_channel(address, None) as channel:
        call = RegistryServiceStub(channel).KeepAlive(metadata=bearer(token), timeout=60)
        assert (await call.read()).discovered.caller.subject
        yield call


async def answer(call, **heartbeat):
    await call.write(KeepAliveRequest(heartbeat=heartbeat))
    while (response := await call.read()).HasField("discovered"):
        pass
    return response


async def test_a_stream_refuses_as_heartbeat_does_until_its_token_is_revoked(pair, first, unique):
    name, other = unique("agent"), unique("agent")
    for each in (name, other):
        first.Register(agent={"agent_id": each, "instance_id": "one"})
    async with keeping_alive(pair.address, pair.token(name)) as call:
        assert (await answer(call, instance_id="two")).error.reason == "LEASE_LOST"
        assert (await answer(call)).error.reason == "INVALID_ARGUMENT"
        theirs = await answer(call, agent_id=other, instance_id="one")
        assert theirs.error.reason == "PERMISSION_DENIED"
        assert 0 < (await answer(call, instance_id="one")).renewed.next_in_ms <= 15_000
        first.RevokeToken(subject=name)
        with refused("UNAUTHENTICATED", "revoked"), reach_errors():
            await call.read()


async def test_a_stream_ends_when_its_token_expires(pair, first, unique):
    token = first.IssueToken(subject=unique("agent"), lifetime_s=3).token
    with refused("UNAUTHENTICATED", "expired"), reach_errors():
        async with keeping_alive(pair.address, token) as call:
            while await call.read():
                pass


async def test_a_stream_tells_of_replicas_that_come_and_go(pair, first, unique):
    replica = {"service": "gateway", "replica_id": unique("replica"), "address": "127.0.0.1:1"}

    async def is_listed():
        listed = (await call.read()).discovered.replicas
        return replica["replica_id"] in [each.replica_id for each in listed]

    async with (
        keeping_alive(pair.address, pair.token("anyone")) as call,
        open_channel(pair.address, None) as channel,
    ):
        service = bearer(pair.token("gateway", roles=["service"]))
        announcing = RegistryServiceStub(channel).Announce(
            AnnounceRequest(replica=replica), metadata=service
        )
        while not await is_listed():
            pass
        announcing.cancel()
        while await is_listed():
            pass


def plain_calls(registry):
    with urlopen(f"http://{registry.metrics_address}/metrics") as page:
        counts = r'reach_rpcs_total\{method="(?:Discover|Heartbeat)",.*\} (.*)'
        return sum(map(float, re.findall(counts, page.read().decode())))


async def test_the_sdk_learns_of_a_lost_lease_without_polling(pair, first, watch, unique):
    name = unique("agent")
    offer = {"endpoint": "http://agent.example", "capabilities": [Capability(name=name)]}

    async def came_back_without_a_call():
        await eventually(lambda: name in watch.agents())
        [agent] = [each for each in watch.all("agent") if each.agent_id == name]
        calls, told = plain_calls(pair["registry"]), len(watch.news(f"agents/{name}"))
        first.Deregister(agent_id=name, instance_id=agent.instance_id)
        await eventually(lambda: len(watch.news(f"agents/{name}")) == told + 2)
        return plain_calls(pair["registry"]) == calls

    async with AsyncAgent(name, heartbeat_interval=1, **offer) as agent:
        await agent.connect(pair.address, token=pair.token(name, provides=[name]))
        await agent.register()
        await eventually(came_back_without_a_call)
