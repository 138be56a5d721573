from contextlib import ExitStack

import pytest

from agent_reach_sdk import Agent


@pytest.fixture
def connect(unique):
    """`connect(mesh)` is an SDK agent that is closed after the test."""
    with ExitStack() as stack:

        def make(mesh, address=None, **options):
            agent = Agent(unique("agent"), **options)
            stack.callback(agent.close, drain_timeout=0)
            token = mesh.token(agent.agent_id, provides=["*"])
            return agent.connect(address or mesh.address, token=token)

        yield make


@pytest.fixture
def offer(unique):
    """Registers a handler for anyone to call, and returns the name of its skill."""

    def register(agent, handler, **fields):
        agent.skill(name := unique("skill"), allowed_callers=["*"], **fields)(handler)
        agent.register()
        return name

    return register
