"""A search runs while the router asks whether its view is behind."""

import asyncio
from types import SimpleNamespace

from agentreach.v1.router_pb2 import SearchRequest
from reach_router.search.api import Search
from reach_router.search.child import Child
from reach_router.search.messages import Setup
from tests.support.catalogue import ADMIN, World


async def test_an_answer_from_a_view_that_was_behind_is_not_given(monkeypatch):
    world, answered, ask = World(), asyncio.Event(), Child.ask

    async def asking(*arguments):
        answer = await ask(*arguments)
        answered.set()
        return answer

    async def catch_up():
        await answered.wait()
        search.notify(world.offer("tuner", "tune_zither"))

    monkeypatch.setattr(Child, "ask", asking)
    barrier = SimpleNamespace(catch_up=catch_up)
    search = Search(world.catalogue, barrier, Setup("", "off", "", "", "", "info"))
    running = asyncio.create_task(search.run())
    try:
        async with asyncio.timeout(60):
            response = await search.search(SearchRequest(query="zither"), ADMIN)
    finally:
        process = search._session.child._process
        running.cancel()
        await process.wait()
    assert [skill.name for skill in response.skills] == ["tune_zither"]
