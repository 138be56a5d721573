from contextlib import ExitStack

import pytest

from agent_reach_sdk import Agent
from tests.cli.conftest import reach  # noqa: F401
from tests.cli.programs import REACH, Program
from tests.host.trees import write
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


@pytest.fixture(scope="module")
def host(request, start_host, tmp_path_factory):
    """Serves the test module's TREE, and must end cleanly."""
    root = tmp_path_factory.mktemp(request.path.stem.removeprefix("test_"))
    write(root, request.module.TREE)
    with start_host(root) as program:
        program.wait_for("serving")
        yield program
        program.process.terminate()
        assert program.wait() == 0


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
