"""The gateway's /mcp and `reach mcp`, with the official client in both revisions."""

import asyncio
import re
import subprocess
import sys
from typing import Literal

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.subscriptions import ToolsListChanged

from agent_reach_sdk import Agent, ReachError
from reach_cli.local.process import wait_until_ready
from reach_gateway.mcp.results import TASK_ID
from reach_gateway.mcp.tools import MAX_LISTED_SKILLS
from tests.cli.programs import REACH
from tests.mcp_bridge.conftest import connected, text_of, tool_names
from tests.support.stage import name, state
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def ann(mesh):
    """The token of the one caller that these skills allow."""
    agent = Agent("desk")
    mine = {"allowed_callers": ["ann"]}

    @agent.skill("math.add", scope="read_only", **mine)
    def add(a: int, b: int = 1) -> dict:
        """Add two numbers."""
        return {"sum": a + b}

    @agent.skill(**mine)
    def call_skill():
        raise ReachError("OUT_OF_STOCK", "none left")

    @agent.skill(**mine)
    async def linger(ctx):
        ctx.progress(0.5, ctx.task_id)
        await asyncio.Future()

    @agent.skill(**mine)
    def quarter(ctx):
        return ctx.ask("Which quarter?", schema=Literal["Q1", "Q2"])

    @agent.skill(require_permission=True, **mine)
    def refund():
        return "refunded"

    odd = {"type": "object", "properties": {"anything": True}}
    agent.skill("odd", input_schema=odd, **mine)(lambda **payload: [1, 2])
    with agent.connect(mesh.address, token=mesh.admin_token):
        agent.register()
        yield mesh.token("ann")


async def lingering(client):
    """The call, and its task's id."""
    heard = asyncio.Queue()
    call = asyncio.create_task(
        client.call_tool("linger", progress_callback=lambda *step: heard.put(step[2]))
    )
    return call, await heard.get()


def state_of(stage, task_id):
    return state(stage.admin.GetTask(task_id=task_id).task)


