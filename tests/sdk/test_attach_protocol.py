"""The serving side against the Attach contract, one message at a time."""

import asyncio
import threading

import pytest

from agent_reach_sdk import ReachError, _context
from agentreach.v1.agent_pb2 import REFUSAL_BUSY, REFUSAL_NOT_RECEIVED, REFUSAL_UNAVAILABLE
from tests.sdk.scripted import soon
from tests.support.waiting import eventually


def ref(task_id, sequence=0):
    return {"task_id": task_id, "attempt": 1, "sequence": sequence}


def dispatch(task_id):
    return {"task_id": task_id, "attempt": 1, "skill": "work"}


class Gate:
    """A handler that emits a chunk, then waits to be let through."""

    def __init__(self):
        self.runs, self.open = [], asyncio.Event()

    async def __call__(self, ctx):
        self.runs.append(ctx.task_id)
        ctx.emit("first")
        await self.open.wait()
        return "done"


async def test_a_recall_gets_running_and_exactly_what_is_unacknowledged(scripted):
    async with scripted.agent(gate := Gate()):
        old = await soon(scripted.attachments.get())
        old.send(dispatches=[dispatch("a")])
        assert (await old.next()).sequence == 1
        old.send(acks=[ref("a", 1)], dispatches=[dispatch("b")])
        assert (await old.next()).task_id == "b"
        old.cut()
        new = await soon(scripted.attachments.get())
        gate.open.set()
        await asyncio.sleep(0)

        new.send(recalls=[ref("a"), ref("b")])

        reports = [await new.next() for _ in range(5)]
        assert [(each.task_id, each.sequence, each.WhichOneof("body")) for each in reports] == [
            ("a", 0, "running"),
            ("a", 2, "output_json"),
            ("b", 0, "running"),
            ("b", 1, "chunk"),
            ("b", 2, "output_json"),
        ]
        assert gate.runs == ["a", "b"]


@pytest.mark.parametrize("first", ["recalls", "cancels"])
async def test_an_attempt_given_up_before_it_arrives_never_runs(scripted, first):
    async with scripted.agent(gate := Gate()):
        stream = await soon(scripted.attachments.get())
        stream.send(**{first: [ref("late")]})
        stream.send(dispatches=[dispatch("late"), dispatch("next")])

        if first == "cancels":
            assert (await stream.next()).stopped
        while (report := await stream.next()).task_id == "late":
            assert report.refusal == REFUSAL_NOT_RECEIVED
        assert gate.runs == ["next"]


async def test_an_attempt_runs_once_and_is_never_denied_afterwards(scripted):
    async with scripted.agent(gate := Gate()):
        gate.open.set()
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a"), dispatch("a")])
        while not (await stream.next()).output_json:
            pass
        stream.send(acks=[ref("a", 2)])

        stream.send(dispatches=[dispatch("a")], recalls=[ref("a")])
        stream.send(dispatches=[dispatch("b")])

        assert (await stream.next()).task_id == "b"
        assert gate.runs == ["a", "b"]


async def test_a_full_agent_refuses_and_then_says_that_it_has_room(scripted):
    async with scripted.agent(gate := Gate(), max_concurrency=1):
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a"), dispatch("b")])
        refusal = await stream.next()
        assert (refusal.task_id, refusal.refusal, refusal.sequence) == ("b", REFUSAL_BUSY, 0)
        assert not any(request.has_room for request in stream.requests)

        gate.open.set()

        await eventually(lambda: any(request.has_room for request in stream.requests))
        assert gate.runs == ["a"]


async def test_an_agent_that_has_deregistered_refuses_but_finishes(scripted):
    async with scripted.agent(gate := Gate()) as agent:
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a")])
        await stream.next()
        await agent.deregister()

        stream.send(dispatches=[dispatch("b")])

        assert (await stream.next()).refusal == REFUSAL_UNAVAILABLE
        gate.open.set()
        assert (await stream.next()).output_json == '"done"'


