"""The calling side when streams break, tokens change and executors come and go."""

import asyncio
import gc
import socket

import pytest

from agent_reach_sdk import _link, _session
from agentreach.wire import retry
from agentreach.wire.channels import REPLICA_HEADER
from agentreach.wire.errors import ReachError
from tests.sdk.scripted import ScriptedMesh, soon
from tests.support.client import refused
from tests.support.waiting import eventually

DONE = {"task_id": "t", "state": "TASK_STATE_SUCCEEDED", "output_json": "7"}


async def test_a_quick_task_is_one_command_and_one_reply(scripted):
    async with scripted.agent() as agent:
        calling = asyncio.create_task(agent.invoke_skill("work", sync_wait_ms=60_000))
        session = await soon(scripted.sessions.get())
        command = await session.next()
        session.send(replies=[{"id": command.id, "task": DONE}])

        assert await soon((await calling).wait_result()) == 7
        assert command.submit.wait_ms == 10_000
        assert session.items.empty()


async def test_an_unanswered_call_is_sent_again_with_the_same_key(scripted):
    async with scripted.agent() as agent:
        calling = asyncio.create_task(agent.invoke_skill("work", {"n": 1}))
        old = await soon(scripted.sessions.get())
        first = await old.next()
        old.cut()
        new = await soon(scripted.sessions.get())
        assert await new.next() == first
        new.send(replies=[{"id": first.id, "error": {"reason": "STORE_UNAVAILABLE"}}])
        assert await new.next() == first
        new.send(replies=[{"id": first.id, "task": DONE}])

        assert (await soon(calling)).status == "succeeded"
        assert first.submit.idempotency_key


async def test_a_mesh_that_stays_away_says_whether_a_call_may_have_been_accepted(scripted):
    async with scripted.agent(outage_timeout=0.1) as agent:
        calling = asyncio.create_task(agent.invoke_skill("work"))
        command = await (await soon(scripted.sessions.get())).next()
        await scripted.server.stop(None)

        with refused("UNAVAILABLE", "may have been accepted") as sent:
            await soon(calling)
        with refused("UNAVAILABLE", "was not sent") as unsent:
            await soon(agent.invoke_skill("work"))

    key = command.submit.idempotency_key
    assert sent.value.details == {"accepted": "unknown", "idempotency_key": key}
    assert (sent.value.retryable, unsent.value.retryable) == (False, True)
    assert unsent.value.details == {"accepted": "no"}


async def test_the_event_cursor_survives_empty_pages_and_reconnects(scripted):
    async def chunks():
        return [event.text async for event in agent.stream_skill("work")]

    async def answer(session, **body):
        command = await session.next()
        session.send(replies=[{"id": command.id, **body}])
        return command.read.after_sequence

    async with scripted.agent() as agent:
        reading = asyncio.create_task(chunks())
        session = await soon(scripted.sessions.get())
        await answer(session, task=DONE)
        assert await answer(session, events={"events": [{"sequence": 1, "chunk": "a"}]}) == 0
        for _ in range(2):
            assert await answer(session, events={}) == 1
            session.cut()
            session = await soon(scripted.sessions.get())
        last = {"events": [{"sequence": 2, "chunk": "b"}], "finished": True}
        assert await answer(session, events=last) == 1
        assert await soon(reading) == ["a", "b"]


async def test_an_executor_that_cannot_be_dialled_is_reached_through_the_relay(scripted):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        scripted.executors = {"hidden": f"127.0.0.1:{closed.getsockname()[1]}"}
        async with scripted.agent(lambda: None):
            stream = await soon(scripted.attachments.get())
    assert stream.metadata[REPLICA_HEADER] == "hidden"


async def test_streams_follow_the_list_of_executors(scripted):
    async with (
        ScriptedMesh() as second,
        scripted.agent(lambda: None, heartbeat_interval=0.05) as agent,
    ):
        calling = asyncio.create_task(agent.invoke_skill("work"))
        command = await (await soon(scripted.sessions.get())).next()

        scripted.executors = {"second": second.address}

        await soon(second.attachments.get())
        session = await soon(second.sessions.get())
        assert await session.next() == command
        session.send(replies=[{"id": command.id, "task": DONE}])
        await soon(calling)
        # It may only be the listing that has lapsed.
        assert not (await scripted.attachments.get()).ended


