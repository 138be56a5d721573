"""The manual's first example runs as written, and it leaves nothing out."""

import re
from pathlib import Path

import pytest

from agent_reach_sdk import Agent, AsyncAgent, AsyncTaskContext, Task
from reach_cli.main import COMMANDS

DOCS = Path(__file__).parents[2] / "docs"


def test_the_first_example_prints_a_forecast(mesh, unique, monkeypatch, capsys):
    manual = (DOCS / "sdk.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    for name in ("analyst", "report-agent", "trend_forecast"):  # The mesh is shared.
        example = example.replace(f'"{name}"', f'"{unique(name)}"')
    monkeypatch.setenv("REACH_ADDRESS", mesh.address)
    monkeypatch.setenv("REACH_TOKEN", mesh.admin_token)

    exec(example, {})

    assert capsys.readouterr().out == "{'region': 'south', 'weeks': 3, 'growth': 0.04}\n"


@pytest.mark.parametrize("public", [Agent, AsyncAgent, AsyncTaskContext, Task])
def test_every_public_method_is_mentioned(public):
    mentioned = re.findall(r"(?:[`.]|await )(\w+)", (DOCS / "sdk.md").read_text())
    assert [name for name in dir(public) if name[0] != "_" and name not in mentioned] == []


def test_every_command_is_mentioned():
    manual = (DOCS / "cli.md").read_text()
    assert [command for command in COMMANDS if f"reach {command}" not in manual] == []
