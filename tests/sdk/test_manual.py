"""The manual leaves nothing out."""

import re
from pathlib import Path

import pytest

from agent_reach_sdk import Agent, AsyncAgent, AsyncTaskContext, Task
from reach_cli.main import COMMANDS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("public", [Agent, AsyncAgent, AsyncTaskContext, Task])
def test_every_public_method_is_mentioned(public):
    mentioned = re.findall(r"(?:[`.]|await )(\w+)", (DOCS / "sdk.md").read_text())
    assert [name for name in dir(public) if name[0] != "_" and name not in mentioned] == []


def test_every_command_is_mentioned():
    manual = (DOCS / "cli.md").read_text()
    assert [command for command in COMMANDS if f"reach {command}" not in manual] == []