async def test_orphans_are_named_at_each_heartbeat_until_cancelled(scripted):
    async with scripted.agent(Gate(), heartbeat_interval=0.05, max_concurrency=1):
        old = await soon(scripted.attachments.get())
        old.send(dispatches=[dispatch("a")])
        await old.next()
        old.cut()
        new = await soon(scripted.attachments.get())

        def named():
            return [orphan.task_id for request in new.requests for orphan in request.orphans]

        await eventually(lambda: named()[:2] == ["a", "a"])
        new.send(cancels=[ref("a")])
        assert (await new.next()).stopped
        await eventually(lambda: not any(request.orphans for request in new.requests[-3:]))
        new.send(dispatches=[dispatch("b")])
        assert (await new.next()).chunk == "first"


async def test_a_cancelled_handler_that_finishes_anyway_sends_its_result(scripted):
    async def stubborn(ctx):
        ctx.emit("started")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return ctx.cancelled

    async with scripted.agent(stubborn):
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a")])
        await stream.next()

        stream.send(cancels=[ref("a")])

        assert (await stream.next()).output_json == "true"


async def test_a_cancel_in_the_same_message_as_its_dispatch_frees_the_slot(scripted):
    async with scripted.agent(gate := Gate(), max_concurrency=1):
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a"), dispatch("refused")], cancels=[ref("a")])
        await eventually(lambda: any(request.has_room for request in stream.requests))
        assert gate.runs == []


async def test_a_sync_handler_waits_for_acknowledgements(scripted):
    emitted, blocked = [], threading.Event()

    def flood(ctx):
        for number in range(12):
            if number == 4:
                blocked.set()
            ctx.emit("x" * 2**20)
            emitted.append(number)

    async with scripted.agent(flood):
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a")])
        for _ in range(4):
            report = await stream.next()
        await eventually(blocked.is_set)
        stream.send(recalls=[ref("unknown")])
        assert (await stream.next()).task_id == "unknown"
        assert len(emitted) == 4

        while not report.output_json:
            stream.send(acks=[ref("a", report.sequence)])
            report = await stream.next()
        assert report.sequence == 13


async def test_an_async_handler_that_never_drains_fails_clearly(scripted, monkeypatch):
    monkeypatch.setattr(_context, "MAX_BACKLOG_BYTES", 10_000)

    async def flood(ctx):
        while True:
            ctx.emit("token")

    async with scripted.agent(flood):
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[dispatch("a")])
        while (report := await stream.next()).chunk:
            pass
        assert report.error.reason == "OVERLOADED"
        assert "ctx.drain()" in report.error.message


async def test_a_parent_frees_its_slot_and_gets_it_back_before_new_tasks(scripted):
    order, release = [], asyncio.Event()

    async def work(ctx):
        if ctx.task_id == "parent":
            await ctx.invoke_skill("child")
        else:
            ctx.emit("started")
            await release.wait()
        order.append(ctx.task_id)

    async with scripted.agent(work, max_concurrency=1) as agent:
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[{**dispatch("parent"), "dispatch_token": "proof"}])
        session = await soon(scripted.sessions.get())
        command = await session.next()
        assert (command.submit.parent_token, command.submit.idempotency_key) == ("proof", "")
        stream.send(dispatches=[dispatch("other")])
        assert (await stream.next()).chunk == "started"
        session.send(replies=[{"id": command.id, "task": {"state": "TASK_STATE_SUCCEEDED"}}])
        # A later reply on the same stream shows that the child's has arrived.
        asking = asyncio.create_task(agent.get_task("any"))
        session.send(replies=[{"id": (await session.next()).id, "task": {"task_id": "any"}}])
        await asking
        assert order == []

        release.set()

        await eventually(lambda: order == ["other", "parent"])


async def test_a_lost_lease_is_registered_again_under_the_same_id(scripted):
    async with scripted.agent(Gate(), heartbeat_interval=0.05) as agent:
        scripted.lease_lost = True
        await eventually(lambda: len(scripted.registered) == 2)
        assert [each.instance_id for each in scripted.registered] == [agent.instance_id] * 2


async def test_register_fails_and_registers_nothing_while_no_executor_runs(scripted):
    scripted.executors = {}
    with pytest.raises(ReachError, match="no executor is running"):
        async with scripted.agent(Gate(), outage_timeout=0.2):
            pass
    assert scripted.registered == []
