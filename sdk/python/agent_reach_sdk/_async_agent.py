"""The agent for asyncio programs, which `Agent` wraps."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from functools import partial
from typing import Any, Self

from agent_reach_sdk import _commands, _files, _search
from agent_reach_sdk._calls import Calls
from agent_reach_sdk._commands import DEFAULT_SYNC_WAIT_MS, Context
from agent_reach_sdk._events import Event
from agent_reach_sdk._files import File, Files, StrPath
from agent_reach_sdk._handles import AsyncTask, cancel_task
from agent_reach_sdk._link import Link
from agent_reach_sdk._plan import SEARCHED_SKILLS, Confirm, Plan, check_confirmed, make_plan
from agent_reach_sdk._profile import Profile
from agent_reach_sdk._serving import Serving
from agent_reach_sdk._signals import on_stop_signal
from agent_reach_sdk._tools import ToolCall
from agentreach.v1 import executor_pb2, router_pb2
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire.credentials import Target, find_target
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import DEFAULT_TOP_K
from agentreach.wire.tasks import first_to_end

DRAIN_TIMEOUT_S = 25.0  # within the 30 s that Kubernetes gives a pod


class Connected(Profile):
    """An agent's life on its event loop."""

    _calls: Calls | None = None
    _serving: Serving | None = None
    _closing: asyncio.Task[None] | None = None
    _stop: asyncio.Event | None = None
    _ready = True

    @property
    def connected(self) -> bool:
        return self._calls is not None

    @property
    def registered(self) -> bool:
        serving = self._serving
        return serving is not None and serving.callable

    @property
    def closed(self) -> bool:
        """From the start of close() until the next connect()."""
        return self._closing is not None

    def _connected(self) -> tuple[Calls, Serving]:
        if self._calls is None or self._serving is None:
            message = f"{self.agent_id!r} is not connected; call connect() first"
            raise ReachError("INVALID_ARGUMENT", message)
        return self._calls, self._serving

    async def _connect(self, target: Target) -> None:
        heartbeat_s = self._about.heartbeat_interval_ms / 1000
        link = Link(target, self.agent_id, heartbeat_s, self._outage_timeout)
        await link.open()
        if self._calls is not None:
            await link.close()
            message = f"{self.agent_id!r} is already connected; close() it first"
            raise ReachError("INVALID_ARGUMENT", message)
        self._calls, self._closing = Calls(link), None
        self._serving = Serving(self._calls, self._handlers, self._about.max_concurrency)

    async def _register(self) -> None:
        _, serving = self._connected()
        self._check_servable()
        if self._closing is not None:
            raise ReachError("INVALID_ARGUMENT", f"{self.agent_id!r} is closing")
        await serving.register(self._describe(ready=self._ready))

    async def _set_ready(self, ready: bool) -> None:
        self._ready = bool(ready)
        if self._serving is not None and self._serving.registered and self._closing is None:
            await self._register()

    async def _serve(self, stop: asyncio.Event, drain_timeout: float) -> None:
        async def register_and_wait() -> None:
            if not self._connected()[1].registered:
                await self._register()
            await stop.wait()

        self._stop = stop
        try:
            await first_to_end(register_and_wait(), stop.wait())
        finally:
            await self._close(drain_timeout)

    def _signalled(self, stop: asyncio.Event) -> None:
        if stop.is_set() and self._serving is not None:
            self._serving.hurried = True
        stop.set()

    async def _close(self, timeout: float) -> None:
        if self._calls is None:
            return
        if self._closing is None:
            self._closing = asyncio.create_task(self._shut_down(timeout))
        await asyncio.shield(self._closing)

    async def _shut_down(self, timeout: float) -> None:
        calls, serving = self._connected()
        if self._stop is not None:
            self._stop.set()
        try:
            await serving.close(self._describe(ready=False), timeout)
        finally:
            self._calls = self._serving = None
            await calls.close()
            await calls.link.close()

    async def _preview(
        self, skill: str, payload: object, context: Context, version: str | None
    ) -> router_pb2.PreviewResponse:
        link = self._connected()[0].link
        call = _commands.submit(skill, payload, context, None, None, None, version, 0)[0].submit
        request = router_pb2.PreviewRequest(
            skill=call.skill,
            context_json=call.context_json,
            payload_json="" if payload is None else call.payload_json,
            version=call.version,
        )
        return await link.patiently(
            partial(link.call, lambda channel: RouterServiceStub(channel).Preview, request)
        )

    async def _make_plan(self, text: str) -> Plan:
        calls, _ = self._connected()

        async def invoke(skill: str, payload: object) -> Any:
            call = _commands.submit(skill, payload, None, None, None, None, None, 0)
            return await AsyncTask(calls, _commands.task_of(await calls.ask(*call))).wait_result()

        found = await _search.search(calls.link, text, SEARCHED_SKILLS)
        return await make_plan(text, found, partial(_search.describe, calls.link), invoke)

    async def _run_plan(self, plan: Plan, confirmed: object) -> executor_pb2.Task:
        check_confirmed(plan, confirmed)
        command = _commands.prepared(plan.to_request())
        return _commands.task_of(await self._connected()[0].ask(command, command.ByteSize()))