async def test_an_unlisted_executor_that_fails_twice_running_is_dropped_quietly(
    scripted, monkeypatch, caplog
):
    async def gone(_, executor):
        asked.append(executor)
        raise ReachError("UNAVAILABLE", "gone")

    asked = []
    monkeypatch.setattr(retry, "_HEALTHY_AFTER_S", _link.MIN_POLL_S)
    async with ScriptedMesh() as second, scripted.agent(lambda: None, heartbeat_interval=0.05):
        scripted.executors = {"second": second.address}
        await soon(second.attachments.get())
        await asyncio.sleep(_link.MIN_POLL_S)  # A stream that has lasted is retried at once.
        monkeypatch.setattr(_link.Link, "way", gone)
        (await scripted.attachments.get()).cut()
        await eventually(lambda: scripted.address in asked)
    gc.collect()
    assert "KeyError" not in caplog.text


async def test_an_admin_token_is_traded_and_renewed_without_a_gap(scripted, monkeypatch):
    monkeypatch.setattr(_link, "TRADED_TOKEN_LIFETIME_S", 1)
    async with scripted.agent(lambda: None, token="admin", heartbeat_interval=0.05):
        old = await soon(scripted.attachments.get())
        new = await soon(scripted.attachments.get())
        await eventually(lambda: old.ended)

    assert old.metadata["authorization"].startswith("Bearer worker:")
    assert new.metadata["authorization"] != old.metadata["authorization"]
    asked = scripted.issued[0]
    assert (asked.subject, asked.roles, asked.provides) == ("worker", [], ["*"])


async def test_a_replaced_token_file_is_taken_up(scripted, tmp_path, monkeypatch):
    (path := tmp_path / "token").write_text("worker:old\n")
    monkeypatch.setenv("REACH_TOKEN_FILE", str(path))
    async with scripted.agent(lambda: None, token=None, heartbeat_interval=0.05):
        await soon(scripted.attachments.get())
        path.write_text("worker:new\n")
        stream = await soon(scripted.attachments.get())
    assert stream.metadata["authorization"] == "Bearer worker:new"


async def test_a_large_call_that_outlives_every_stream_is_not_resent_for_ever(
    scripted, monkeypatch
):
    monkeypatch.setattr(_session, "STEADY_AFTER_S", 0)
    async with scripted.agent(outage_timeout=0.5) as agent:
        small = asyncio.create_task(agent.invoke_skill("work"))
        large = asyncio.create_task(agent.invoke_skill("work", "x" * _session.LARGE_BYTES))
        for _ in range(100):
            session = await soon(scripted.sessions.get())
            command = await session.next()
            if large.done():
                break
            await asyncio.sleep(0.1)
            session.cut()
        with refused("UNAVAILABLE", "may have been accepted"):
            large.result()
        session.send(replies=[{"id": command.id, "task": DONE}])
        await soon(small)


async def test_closing_ends_the_calls_that_wait(scripted):
    async with scripted.agent() as agent:
        calling = asyncio.create_task(agent.invoke_skill("work"))
        await (await soon(scripted.sessions.get())).next()
    with refused("UNAVAILABLE", "closed; the call may have been accepted"):
        await soon(calling)


async def test_a_wait_with_a_timeout_ends_even_if_the_mesh_is_silent(scripted):
    async with scripted.agent() as agent:
        calling = asyncio.create_task(agent.invoke_skill("work"))
        session = await soon(scripted.sessions.get())
        running = {"task_id": "t", "state": "TASK_STATE_RUNNING"}
        session.send(replies=[{"id": (await session.next()).id, "task": running}])
        with pytest.raises(TimeoutError, match="it goes on"):
            await (await calling).wait_result(timeout=0)
