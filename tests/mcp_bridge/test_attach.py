"""`reach attach mcp`, seen by an MCP client of the gateway."""

import asyncio
import json
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from reach_cli.local.ports import free_block
from tests.mcp_bridge.conftest import SHOP, attach, connected, text_of, tool_names
from tests.support.client import Client
from tests.support.stage import READ, WRITE, state
from tests.support.waiting import eventually, until
from tools.daemons import Daemon, accepts
from tools.programs import find

EVERY_KIND = [
    {"type": "text", "text": "héllo 世界", "annotations": {"audience": ["user"], "priority": 0.5}},
    {"type": "image", "data": "aGk=" * 1000, "mimeType": "image/png"},
    {"type": "audio", "data": "aGk=", "mimeType": "audio/wav"},
    {"type": "resource", "resource": {"uri": "test://a", "blob": "aGk="}},
    {"type": "resource_link", "uri": "test://b", "name": "b"},
]


@pytest.fixture(scope="module")
def shop(mesh, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    journal = folder / "journal"
    command = ("--allow", "shopper", "--", *SHOP, journal)
    with attach(mesh, folder / "log", *command, env={"SHOP_KEY": "open"}) as program:
        program.wait_for("serving 7 tools as shop")
        program.token = mesh.token("shopper")
        program.calls = lambda name: journal.read_text().split().count(name)
        yield program


def last_task(stage, skill):
    return stage.admin.ListTasks(skill=skill).tasks[0]


async def test_annotations_give_the_scope_and_a_bad_tool_hides_no_other(mesh, shop):
    with Client(mesh.address, shop.token) as shopper:
        skills = {each.skill.name: each.skill for each in shopper.ListSkills().skills}
    terms = {name: (skills[name].scope, skills[name].idempotent) for name in skills}
    assert terms["mirror"] == (READ, False)
    assert terms["hang"] == (WRITE, True)
    assert terms["swap"] == (WRITE, False)
    assert "tool 'no_schema' is left out" in shop.output
    assert "tool 'broken_schema' is left out" in shop.output


@pytest.mark.parametrize("is_error", [False, True])
async def test_a_result_passes_through_unchanged(mesh, stage, shop, revision, is_error):
    structured = {"big": 2**70, "nothing": None, "list": [1.5]}
    sent = {"content": EVERY_KIND, "structuredContent": structured, "isError": is_error}
    async with connected(mesh, shop.token, revision) as client:
        result = await client.call_tool("mirror", {"ctx": sent | {"_meta": {"shop/id": 7}}})
    got = result.model_dump(by_alias=True, exclude_none=True, exclude={"meta", "result_type"})
    assert got == sent
    assert result.meta["shop/id"] == 7
    assert state(last_task(stage, "mirror")) == ("failed" if is_error else "succeeded")


async def test_the_command_inherits_the_environment_but_for_the_meshs(mesh, shop):
    async with connected(mesh, shop.token) as client:
        environment = json.loads(text_of(await client.call_tool("environment")))
    assert environment["SHOP_KEY"] == "open"
    assert not [name for name in environment if name.startswith("REACH_")]


async def test_progress_and_a_cancel_pass_through(mesh, shop):
    heard = asyncio.Queue()
    async with connected(mesh, shop.token) as client:
        call = asyncio.create_task(
            client.call_tool("hang", progress_callback=lambda *step: heard.put(step))
        )
        assert await heard.get() == (0.25, 1, "hm")
        call.cancel()
        await eventually(lambda: shop.calls("cancelled") == 1)


async def test_a_change_to_the_list_is_followed(mesh, shop):
    async with connected(mesh, shop.token) as client:

        async def lists(present, absent):
            names = await tool_names(client)
            return present in names and absent not in names

        for old, new in (("none", "fresh"), ("fresh", "fresher")):
            await client.call_tool("swap", {"old": old, "new": new})
            await eventually(lambda: lists(new, old))  # noqa: B023
        assert text_of(await client.call_tool("fresher")) == "call 1"


async def test_a_read_survives_the_death_of_its_server(mesh, shop):
    async with connected(mesh, shop.token) as client:
        assert text_of(await client.call_tool("crash_once")) == "call 2"


@pytest.mark.parametrize("tool", ["crash_once_writing", "crash_once_overruled"])
async def test_a_write_is_not_repeated_when_its_server_dies(mesh, stage, shop, tool):
    stage.admin.apply("skill: {name: crash_once_overruled, scope: write}")
    async with connected(mesh, shop.token) as client:
        result = await client.call_tool(tool)
        assert result.is_error
        assert text_of(result).startswith("OUTCOME_UNKNOWN")
        assert last_task(stage, tool).outcome_unknown
        assert not (await client.call_tool("environment")).is_error
    assert shop.calls(tool) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_ends_with_reach_attach(mesh, tmp_path, how):
    command = ("--id", "brief", "--prefix", "brief.", "--", *SHOP, tmp_path / "journal")
    with attach(mesh, tmp_path / "log", *command) as program:
        program.wait_for("serving 7 tools as brief")
        assert program.survivors()
        program.process.send_signal(how)
        assert program.wait() == (0 if how == signal.SIGTERM else -how)
        until(lambda: not program.survivors())


def test_a_command_that_is_no_mcp_server_is_an_error(mesh, tmp_path):
    with attach(mesh, tmp_path / "log", "--", "true") as program:
        assert program.wait() == 1
        assert program.output.startswith("error: UNAVAILABLE: the MCP server does not answer")


async def test_a_client_gets_its_answer_though_one_of_two_real_servers_is_killed(mesh, tmp_path):
    server = find("mcp-server-everything")
    with ExitStack() as stack:
        twins = {
            twin: stack.enter_context(
                attach(mesh, tmp_path / twin, "--id", twin, "--allow", "fan", "--", server)
            )
            for twin in ("left", "right")
        }
        for program in twins.values():
            program.wait_for("serving")
        admin = stack.enter_context(Client(mesh.address, mesh.admin_token))
        tool, killed = "trigger-long-running-operation", []

        async def kill_its_server(*_):
            if not killed:
                killed.append(admin.ListTasks(skill=tool).tasks[0].agent_id)
                for child in psutil.Process(twins[killed[0]].process.pid).children():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()

        async with connected(mesh, mesh.token("fan")) as client:
            names = await tool_names(client)
            assert names.count(tool) == 1
            weather = await client.call_tool("get-structured-content", {"location": "Chicago"})
            assert "temperature" in weather.structured_content
            arguments = {"duration": 3, "steps": 30}
            result = await client.call_tool(tool, arguments, progress_callback=kill_its_server)
            assert text_of(result).startswith("Long running operation completed")
            assert await tool_names(client) == names
        [task] = admin.ListTasks(skill=tool).tasks
        assert task.attempt > 1
        assert task.agent_id != killed[0]


async def test_a_server_at_a_url_is_followed_through_a_restart(mesh, tmp_path):
    port = free_block(1)
    command = [sys.executable, Path(__file__).with_name("http_server.py"), str(port)]
    options = ("--allow", "remote-user", "--header", "X-Key: $REMOTE_KEY")
    with Daemon(command, tmp_path / "server") as server:
        server.wait_until(lambda: accepts(port))
        url = f"http://127.0.0.1:{port}/mcp"
        with attach(mesh, tmp_path / "log", url, *options, env={"REMOTE_KEY": "k1"}) as program:
            program.wait_for("serving 1 tool as remote")
            async with connected(mesh, mesh.token("remote-user")) as client:
                for last in (False, True):
                    await eventually(lambda: tool_names(client), 90)
                    result = await client.call_tool("whoami")
                    assert result.structured_content == {"key": "k1", "pid": server.pid}
                    if not last:
                        server.stop()
                        program.wait_for("trying again")
                        server.start()
                        await eventually(lambda: program.output.count("serving") == 2, 90)