async def test_skills_are_tools_with_legal_names_schemas_and_hints(mesh, ann, revision):
    async with connected(mesh, ann, revision) as client:
        tools = {tool.title or tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools.keys() == {"math.add", "call_skill", "linger", "quarter", "refund", "odd"}
        assert all(re.fullmatch(r"[\w-]{1,64}", tool.name) for tool in tools.values())
        add = tools["math.add"]
        assert (add.description, add.input_schema["required"]) == ("Add two numbers.", ["a"])
        assert add.annotations.read_only_hint
        assert not tools["refund"].annotations.read_only_hint
        assert (await client.call_tool(add.name, {"a": 2})).structured_content == {"sum": 3}
        assert text_of(await client.call_tool("odd")) == "[1,2]"
        for tool, arguments, said in (
            (add, {"a": "two"}, "INVALID_INPUT"),
            (tools["call_skill"], {}, "OUT_OF_STOCK: none left"),
        ):
            result = await client.call_tool(tool.name, arguments)
            assert result.is_error
            assert text_of(result).startswith(said)
        with pytest.raises(MCPError, match="there is no tool 'Odd'"):
            await client.call_tool("Odd")


async def test_another_caller_sees_none_of_the_tools_or_tasks(mesh, ann, revision):
    async with (
        connected(mesh, ann, revision) as owner,
        connected(mesh, mesh.token("bob"), revision) as other,
    ):
        names = await tool_names(owner)
        task_id = (await owner.call_tool("odd")).meta[TASK_ID]
        assert await tool_names(other) == []
        for tool in names:
            with pytest.raises(MCPError, match="there is no tool"):
                await other.call_tool(tool)
        assert "NOT_FOUND" in text_of(await other.call_tool("call_skill", {"task_id": task_id}))


async def test_cancelling_a_call_cancels_its_task(mesh, stage, ann, revision):
    async with connected(mesh, ann, revision) as client:
        call, task_id = await lingering(client)
        call.cancel()
        await eventually(lambda: state_of(stage, task_id) == "cancelled")


async def test_a_call_is_cancelled_before_the_gateway_knows_its_task(mesh, stage, revision):
    stage.attach(allowed_callers={"callers": [stage.caller.subject]})
    async with connected(mesh, stage.caller.token, revision) as client:
        call = asyncio.create_task(client.call_tool(stage.skill))
        [task] = await eventually(lambda: stage.admin.ListTasks(skill=stage.skill).tasks)
        call.cancel()
        await eventually(lambda: state_of(stage, task.task_id) == "cancelled")
        assert len(stage.admin.ListTasks(skill=stage.skill).tasks) == 1


async def test_giving_up_on_another_callers_task_leaves_it_running(mesh, stage, revision):
    stage.allow(source=stage.caller.subject)
    link = stage.attach()
    task_id, dispatch = stage.submit({}).task_id, link.next()
    heard = asyncio.Queue()
    async with connected(mesh, mesh.admin_token, revision) as client:
        look = asyncio.create_task(
            client.call_tool(
                "call_skill", {"task_id": task_id}, progress_callback=lambda *step: heard.put(step)
            )
        )
        await eventually(
            lambda: link.report(dispatch, progress={"fraction": 0.5}) or not heard.empty()
        )
        look.cancel()
        task = (await asyncio.to_thread(stage.admin.GetTask, task_id=task_id, wait_ms=1500)).task
    assert state(task) == "running"
    link.finish(dispatch)


async def test_a_cancel_finds_its_call_from_another_replica_but_not_anothers(mesh, stage, ann):
    second = mesh.add_replica("gateway")
    await asyncio.to_thread(wait_until_ready, [second], 120)
    headers = {"Authorization": f"Bearer {ann}", "Mcp-Session-Id": "one"}
    params = {"name": "linger", "_meta": {"progressToken": 1}}
    call = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
    first = f"{mesh.http_url}/mcp"
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        http.stream("POST", first, json=call) as response,
    ):
        lines = response.aiter_lines()
        await anext(lines)
        task_id = re.search(r'"message":"(\w+)"', await anext(lines))[1]
        for other in ({"Authorization": f"Bearer {mesh.token('bob')}"}, {"Mcp-Session-Id": "two"}):
            assert (await http.post(first, json=cancel, headers=other)).status_code == 202
        assert state(stage.admin.GetTask(task_id=task_id, wait_ms=300).task) == "running"

        async def cancelled():
            await http.post(f"http://{second.address}/mcp", json=cancel)
            return state_of(stage, task_id) == "cancelled"

        await eventually(cancelled)
        assert "cancelled" in "".join([line async for line in lines])
    second.terminate()
    second.wait_stopped()


async def test_a_question_becomes_a_form_and_is_asked_until_it_fits(mesh, ann, revision):
    asked = []

    async def fill_in(context, params):
        asked.append(params)
        if len(asked) > 2:
            return types.ElicitResult(action="decline")
        return types.ElicitResult(action="accept", content={"answer": f"Q{4 - len(asked)}"})

    async with connected(mesh, ann, revision, elicitation_callback=fill_in) as client:
        assert text_of(await client.call_tool("quarter")) == "Q2"
        assert asked[0].message == "Which quarter?"
        assert asked[0].requested_schema["properties"]["answer"]["enum"] == ["Q1", "Q2"]
        assert "Q1" in asked[1].message
        assert text_of(await client.call_tool("quarter")).startswith("CANCELLED")


async def test_a_client_without_forms_is_told_the_question_and_can_answer(mesh, ann, revision):
    async with connected(mesh, ann, revision) as client:
        waiting = await client.call_tool("quarter")
        assert waiting.is_error
        assert "asks: Which quarter?" in text_of(waiting)
        answer = {"task_id": waiting.meta[TASK_ID], "answer": "Q1"}
        assert text_of(await client.call_tool("call_skill", answer)) == "Q1"