class AsyncAgent(Connected):
    """`Agent`, with the same names awaitable. It belongs to the loop that connects it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def connect(self, address: str | None = None, *, token: str | None = None) -> Self:
        await self._connect(await asyncio.to_thread(find_target, address, token))
        return self

    async def register(self) -> None:
        await self._register()

    async def deregister(self) -> None:
        await self._connected()[1].deregister()

    async def set_ready(self, ready: bool) -> None:
        await self._set_ready(ready)

    async def serve(self, *, drain_timeout: float = DRAIN_TIMEOUT_S) -> None:
        if self._calls is None:
            await self.connect()
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        with on_stop_signal(lambda: loop.call_soon_threadsafe(self._signalled, stop)):
            await self._serve(stop, drain_timeout)

    async def close(self, *, drain_timeout: float = DRAIN_TIMEOUT_S) -> None:
        await self._close(drain_timeout)

    async def invoke_skill(
        self,
        skill: str,
        payload: object = None,
        *,
        context: Context = None,
        timeout_ms: int | None = None,
        idempotency_key: str | None = None,
        reason: str | None = None,
        version: str | None = None,
        sync_wait_ms: int = DEFAULT_SYNC_WAIT_MS,
        traceparent: str | None = None,
        session_id: str | None = None,
        files: Files = None,
    ) -> AsyncTask:
        calls = self._calls or self._connected()[0]
        command, size = _commands.submit(
            skill,
            payload,
            context,
            timeout_ms,
            idempotency_key,
            reason,
            version,
            sync_wait_ms,
            traceparent,
            None,
            session_id,
        )
        if files is not None:
            command.submit.files.extend(await _files.references(calls.link, files))
        return AsyncTask(calls, _commands.task_of(await calls.ask(command, size)))

    async def upload(self, path: StrPath, name: str | None = None) -> File:
        return _files.from_proto(await _files.reference(self._connected()[0].link, path, name))

    async def stream_skill(
        self, skill: str, payload: object = None, **options: Any
    ) -> AsyncIterator[Event]:
        task = await self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0})
        async for event in task.events():
            yield event

    async def get_task(self, task_id: str) -> AsyncTask:
        calls, _ = self._connected()
        return AsyncTask(calls, _commands.task_of(await calls.ask(_commands.get(task_id))))

    query_status = get_task

    async def cancel(self, task_id: str, reason: str | None = None) -> AsyncTask:
        calls, _ = self._connected()
        return AsyncTask(calls, await cancel_task(calls.link, task_id, reason))

    async def preview(
        self,
        skill: str,
        payload: object = None,
        *,
        context: Context = None,
        version: str | None = None,
    ) -> router_pb2.PreviewResponse:
        return await self._preview(skill, payload, context, version)

    async def search_skills(self, query: str, top_k: int = DEFAULT_TOP_K) -> _search.Skills:
        return await _search.search(self._connected()[0].link, query, top_k)

    async def describe_skill(self, name: str) -> router_pb2.SkillListing:
        return await _search.describe(self._connected()[0].link, name)

    async def plan(self, text: str) -> Plan:
        return await self._make_plan(text)

    async def ask(self, request: str | Plan, *, confirm: Confirm = False) -> AsyncTask:
        """`confirm` may also be an async function."""
        plan = request if isinstance(request, Plan) else await self.plan(request)
        answer = confirm(plan) if plan.writes and callable(confirm) else confirm
        confirmed = await answer if isinstance(answer, Awaitable) else answer
        return AsyncTask(self._connected()[0], await self._run_plan(plan, confirmed))

    async def run_tool_call(
        self, call: object, skills: Iterable[_search.SkillSummary], **options: Any
    ) -> dict[str, Any]:
        tool_call = ToolCall(call)
        try:
            task = await self.invoke_skill(*tool_call.skill_and_payload(skills), **options)
            return tool_call.answer(await task.wait_result())
        except ReachError as error:
            return tool_call.failure(error)
