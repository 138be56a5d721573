"""What an agent asks of a registry that was away or is slow, where thousands ask with it."""

import asyncio
import random
from contextlib import asynccontextmanager

import grpc
import pytest

from agent_reach_sdk import _link
from agent_reach_sdk._lease import Lease
from agent_reach_sdk._link import Link
from agentreach.v1 import registry_pb2 as pb
from agentreach.v1 import registry_pb2_grpc
from agentreach.v1.common_pb2 import Agent
from agentreach.wire.credentials import find_target
from agentreach.wire.streams import ACCEPTED
from tests.support.client import refused

BEAT = pb.HeartbeatRequest(instance_id="one")
FOUND = pb.DiscoverResponse(caller={"subject": "ann"})


class Registry(registry_pb2_grpc.RegistryServiceServicer):
    def __init__(self):
        self.asked, self.answering = [], asyncio.Event()
        self.has_streams = True
        self.answering.set()

    async def Discover(self, request, context):  # noqa: N802
        self.asked.append("Discover")
        return FOUND

    async def Register(self, request, context):  # noqa: N802
        return pb.RegisterResponse(heartbeat_interval_ms=15_000, lease_ms=45_000)

    async def Deregister(self, request, context):  # noqa: N802
        return pb.DeregisterResponse()

    async def Heartbeat(self, request, context):  # noqa: N802
        self.asked.append("Heartbeat")
        return pb.HeartbeatResponse()

    async def KeepAlive(self, requests, context):  # noqa: N802
        if not self.has_streams:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "an older release")
        self.asked.append("KeepAlive")
        await context.send_initial_metadata((ACCEPTED,))
        await context.write(pb.KeepAliveResponse(discovered=FOUND))
        async for request in requests:
            self.asked.append("beat")
            if request.heartbeat.instance_id == "crash":
                await context.abort(grpc.StatusCode.UNAVAILABLE, "gone")
            await self.answering.wait()
            await context.write(pb.KeepAliveResponse(renewed={"next_in_ms": 1000}))


@asynccontextmanager
async def linked(heartbeat_s=600):
    registry, server = Registry(), grpc.aio.server()
    registry_pb2_grpc.add_RegistryServiceServicer_to_server(registry, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    link = Link(find_target(address, "token"), "ann", heartbeat_s, patience_s=30)
    try:
        await link.refresh()
        registry.asked.clear()
        yield registry, link
    finally:
        await link.close()
        await server.stop(0)


async def test_coming_back_takes_one_stream_and_no_other_call():
    async with linked() as (registry, link):
        with refused("UNAVAILABLE", "gone"):
            await link.heartbeat(pb.HeartbeatRequest(instance_id="crash"), 30)
        registry.asked.clear()
        await asyncio.gather(link.heartbeat(BEAT, 30), link._look())
        assert registry.asked == ["KeepAlive", "beat"]


@pytest.mark.parametrize(("heartbeat_s", "streams"), [(600, 1), (0.1, 2)])
async def test_a_late_answer_is_asked_for_anew_only_after_half_an_interval(heartbeat_s, streams):
    async with linked(heartbeat_s) as (registry, link):
        await link.heartbeat(BEAT, 30)
        registry.answering.clear()
        with refused("UNAVAILABLE", "does not answer"):
            await link.heartbeat(BEAT, 0.1)
        registry.answering.set()
        assert await link.heartbeat(BEAT, 30) == 1
        assert registry.asked.count("KeepAlive") == streams
        if streams == 1:
            assert registry.asked.count("beat") == 2


async def test_a_registry_that_refuses_the_stream_gets_plain_calls():
    async with linked() as (registry, link):
        registry.has_streams = False
        assert await link.heartbeat(BEAT, 30) == 0
        await link._look()
        assert registry.asked == ["Heartbeat", "Discover"]


async def test_a_quiet_link_looks_at_once_when_the_stream_has_news_or_a_call_fails(monkeypatch):
    polls = []

    async def no_pause(wake, seconds):
        polls.append(seconds)

    async def polls_until_it_looks():
        polls.clear()
        await link._rest()
        return len(polls)

    monkeypatch.setattr(_link, "pause", no_pause)
    async with linked() as (_, link):
        await link.heartbeat(BEAT, 30)
        assert await polls_until_it_looks() == 1
        await link._look()
        assert await polls_until_it_looks() == 3
        with refused("UNAVAILABLE", "gone"):
            await link.heartbeat(pb.HeartbeatRequest(instance_id="crash"), 30)
        assert await polls_until_it_looks() == 6
        with refused("UNAVAILABLE", "no executor"):
            link.pick()
        assert await polls_until_it_looks() == 1


@pytest.mark.parametrize("silent_s", [15, 32, 38])
async def test_a_retry_is_never_put_off_past_the_end_of_the_lease(monkeypatch, silent_s):
    async with linked() as (_, link):
        lease = Lease(link)
        await lease.register(Agent(instance_id="one"))
        lease._ends_at -= silent_s
        monkeypatch.setattr(random, "uniform", max)
        wait_s = lease._spread_s()
        await lease.deregister(30)
    assert wait_s < 45 - silent_s
