"""The agent for programs without an event loop."""

import asyncio
import atexit
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

from agent_reach_sdk import _blocking, _commands, _files, _search
from agent_reach_sdk._async_agent import DRAIN_TIMEOUT_S, Connected
from agent_reach_sdk._commands import DEFAULT_SYNC_WAIT_MS, Context
from agent_reach_sdk._events import Event
from agent_reach_sdk._files import File, Files, StrPath
from agent_reach_sdk._handles import Task, cancel_task
from agent_reach_sdk._plan import Confirm, Plan
from agent_reach_sdk._signals import on_stop_signal
from agent_reach_sdk._tools import ToolCall
from agentreach.v1 import router_pb2
from agentreach.wire.credentials import find_target
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import DEFAULT_TOP_K

EXIT_DRAIN_S = 0.5  # for a process that ends without close(): time for results to be acknowledged

_open_agents: set[Agent] = set()


class Agent(Connected):
    """Calls skills, offers them, or both. Any number of threads may share one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self, address: str | None = None, *, token: str | None = None) -> Self:
        """Takes a registry's HOST:PORT or a gateway's URL; else REACH_ADDRESS, else `reach dev`."""
        _run(self._connect(find_target(address, token)))
        _open_agents.add(self)
        return self

    def register(self) -> None:
        """Returns once the skills can be called. Heartbeats and handlers run in the background."""
        _run(self._register())

    def deregister(self) -> None:
        """Stops new tasks at once. Running ones go on, and so can this agent's own calls."""
        _run(self._connected()[1].deregister())

    def set_ready(self, ready: bool) -> None:
        """While it is not ready, the agent stays registered and is given no new task."""
        _run(self._set_ready(ready))

    def serve(self, *, drain_timeout: float = DRAIN_TIMEOUT_S) -> None:
        """Connects and registers if need be, blocks until SIGTERM or SIGINT, then closes.

        A second signal cuts the drain short.
        """
        if self._calls is None:
            self.connect()
        stop, loop = asyncio.Event(), _blocking.background_loop()
        with on_stop_signal(lambda: loop.call_soon_threadsafe(self._signalled, stop)):
            _run(self._serve(stop, drain_timeout))
        _open_agents.discard(self)

    def close(self, *, drain_timeout: float = DRAIN_TIMEOUT_S) -> None:
        """Gives running tasks `drain_timeout` seconds to finish, deregisters and disconnects."""
        if self._calls is not None:
            _run(self._close(drain_timeout))
        _open_agents.discard(self)

    def invoke_skill(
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
    ) -> Task:
        """Starts a task, waits up to `sync_wait_ms` and returns it, finished or not.

        Raises ReachError if the call is refused; a task's own failure comes from wait_result().
        """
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
            command.submit.files.extend(_run(_files.references(calls.link, files)))
        return Task(calls, _commands.task_of(calls.ask_from_thread(command, size)))

    def upload(self, path: StrPath, name: str | None = None) -> File:
        """Stores a file once, to be passed to any number of calls within an hour."""
        return _files.from_proto(_run(_files.reference(self._connected()[0].link, path, name)))

    def stream_skill(self, skill: str, payload: object = None, **options: Any) -> Iterator[Event]:
        """Takes the arguments of invoke_skill, and yields the task's events from the first."""
        return self.invoke_skill(skill, payload, **{**options, "sync_wait_ms": 0}).events()

    def get_task(self, task_id: str) -> Task:
        """The task as it is now, even if another process started it."""
        calls, _ = self._connected()
        return Task(calls, _commands.task_of(calls.ask_from_thread(_commands.get(task_id), 0)))

    query_status = get_task

    def cancel(self, task_id: str, reason: str | None = None) -> Task:
        calls, _ = self._connected()
        return Task(calls, _run(cancel_task(calls.link, task_id, reason)))

    def preview(
        self,
        skill: str,
        payload: object = None,
        *,
        context: Context = None,
        version: str | None = None,
    ) -> router_pb2.PreviewResponse:
        """Explains what a call would do, without making it. A refusal is an answer."""
        return _run(self._preview(skill, payload, context, version))

    def search_skills(self, query: str, top_k: int = DEFAULT_TOP_K) -> _search.Skills:
        """The skills that best fit a request in plain words, among those this agent can find."""
        return _run(_search.search(self._connected()[0].link, query, top_k))

    def describe_skill(self, name: str) -> router_pb2.SkillListing:
        """Its whole manifest as `.skill`, with its `.versions` and the `.agent_ids` online."""
        return _run(_search.describe(self._connected()[0].link, name))

    def plan(self, text: str) -> Plan:
        """Has the planner turn a request in plain words into steps. Nothing runs."""
        return _run(self._make_plan(text))

    def ask(self, request: str | Plan, *, confirm: Confirm = False) -> Task:
        """Plans if need be, and runs the plan as a chain.

        One that writes raises NOT_CONFIRMED unless `confirm` is True, or returns True for it.
        """
        plan = request if isinstance(request, Plan) else self.plan(request)
        confirmed = confirm(plan) if plan.writes and callable(confirm) else confirm
        return Task(self._connected()[0], _run(self._run_plan(plan, confirmed)))

    def run_tool_call(
        self, call: object, skills: Iterable[_search.SkillSummary], **options: Any
    ) -> dict[str, Any]:
        """Runs a model's call of one of `skills` to its end, with the options of invoke_skill.

        Returns the reply for the model, which tells it of a refusal or failure too.
        """
        tool_call = ToolCall(call)
        try:
            task = self.invoke_skill(*tool_call.skill_and_payload(skills), **options)
            return tool_call.answer(task.wait_result())
        except ReachError as error:
            return tool_call.failure(error)


def _run[T](job: Coroutine[Any, Any, T]) -> T:
    return _blocking.run(_blocking.background_loop(), job)


@atexit.register
def _close_all() -> None:
    async def close_all(agents: list[Agent]) -> None:
        for agent in agents:
            if agent._closing is not None and agent._serving is not None:
                agent._serving.hurried = True
        await asyncio.gather(*(agent._close(EXIT_DRAIN_S) for agent in agents))

    if _open_agents:
        with suppress(ReachError):  # in a forked child, which must leave its parent's agents alone
            _run(close_all(list(_open_agents)))
