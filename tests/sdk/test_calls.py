"""Calling and serving on a real mesh."""

import asyncio
import datetime
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent_reach_sdk import Agent, Capability, ReachError, Status
from agent_reach_sdk._link import Link
from agentreach.wire.limits import MAX_PAYLOAD_BYTES
from tests.support.client import refused
from tests.support.waiting import until

OPEN = {"scope": "read_only", "allowed_callers": ["*"]}


def echo(**payload):
    return payload


async def async_echo(**payload):
    return payload


@pytest.mark.parametrize("handler", [echo, async_echo])
def test_values_arrive_unchanged(offer, caller, handler):
    payload = {"big": 2**53 + 1, "huge": 2**80 + 1, "text": "华南 🙂\0", "float": 3.0, "none": None}
    skill = offer(handler)

    task = caller.invoke_skill(skill=skill, payload=payload, timeout_ms=30000)

    assert json.dumps(task.wait_result()) == json.dumps(payload)
    assert (task.status, task.skill, task.match, task.attempt) == ("succeeded", skill, "exact", 1)
    assert caller.query_status(task.task_id).status is Status.SUCCEEDED


def test_an_agent_that_can_dial_no_executor_calls_and_serves(offer, new_agent, monkeypatch):
    monkeypatch.setattr(Link, "_may_dial", lambda link, address: False)
    caller, skill = new_agent(), offer(echo)
    task = caller.invoke_skill(skill, {"via": "relay"})
    assert task.wait_result() == {"via": "relay"}
    assert caller.cancel(task.task_id).status == "succeeded"


def test_a_handler_knows_its_task_and_the_trace_is_joined(offer, caller):
    skill = offer(lambda ctx: [ctx.task_id, ctx.caller, ctx.origin, ctx.context, ctx.trace_id])
    trace = "ab" * 16

    task = caller.invoke_skill(skill, context={"k": 1}, traceparent=f"00-{trace}-{'cd' * 8}-01")

    assert task.wait_result() == [task.task_id, caller.agent_id, caller.agent_id, {"k": 1}, trace]
    assert task.trace_id == trace


def test_events_are_typed_numbered_and_resumable(offer, caller):
    def work(ctx, day: datetime.date):
        ctx.progress(0.5, "half")
        ctx.emit("token")
        return day + datetime.timedelta(days=1)

    events = list(caller.stream_skill(offer(work), {"day": datetime.date(2027, 1, 31)}))

    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    started, progress, chunk, end = events[-4:]
    assert [each.kind for each in events[-4:]] == ["attempt", "progress", "chunk", "state"]
    assert (started.attempt, progress.fraction, progress.message) == (1, 0.5, "half")
    assert (chunk.text, end.status, end.output) == ("token", "succeeded", "2027-02-01")
    assert list(caller.get_task(end.task_id).events(after=progress.sequence)) == [chunk, end]


def test_a_slow_task_is_returned_unfinished(offer, caller):
    release = threading.Event()
    task = caller.invoke_skill(offer(lambda: release.wait(60)), sync_wait_ms=0)
    with pytest.raises(TimeoutError):
        task.wait_result(timeout=0.05)
    assert task.status in ("pending", "running")

    release.set()

    assert list(task.events())[-1].output is True
    assert task.status == "succeeded"