async def test_an_approval_is_announced_and_the_result_follows(mesh, stage, ann, revision):
    async with connected(mesh, ann, revision) as client:
        waiting = await client.call_tool("refund")
        task_id = waiting.meta[TASK_ID]
        assert waiting.is_error
        assert f"reach approve {task_id}" in text_of(waiting)

        async def approve(progress, total, message):
            if f"reach approve {task_id}" in message and state_of(stage, task_id) != "succeeded":
                stage.admin.Decide(task_id=task_id, approve=True)

        again = client.call_tool("call_skill", {"task_id": task_id}, progress_callback=approve)
        assert text_of(await again) == "refunded"


async def test_a_large_mesh_is_searched_instead_of_listed(mesh, stage, ann):
    callers = {"callers": [stage.caller.subject]}
    filler = [
        {"name": name("filler"), "allowed_callers": callers} for _ in range(MAX_LISTED_SKILLS)
    ]
    stage.link(stage.register(skills=filler))
    crier, skill = Agent("crier"), "shout"

    @crier.skill(skill, allowed_callers=[stage.caller.subject])
    def shout(text: str):
        return text.upper()

    async with connected(mesh, stage.caller.token) as client:
        assert len(await tool_names(client)) == MAX_LISTED_SKILLS
        with crier.connect(mesh.address, token=mesh.admin_token):
            crier.register()
            assert await tool_names(client) == ["search_skills", "describe_skill", "call_skill"]
            found = await client.call_tool("search_skills", {"query": "add numbers, or shout text"})
            assert [each["name"] for each in found.structured_content["skills"]] == [skill]
            described = await client.call_tool("describe_skill", {"skill": skill})
            assert described.structured_content["input_schema"]["required"] == ["text"]
            shouted = await client.call_tool("call_skill", {"skill": skill, "input": {"text": "a"}})
            assert text_of(shouted) == "A"
            assert (await client.call_tool("describe_skill", {"skill": "math.add"})).is_error


async def test_reach_mcp_serves_stdio_with_progress_and_cancels(mesh, stage, ann, revision):
    server = StdioServerParameters(command=REACH, args=["mcp"], env=mesh.env | {"REACH_TOKEN": ann})
    async with Client(server, mode=revision) as client:
        assert "linger" in await tool_names(client)
        call, task_id = await lingering(client)
        call.cancel()
        await eventually(lambda: state_of(stage, task_id) == "cancelled")


async def test_clients_that_listen_hear_of_a_new_tool(mesh, stage):
    token, heard = stage.caller.token, []

    async def hear(message):
        heard.append(message.method)

    env = mesh.env | {"REACH_TOKEN": token}
    server = StdioServerParameters(command=REACH, args=["mcp"], env=env)
    async with (
        Client(server, mode="legacy", message_handler=hear) as older,
        connected(mesh, token) as newer,
        newer.listen(tools_list_changed=True) as changes,
    ):
        assert await tool_names(older) == await tool_names(newer) == []
        change = asyncio.ensure_future(anext(changes))
        stage.attach(allowed_callers={"callers": [stage.caller.subject]})
        await eventually(lambda: heard and change.done())
        assert heard == ["notifications/tools/list_changed"]
        assert isinstance(change.result(), ToolsListChanged)


def test_bad_requests_get_clear_errors(mesh, ann):
    url, headers = f"{mesh.http_url}/mcp", {"Authorization": f"Bearer {ann}"}
    with httpx2.Client(timeout=60, trust_env=False) as http:
        assert http.post(url, json={}).status_code == 401
        assert http.get(url, headers=headers).status_code == 405
        assert http.post(url, content="{", headers=headers).json()["error"]["code"] == -32700
        assert http.post(url, json=[], headers=headers).json()["error"]["code"] == -32600


def test_the_sdk_is_not_imported_before_it_is_needed():
    modules = "reach_gateway.server, reach_cli.commands.mcp, reach_cli.commands.attach_mcp"
    check = f"import sys, {modules}; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
