from contextlib import AsyncExitStack, ExitStack

import pytest

from agent_reach_sdk import Agent, AsyncAgent
from tests.sdk.scripted import ScriptedMesh


@pytest.fixture
def new_agent(mesh, unique):
    """Makes connected agents on the shared mesh, and closes them afterwards."""
    with ExitStack() as stack:

        def make(**options):
            agent = Agent(unique("agent"), **options)
            stack.callback(agent.close, drain_timeout=0)
            return agent.connect(mesh.address, token=mesh.admin_token)

        yield make


@pytest.fixture
async def new_async_agent(mesh, unique):
    async with AsyncExitStack() as stack:

        async def make(**options):
            agent = AsyncAgent(unique("agent"), **options)
            stack.push_async_callback(agent.close, drain_timeout=0)
            return await agent.connect(mesh.address, token=mesh.admin_token)

        yield make


@pytest.fixture
def offer(new_agent, unique):
    """Registers a function on an agent of its own, for anyone to call; returns the skill's name."""

    def register(function, max_concurrency=None, **fields):
        agent, name = new_agent(max_concurrency=max_concurrency), unique("skill")
        agent.skill(name, **{"scope": "read_only", "allowed_callers": ["*"], **fields})(function)
        agent.register()
        return name

    return register


@pytest.fixture
def caller(new_agent):
    return new_agent()


@pytest.fixture
async def scripted():
    async with ScriptedMesh() as peer:
        yield peer
