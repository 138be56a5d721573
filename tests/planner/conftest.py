import sys
from typing import TypedDict

import pytest

from agent_reach_sdk import Agent, ReachError
from reach_cli.local.mesh import WITHOUT_MODEL
from tests.cli.conftest import reach  # noqa: F401
from tests.cli.programs import Program
from tests.support.client import Client


class Ranking(TypedDict):
    regions: list[str]


@pytest.fixture(scope="module")
def office(new_mesh):
    """A mesh of its own, since the planner's skills have fixed names and are open to everyone."""
    with (
        new_mesh(WITHOUT_MODEL, services=("registry", "router", "executor", "audit")) as mesh,
        Agent(agent_id="office") as agent,
        Client(mesh.address, mesh.admin_token) as admin,
    ):
        mesh.admin, mesh.sent = admin, []

        @agent.skill(scope="read_only", allowed_callers=["*"])
        def slowest_regions(month: str, count: int = 2) -> Ranking:
            """Find the regions with the slowest sales in a month."""
            return {"regions": [f"north in {month}", "west", "east"][:count]}

        @agent.skill(scope="write", allowed_callers=["*"])
        def send_report(to: str, regions: list[str]):
            """Send a report on some regions to a department."""
            if to == "nobody":
                raise ReachError("INVALID_INPUT", "there is no such department")
            mesh.sent.append((to, regions))
            return {"sent": len(regions)}

        @agent.skill(scope="write", allowed_callers=["boss"])
        def close_region(region: str):
            """Close the slowest regions and send a report."""

        agent.connect(mesh.address, token=mesh.admin_token).register()
        yield mesh


@pytest.fixture(scope="module")
def start_planner(office, tmp_path_factory):
    def start(url, model, **env):
        command = [sys.executable, "-m", "reach_cli", "planner", "--url", url, "--model", model]
        return Program(command, tmp_path_factory.mktemp("planner") / "log", office.env | env)

    return start


@pytest.fixture
def asker(office, monkeypatch):
    for name, value in office.env.items():
        monkeypatch.setenv(name, value)
    office.sent.clear()
    with Agent(agent_id="clerk").connect() as agent:
        yield agent