def test_one_bad_call_is_refused_and_breaks_no_other(offer, caller):
    release = threading.Event()
    skill = offer(lambda **payload: release.wait(60))
    waiting = caller.invoke_skill(skill, sync_wait_ms=0)

    for reason, arguments in [
        ("INVALID_ARGUMENT", {"payload": {"x": float("nan")}}),
        ("INVALID_ARGUMENT", {"payload": {"x": "\ud800"}}),
        ("INVALID_ARGUMENT", {"payload": {"x": object()}}),
        ("INVALID_ARGUMENT", {"context": ["mode"]}),
        ("INVALID_ARGUMENT", {"timeout_ms": -5}),
        ("INVALID_ARGUMENT", {"idempotency_key": "\ud800"}),
        ("INVALID_ARGUMENT", {"idempotency_key": ""}),
        ("INVALID_ARGUMENT", {"sync_wait_ms": "soon"}),
        ("TOO_LARGE", {"payload": {"x": "é" * (MAX_PAYLOAD_BYTES // 2)}}),
        ("TOO_LARGE", {"context": {"x": "y" * 70_000}}),
    ]:
        with refused(reason):
            caller.invoke_skill(skill, **arguments)

    release.set()
    assert waiting.wait_result() is True


def test_whatever_a_handler_does_wrong_becomes_its_tasks_error(offer, caller, caplog):
    # A captured lone surrogate would crash pytest-xdist.
    caplog.set_level("CRITICAL", "agent_reach_sdk")

    def fail(error):
        raise error

    ways = {
        "raise": (lambda: 1 / 0, "SKILL_ERROR", "ZeroDivisionError: division by zero$"),
        "exit": (lambda: sys.exit(3), "SKILL_ERROR", "SystemExit: 3"),
        "surrogate": (lambda: fail(ValueError("\ud800" * 10**6)), "SKILL_ERROR", "ValueError"),
        "own": (lambda: fail(ReachError("NO_STOCK", "none", details={1: 2})), "NO_STOCK", "none"),
        "object": (object, "INVALID_OUTPUT", "no JSON form"),
        "nan": (lambda: float("nan"), "INVALID_OUTPUT", "JSON"),
        "huge": (lambda: "x" * MAX_PAYLOAD_BYTES, "TOO_LARGE", "the limit is 16,777,216"),
    }

    async def on_the_loop(way: str):
        return ways[way][0]()

    for skill in (offer(lambda way: ways[way][0]()), offer(on_the_loop)):
        for way, (_, reason, text) in ways.items():
            task = caller.invoke_skill(skill, {"way": way})
            with refused(reason, text):
                task.wait_result()
            assert (task.status, task.attempt) == ("failed", 1)


def test_cancel_reaches_both_kinds_of_handler(offer, caller):
    started, stopped = threading.Semaphore(0), []

    def in_thread(ctx):
        started.release()
        until(lambda: ctx.cancelled)
        with refused("CANCELLED"):
            ctx.progress(0.5)
        stopped.append("thread")

    async def on_the_loop():
        started.release()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append("loop")

    tasks = [caller.invoke_skill(offer(each), sync_wait_ms=0) for each in (in_thread, on_the_loop)]
    assert all(started.acquire(timeout=30) for _ in tasks)

    assert tasks[0].cancel().status == caller.cancel(tasks[1].task_id).status == "cancelled"

    until(lambda: sorted(stopped) == ["loop", "thread"])
    for task in tasks:
        with refused("CANCELLED"):
            task.wait_result()


def test_many_threads_share_an_agent_and_the_limit_holds(offer, caller):
    together, inside, most = threading.Barrier(4), set(), []

    def double(n: int):
        inside.add(n)
        most.append(len(inside))
        together.wait(30)
        inside.remove(n)
        return 2 * n

    skill = offer(double, max_concurrency=4)
    with ThreadPoolExecutor(64) as pool:
        results = pool.map(lambda n: caller.invoke_skill(skill, {"n": n}).wait_result(), range(64))
    assert list(results) == list(range(0, 128, 2))
    assert max(most) == 4


async def test_an_async_agent_calls_streams_and_serves(new_async_agent, unique):
    provider, caller, skill = await new_async_agent(), await new_async_agent(), unique("count")

    @provider.skill(skill, **OPEN)
    async def count(ctx, to: int):
        for number in range(to):
            ctx.emit(str(number))
            await ctx.drain()
        return to

    await provider.register()

    tasks = await asyncio.gather(*(caller.invoke_skill(skill, {"to": n % 3}) for n in range(300)))
    assert [await task.wait_result() for task in tasks] == [n % 3 for n in range(300)]
    events = [event async for event in caller.stream_skill(skill, {"to": 20_000})]
    assert [int(event.text) for event in events if event.kind == "chunk"] == list(range(20_000))


def test_agents_with_one_slot_each_can_call_each_other(new_agent, unique, caller):
    left, right = new_agent(max_concurrency=1), new_agent(max_concurrency=1)
    ping, pong = unique("ping"), unique("pong")

    @left.skill(ping, **OPEN)
    def in_thread(ctx, n: int):
        return ctx.invoke_skill(pong, {"n": n - 1}).wait_result() if n else ctx.origin

    @right.skill(pong, **OPEN)
    async def on_the_loop(ctx, n: int):
        return await (await ctx.invoke_skill(ping, {"n": n - 1}, sync_wait_ms=0)).wait_result()

    left.register()
    right.register()

    assert caller.invoke_skill(ping, {"n": 6}).wait_result(60) == caller.agent_id


def test_a_replay_starts_from_its_checkpoint_and_gets_the_same_children(offer, caller):
    child, seen = offer(echo), []

    def parent(ctx):
        payloads = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 2}]
        seen.append([ctx.invoke_skill(child, payload).task_id for payload in payloads])
        if ctx.last_checkpoint is None:
            ctx.checkpoint({"step": 1})
            raise ReachError("FLAKY", "try again", retryable=True)
        return ctx.last_checkpoint

    assert caller.invoke_skill(offer(parent)).wait_result() == {"step": 1}
    assert len(set(seen[0])) == 3
    assert seen == [seen[0]] * 2


def test_a_childs_retryable_error_does_not_run_its_parent_again(offer, caller):
    child, retryable = offer(echo, rate_limit=0.001), []

    def parent(ctx):
        try:
            for number in range(100):
                ctx.invoke_skill(child, {"number": number})
        except ReachError as error:
            retryable.append(error.retryable)
            raise

    task = caller.invoke_skill(offer(parent))
    with refused("RATE_LIMITED"):
        task.wait_result()
    assert (retryable, task.attempt) == ([True], 1)


def test_a_blocking_call_in_an_async_handler_is_an_error_not_a_hang(offer, caller):
    async def blocking():
        caller.invoke_skill("any")

    with refused("INVALID_ARGUMENT", "await ctx.invoke_skill"):
        caller.invoke_skill(offer(blocking)).wait_result()


def test_versions_previews_and_readiness(new_agent, caller, unique):
    provider, skill = new_agent(version="2.3.1"), unique("skill")
    provider.skill(skill, **OPEN)(echo)
    provider.register()
    assert caller.preview(skill, version="^2.0").allowed
    assert caller.preview(unique("absent")).refusal.reason == "UNKNOWN_SKILL"

    provider.set_ready(False)
    until(lambda: all(each.left_out_because for each in caller.preview(skill).candidates))
    provider.set_ready(True)

    assert caller.invoke_skill(skill, version="^2.0").wait_result() == {}
    with pytest.raises(ReachError, match=r"\^3"):
        caller.invoke_skill(skill, version="^3").wait_result()


def test_a_token_is_for_its_own_agent_and_an_admins_gives_no_rights(mesh, offer, caller):
    with refused("PERMISSION_DENIED", "belongs to 'alice', not to 'bob'"):
        Agent("bob").connect(mesh.address, token=mesh.token("alice"))
    with pytest.raises(ReachError) as caught:
        caller.invoke_skill(offer(echo, allowed_callers=None))
    assert caught.value.reason in ("ROUTE_DENIED", "UNKNOWN_SKILL")


def test_a_revoked_token_ends_calls_with_its_own_reason(mesh, admin, unique, offer):
    skill, name = offer(echo), unique("agent")
    with Agent(name).connect(mesh.address, token=mesh.token(name)) as agent:
        agent.invoke_skill(skill)
        admin.RevokeToken(subject=name)
        with refused("UNAUTHENTICATED", "revoked"):
            until(lambda: not agent.invoke_skill(skill))


def test_an_http_service_is_registered_and_called_through_a_gateway_url(mesh, unique, monkeypatch):
    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("REACH_TOKEN", mesh.admin_token)
    skill = unique("trend")
    with (
        HTTPServer(("127.0.0.1", 0), Service) as server,
        Agent(
            agent_id=unique("data"),
            endpoint=f"http://127.0.0.1:{server.server_port}",
            capabilities=[Capability(name=skill, **OPEN)],
            version="2.3.1",
            heartbeat_interval=15,
        ) as provider,
        Agent(agent_id=unique("report"), endpoint="http://127.0.0.1:8201") as caller,
    ):
        threading.Thread(target=server.handle_request, daemon=True).start()
        provider.connect(mesh.http_url)
        provider.register()
        caller.connect(mesh.http_url)
        task = caller.invoke_skill(skill, {"weeks": 3}, context={"mode": "read_only"})
        assert task.wait_result() == {"weeks": 3}
        provider.deregister()
        until(lambda: not caller.preview(skill).candidates)
