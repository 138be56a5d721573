"""Checks of the blocks that are no program: samples of output, and pieces of files."""

import asyncio
import json
from pathlib import Path

import yaml
from mcp import Client, StdioServerParameters

from agent_reach_sdk import Agent, Capability
from reach_agents.host.files import read_sharing
from tests.cli.programs import REACH
from tests.deploy.manifests import copy_overlay, named, render
from tests.docs.reader import reach
from tests.support.agents import http_endpoint
from tests.support.waiting import until


def compensated_step(reader, text):
    reader.apply(yaml.safe_dump({"chain": {"name": "charge", "steps": [yaml.safe_load(text)]}}))


def overlay_addition(reader, text):
    overlay = copy_overlay("dev", Path("k8s"))
    with (overlay / "kustomization.yaml").open("a") as kustomization:
        kustomization.write(text)
    maps = named(render(overlay), "ConfigMap")
    [settings] = [each["data"] for name, each in maps.items() if name.startswith("settings")]
    assert settings["REACH_LOG_LEVEL"] == "debug"
    assert len(settings) > 1


def mcp_client_settings(reader, text):
    token = reach("token", "visitor").strip()
    [settings] = json.loads(text.replace("…", token))["mcpServers"].values()
    settings["env"] |= {"HOME": reader.shell.run("printf $HOME"), "PATH": str(Path(REACH).parent)}

    async def greet():
        async with Client(StdioServerParameters(**settings)) as client:
            return await client.call_tool("greet", {"name": "Ada"})

    assert asyncio.run(greet()).structured_content == {"greeting": "Hello, Ada!"}


def status_table(reader, text):
    heading, *rows = _words(text)
    real_heading, *real = _words(until(lambda: reach("status")))
    assert (heading, [row[0] for row in rows]) == (real_heading, [row[0] for row in real])


def trace_table(reader, text):
    with Agent(agent_id="visitor").connect() as caller:
        task = caller.invoke_skill("greet", {"name": "Ada"})
        task.wait_result()
    heading, _task, *rows = _words(text)
    _title, real_heading, _task, *real = _words(reach("trace", task.task_id))
    assert (heading, [row[0] for row in rows[:2]]) == (real_heading, [row[0] for row in real[:2]])


def _words(table):
    return [line.split() for line in table.splitlines()]


def event_stream(reader, text):
    answer = 200, text, {"Content-Type": "text/event-stream"}
    offered = [Capability(name="fit", scope="read_only", allowed_callers=["visitor"])]
    with (
        http_endpoint(lambda *_: answer) as url,
        Agent(agent_id="fitter", endpoint=url, capabilities=offered).connect() as fitter,
        Agent(agent_id="visitor").connect() as caller,
    ):
        fitter.register()
        *_, progress, last = caller.stream_skill("fit")
    assert (progress.fraction, progress.message, last.output) == (0.5, "fitting", {"growth": 0.04})


def truncated_output(reader, text):
    sample = json.loads(text)
    with Agent(agent_id="talker") as talker, Agent(agent_id="visitor").connect() as caller:
        offer = talker.skill("talk", allowed_callers=["visitor"], max_output_len=100)
        offer(lambda: sample["preview"].ljust(sample["length"] - len('""')))
        talker.connect().register()
        output = caller.invoke_skill("talk").wait_result()
    assert output | {"preview": output["preview"].rstrip()} == sample


def callable_json(reader, text):
    Path("callable.json").write_text(text)
    assert list(read_sharing(Path("callable.json")).allowed_callers) == ["info_agent", "report-*"]
