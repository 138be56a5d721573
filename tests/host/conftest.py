from contextlib import ExitStack

import pytest

from agent_reach_sdk import Agent
from tests.cli.conftest import reach  # noqa: F401
from tests.cli.programs import REACH, Program
from tests.support.client import Client


@pytest.fixture(scope="session")
def mesh(new_mesh):
    """One of its own, since folders fix the names of skills and share them with everyone."""
    with new_mesh() as own:
        yield own


@pytest.fixture(scope="session")
def start_host(mesh):
    def start(root, *options, env=None):
        command = [REACH, "host", root, *options]
        return Program(command, root.with_suffix(".log"), mesh.env | (env or {}))

    return start


@pytest.fixture(scope="session")
def agent(mesh):
    """`agent("alice")` calls under that name; "main" has the orchestrator role."""
    agents = {}
    with ExitStack() as stack, Client(mesh.address, mesh.admin_token) as admin:

        def get(name):
            if name not in agents:
                token = admin.IssueToken(subject=name, roles=["orchestrator"] * (name == "main"))
                connected = Agent(name).connect(mesh.address, token=token.token)
                agents[name] = stack.enter_context(connected)
            return agents[name]

        yield get


@pytest.fixture(scope="session")
def call(agent):
    return lambda who, *what, **how: agent(who).invoke_skill(*what, **how).wait_result(60)
