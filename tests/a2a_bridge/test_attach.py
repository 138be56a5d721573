"""An agent on the official A2A server joins the mesh."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest
import uvicorn
from a2a import types
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import Part
from starlette.applications import Starlette
from starlette.responses import Response

from agent_reach_sdk import AsyncAgent, ReachError
from reach_agents.a2a import results
from reach_agents.a2a.remote import find, http_client, offer
from tests.support.stage import name
from tests.support.waiting import eventually, until

SKILLS = ("echo", "context", "ask", "hang", "fail", "big")


class Remote(AgentExecutor):
    """While `down`, it answers as a proxy does for a server that has died."""

    def __init__(self, streaming):
        self.messages, self.cancelled, self.headers, self.down = [], [], [], False
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.card = types.AgentCard(
            name="Remote Agent",
            supported_interfaces=[
                {"url": f"{self.url}/rpc", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
            ],
            capabilities={"streaming": streaming},
            skills=[{"id": each, "name": each, "description": f"Does {each}."} for each in SKILLS],
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), self.card)
        routes = [*create_agent_card_routes(self.card), *create_jsonrpc_routes(handler, "/rpc")]
        self.app = Starlette(routes=routes)
        config = uvicorn.Config(
            self.asgi, interface="asgi3", lifespan="off", ws="none", log_config=None
        )
        config.timeout_graceful_shutdown = 1
        self.server = uvicorn.Server(config)

    async def asgi(self, scope, receive, send):
        self.loop = asyncio.get_running_loop()
        self.headers.append(dict(scope["headers"]))
        await (Response(status_code=502) if self.down else self.app)(scope, receive, send)

    def cut(self):
        for connection in list(self.server.server_state.connections):
            self.loop.call_soon_threadsafe(connection.transport.abort)

    async def execute(self, context, queue):
        self.messages.append(message := context.message)
        skill = message.metadata["skill"]
        if skill == "context":
            return await queue.enqueue_event(new_text_message(context.context_id))
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        if skill == "ask" and not context.current_task:
            return await task.requires_input(task.new_agent_message([Part(text="Which?")]))
        if skill == "fail":
            return await task.failed(task.new_agent_message([Part(text="no stock")]))
        await task.start_work(task.new_agent_message([Part(text="busy")]))
        if skill == "hang":
            self.release = asyncio.Event()
            await self.release.wait()
        await task.add_artifact([Part(text="draft")], "a")
        await task.add_artifact([Part(text="got ")], "a")
        parts = [new_data_part({"id": 2**53 + 1})] if skill == "big" else list(message.parts)
        await task.add_artifact(parts, "a", append=True)
        return await task.complete()

    async def cancel(self, context, queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


@pytest.fixture
def remote(request):
    remote = Remote(streaming=getattr(request, "param", True))
    thread = threading.Thread(target=remote.server.run, args=([remote.listener],))
    thread.start()
    until(lambda: remote.server.started)
    yield remote
    remote.server.should_exit = True
    thread.join()


both_ways = pytest.mark.parametrize("remote", [True, False], ids=["stream", "poll"], indirect=True)


@asynccontextmanager
async def orchestrator(mesh):
    subject = name("caller")
    async with AsyncAgent(subject) as caller:
        yield await caller.connect(mesh.address, token=mesh.token(subject, roles=["orchestrator"]))


@pytest.fixture
def attached(mesh, remote):
    @asynccontextmanager
    async def attach(read_only=()):
        prefix = name("remote") + "."
        async with http_client("") as http, AsyncAgent(name("bridge")) as agent:
            offer(agent, await find(http, remote.url), prefix, read_only, ())
            await agent.connect(mesh.address, token=mesh.admin_token)
            await agent.register()
            async with orchestrator(mesh) as caller:

                def call(skill, payload=None, by=caller, **options):
                    return by.invoke_skill(prefix + skill, payload, sync_wait_ms=0, **options)

                yield call

    return attach


async def busy(task):
    async for event in task.events():
        if event.kind == "progress":
            assert event.message == "busy"
            return task
    raise AssertionError("it ended without progress")


async def failure(task):
    with pytest.raises(ReachError) as raised:
        await task.wait_result()
    return raised.value


async def test_the_command_registers_writes_and_keeps_the_mesh_token(mesh, remote, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfits-own\r\n")
    prefix = name("cli") + "."
    options = ["--id", name("bridge"), "--prefix", prefix, "--token-file", tmp_path / "token"]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "reach_cli", "attach", "a2a", remote.url, *options),
        *("--read-only", "context"),
        env=os.environ | mesh.env,
        stdout=subprocess.PIPE,
    )
    try:
        assert f"serves {prefix}echo" in (await process.stdout.readline()).decode()
        async with orchestrator(mesh) as caller:
            task = await caller.invoke_skill(f"{prefix}echo", {"text": "hi"})
            assert (await task.wait_result())["text"] == "got hi"
            await caller.invoke_skill(f"{prefix}context", context={"mode": "read_only"})
            with pytest.raises(ReachError, match="POLICY_DENIED"):
                await caller.invoke_skill(f"{prefix}echo", context={"mode": "read_only"})
    finally:
        process.terminate()
        await process.communicate()
    assert process.returncode == 0
    assert {headers[b"authorization"] for headers in remote.headers} == {b"Bearer its-own"}


async def test_a_card_that_points_elsewhere_is_followed_only_when_told(remote):
    elsewhere = remote.card.supported_interfaces[0].url = f"{remote.url}/rpc".replace(
        "127.0.0.1", "localhost"
    )
    async with http_client("") as http:
        with pytest.raises(ReachError, match="not where it came from"):
            await find(http, remote.url)
        told = await find(http, f"{remote.url}/.well-known/agent-card.json", elsewhere)
    assert [each.url for each in told.card.supported_interfaces] == [elsewhere]


@both_ways
async def test_text_data_files_questions_and_failures_pass_through(attached, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"\0\1")
    async with attached() as call:
        task = await call("echo", {"text": "hi", "data": {"n": 3}}, files=tmp_path / "a.bin")
        output, chunks = await task.wait_result(), []
        assert (output["text"], repr(output["data"])) == ("got hi", "{'n': 3}")
        assert (await task.download("a.bin", tmp_path / "b")).read_bytes() == b"\0\1"
        async for event in task.events():
            if event.kind == "chunk":
                chunks.append(event.text)
            elif event.kind == "retracted":
                del chunks[-event.chunks :]
        assert "".join(chunks) == "got hi"

        task = await call("ask")
        assert (await task.wait_question()).text == "Which?"
        await task.reply("blue")
        assert (await task.wait_result())["text"] == "got blue"

        assert "failed: no stock" in (await failure(await call("fail"))).message


async def test_large_integers_are_refused_both_ways(attached, remote):
    async with attached() as call:
        assert (await failure(await call("echo", {"data": [2**53 + 1]}))).reason == "INVALID_INPUT"
        assert remote.messages == []
        assert (await failure(await call("big"))).reason == "INVALID_OUTPUT"


@both_ways
async def test_artifacts_past_the_limit_fail_the_task(attached, remote, monkeypatch):
    monkeypatch.setattr(results, "MAX_ARTIFACT_BYTES", 1000)
    async with attached(read_only=["*"]) as call:
        assert await (await call("echo", {"text": "x" * 900})).wait_result()
        error = await failure(await call("echo", {"text": "x" * 1000}))
    assert (error.reason, len(remote.messages)) == ("TOO_LARGE", 2)
    assert "limit of 1,000 bytes of artifacts" in error.message


@pytest.mark.parametrize(
    ("ids", "size", "append", "limit"),
    [
        ("aaaa", 16 << 20, True, "67,108,864 bytes"),
        ("abcd", 16 << 20, False, "67,108,864 bytes"),
        (range(1001), 0, False, "1,000 artifacts"),
    ],
)
async def test_artifacts_count_together_and_a_replaced_one_once(ids, size, append, limit):
    gathered, parts = results.Results(None), [Part(raw=bytes(size))]
    *fitting, last = [types.Artifact(artifact_id=str(each), parts=parts) for each in ids]
    for _ in range(4):
        await gathered.replace(fitting[:1])
    for artifact in fitting[1:]:
        await gathered.update(types.TaskArtifactUpdateEvent(artifact=artifact, append=append))
    with pytest.raises(ReachError, match=limit):
        await gathered.update(types.TaskArtifactUpdateEvent(artifact=last, append=append))


async def test_a_context_belongs_to_one_caller_and_session(mesh, attached):
    async with attached() as call, orchestrator(mesh) as other:
        turns = [{"session_id": each} for each in "aab"] + [{"session_id": "a", "by": other}]
        ids = [(await (await call("context", **turn)).wait_result())["text"] for turn in turns]
    assert (ids[0] == ids[1], len(set(ids))) == (True, 3)


async def test_a_session_id_that_is_passed_on_keeps_contexts_apart(mesh, attached):
    relay = AsyncAgent(name("relay"))
    token = mesh.token(relay.agent_id, roles=["orchestrator"], provides=["*"])
    async with attached() as call, relay, orchestrator(mesh) as one, orchestrator(mesh) as other:

        @relay.skill(relay.agent_id)
        async def pass_on(ctx):
            return await (await call("context", by=ctx, session_id=ctx.session_id)).wait_result()

        await relay.connect(mesh.address, token=token)
        await relay.register()
        ids = []
        for caller in (one, one, other):
            task = await caller.invoke_skill(relay.agent_id, session_id="a")
            ids.append((await task.wait_result())["text"])
    assert ids[0] == ids[1] != ids[2]


@both_ways
async def test_a_cancel_reaches_the_agent(attached, remote):
    async with attached() as call:
        task = await busy(await call("hang"))
        await task.cancel()
        assert await eventually(lambda: remote.cancelled) == [remote.messages[0].task_id]


async def test_a_write_that_is_cut_off_is_unknown_and_not_repeated(attached, remote):
    async with attached() as call:
        task = await busy(await call("hang"))
        remote.down = True
        remote.cut()
        assert (await failure(task)).reason == "OUTCOME_UNKNOWN"
        assert (task.outcome_unknown, task.attempt, len(remote.messages)) == (True, 1, 1)
        assert (await failure(await call("echo"))).reason == "OUTCOME_UNKNOWN"


async def test_a_broken_stream_gets_its_result_if_the_agent_still_has_it(attached, remote):
    async with attached() as call:
        task = await busy(await call("hang", {"text": "it"}))
        remote.cut()
        remote.loop.call_soon_threadsafe(remote.release.set)
        assert ((await task.wait_result())["text"], len(remote.messages)) == ("got it", 1)


async def test_a_read_is_sent_again_with_the_same_message_id(attached, remote):
    async with attached(read_only=["*"]) as call:
        task = await busy(await call("hang"))
        remote.down = True
        remote.cut()
        async for event in task.events():
            if event.kind == "attempt" and event.attempt == 2:
                break
        remote.down = False
        await eventually(lambda: len(remote.messages) == 2)
        assert [each.message_id for each in remote.messages] == [task.task_id] * 2
        await task.cancel()
