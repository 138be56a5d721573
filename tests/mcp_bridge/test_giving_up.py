"""What becomes of a task when its MCP client cancels, or only goes away."""

import asyncio
import json
from contextlib import asynccontextmanager
from subprocess import PIPE
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client, StdioServerParameters

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.wire.errors import ReachError
from reach_gateway.mcp.call import Call
from reach_gateway.mesh import Mesh
from tests.cli.programs import REACH
from tests.mcp_bridge.conftest import connected, text_of
from tests.support.stage import state
from tests.support.waiting import eventually

KEYED = {"agentreach/idempotency_key": "order-1"}


@pytest.mark.parametrize("arrives", [True, False], ids=["accepted", "lost"])
async def test_a_cancel_during_submit_never_sends_the_call_again(monkeypatch, arrives):
    sent, under_way, release = [], asyncio.Event(), asyncio.Event()

    async def send(self, request, token, timeout_s):
        sent.append((request.DESCRIPTOR.name, getattr(request, "task_id", "")))
        if len(sent) == 1:
            under_way.set()
            await release.wait()
            if not arrives:
                raise ReachError("UNAVAILABLE", "the executor is away")
        return executor_pb2.SubmitResponse(task={"task_id": "t1"})

    monkeypatch.setattr(Mesh, "_send", send)
    ctx = SimpleNamespace(meta=None, request=None)
    call = Call(Mesh(None), None, ctx, lambda: "token", False, set())
    started = asyncio.create_task(call.start(common_pb2.Skill(name="pay"), {}))
    await under_way.wait()
    started.cancel()
    with pytest.raises(asyncio.CancelledError):
        await started
    release.set()
    await asyncio.gather(*call.cancelling)
    assert sent == [("SubmitRequest", ""), *[("CancelTaskRequest", "t1")] * arrives]


@pytest.fixture
def link(stage):
    return stage.attach(allowed_callers={"callers": [stage.caller.subject]})


async def only_task(stage):
    [task] = await eventually(lambda: stage.admin.ListTasks(skill=stage.skill).tasks)
    return task


def raw_call(stage, meta):
    params = {"name": stage.skill, "_meta": meta}
    return {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params}


@asynccontextmanager
async def older_http(stage, meta):
    headers = {"Authorization": f"Bearer {stage.caller.token}", "Mcp-Session-Id": "one"}
    async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        url = f"{stage.mesh.http_url}/mcp"
        call = asyncio.create_task(http.post(url, json=raw_call(stage, meta)))
        yield
        call.cancel()
        await asyncio.wait([call])


@asynccontextmanager
async def newer_http(stage, meta):
    async with connected(stage.mesh, stage.caller.token, "2026-07-28") as client:
        call = asyncio.create_task(client.call_tool(stage.skill, meta=meta))
        yield
        call.cancel()
        await asyncio.wait([call])


@asynccontextmanager
async def stdio(stage, meta):
    env = stage.mesh.env | {"REACH_TOKEN": stage.caller.token}
    process = await asyncio.create_subprocess_exec(REACH, "mcp", env=env, stdin=PIPE, stdout=PIPE)
    hello = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    try:
        for message in (
            {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello},
            {"jsonrpc": "2.0", "method": "notifications/initialized"},
            raw_call(stage, meta),
        ):
            process.stdin.write(f"{json.dumps(message)}\n".encode())
        yield
    finally:
        process.stdin.close()
        await process.communicate()


@pytest.mark.parametrize("dropped", [older_http, newer_http, stdio])
async def test_a_retry_with_its_key_gets_the_result_after_a_disconnect(mesh, stage, link, dropped):
    async with dropped(stage, KEYED):
        task = await only_task(stage)
    dispatch = link.next()
    later = await asyncio.to_thread(stage.admin.GetTask, task_id=task.task_id, wait_ms=2000)
    assert state(later.task) == "running"
    link.finish(dispatch)
    async with connected(mesh, stage.caller.token) as client:
        result = await client.call_tool(stage.skill, meta=KEYED)
    assert not result.is_error, text_of(result)
    assert result.meta["agentreach/task_id"] == task.task_id


@pytest.mark.parametrize("dropped", [older_http, stdio])
async def test_a_disconnect_cancels_a_call_without_a_key(stage, link, dropped):
    async with dropped(stage, {}):
        task = await only_task(stage)
    await eventually(lambda: state(stage.now(task)) == "cancelled")


@pytest.mark.parametrize("over", ["legacy http", "legacy stdio", "2026-07-28 stdio"])
async def test_a_cancel_that_is_spelled_out_ends_a_call_with_a_key(mesh, stage, link, over):
    (revision, transport), token = over.split(), stage.caller.token
    server = StdioServerParameters(
        command=REACH, args=["mcp"], env=mesh.env | {"REACH_TOKEN": token}
    )
    async with (
        connected(mesh, token, revision) if transport == "http" else Client(server, mode=revision)
    ) as client:
        call = asyncio.create_task(client.call_tool(stage.skill, meta=KEYED))
        task = await only_task(stage)
        call.cancel()
        await eventually(lambda: state(stage.now(task)) == "cancelled")
