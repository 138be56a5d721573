"""What a caller holds of a task."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Iterator
from pathlib import Path
from typing import Any, Protocol, Self

from agent_reach_sdk import _blocking, _commands, _files
from agent_reach_sdk._events import (
    STATUSES,
    Event,
    Question,
    StateChanged,
    Status,
    parse_event,
    parse_questions,
)
from agent_reach_sdk._files import File, StrPath
from agent_reach_sdk._link import Link
from agentreach.v1 import executor_pb2, router_pb2
from agentreach.v1.executor_pb2 import TASK_STATE_SUCCEEDED, Command, Reply
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire import jsontext
from agentreach.wire.errors import CallError, ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, check_size

LONG_POLL_MS = 25_000  # below the idle limit of common load balancers
LAST_ANSWER_S = 1.0  # how long past a caller's timeout the mesh's answer is waited for


class Line(Protocol):
    """Takes commands to the mesh, for an agent or for one of its running handlers."""

    @property
    def link(self) -> Link: ...
    def ask(self, command: Command, size: int = 0) -> Awaitable[Reply]: ...
    def folder(self) -> Path:
        """Where downloads go by default."""


async def cancel_task(link: Link, task_id: str, reason: str | None) -> executor_pb2.Task:
    request = executor_pb2.CancelTaskRequest(
        task_id=_commands.checked_id(task_id), reason=_commands.brief(reason or "")
    )
    try:
        response = await link.call_executor(
            lambda channel: ExecutorServiceStub(channel).CancelTask, request
        )
    except ReachError as error:
        raise CallError.from_proto(error.to_proto()) from None
    return response.task


class _Handle:
    __slots__ = ("_asked", "_line", "_task")

    def __init__(self, line: Line, task: executor_pb2.Task) -> None:
        self._line = line
        self._task = task
        self._asked: tuple[Question, ...] | None = None  # by an event, since `_task` came

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.task_id} {self.skill} {self.status}>"

    @property
    def task_id(self) -> str:
        return self._task.task_id

    @property
    def status(self) -> Status:
        """As last heard from the mesh, like every property here."""
        return STATUSES[self._task.state]

    @property
    def skill(self) -> str:
        """The name that the requested one resolved to."""
        return self._task.skill

    @property
    def match(self) -> str:
        """How the name matched: "exact", "alias", "spelling" or "similar"."""
        match = self._task.match or router_pb2.NAME_MATCH_EXACT
        return router_pb2.NameMatch.Name(match).removeprefix("NAME_MATCH_").lower()

    @property
    def trace_id(self) -> str:
        return self._task.trace_id

    @property
    def agent_id(self) -> str:
        """The agent of the latest attempt."""
        return self._task.agent_id

    @property
    def attempt(self) -> int:
        return self._task.attempt

    @property
    def outcome_unknown(self) -> bool:
        """A write started, and may or may not have taken effect."""
        return self._task.outcome_unknown

    @property
    def truncated(self) -> bool:
        """The result is cut to the skill's `max_output_len`; `whole_result()` has all of it."""
        return self._task.output_truncated

    @property
    def approvals(self) -> tuple[executor_pb2.Approval, ...]:
        """What this task, or one below it, is waiting for."""
        return tuple(self._task.approvals)

    @property
    def questions(self) -> tuple[Question, ...]:
        """What this task, or one below it, has asked and nobody has answered yet."""
        return parse_questions(self._task.questions) if self._asked is None else self._asked

    @property
    def files(self) -> dict[str, File]:
        """What its handler has attached, by name."""
        return _files.by_name(self._task.files)

    @property
    def session_id(self) -> str | None:
        return self._task.session_id or None

    @property
    def partial(self) -> Any:
        """Of a chain that did not succeed, its steps' outputs; of a rollback, its report."""
        return jsontext.loads(self._task.partial_json or "null", "partial result")

    @property
    def rollback_task_id(self) -> str | None:
        """The task that undoes what this one did."""
        return self._task.rollback_task_id or None

    @property
    def error(self) -> ReachError | None:
        return CallError.from_proto(self._task.error) if self._task.HasField("error") else None

    def _result(self) -> Any:
        if self._task.state == TASK_STATE_SUCCEEDED:
            return jsontext.loads(self._task.output_json or "null", "output")
        raise self.error or CallError("CANCELLED", f"task {self.task_id} was cancelled")

    async def _whole_result(self, timeout: float | None) -> Any:
        await self._wait(timeout)
        if not self.truncated:
            return self._result()
        whole = _commands.task_of(await self._line.ask(_commands.get(self.task_id, whole=True)))
        return jsontext.loads(whole.output_json, "output")

    async def _refresh(self, wait_ms: int = 0) -> None:
        if not self.status.finished:
            self._update(
                _commands.task_of(await self._line.ask(_commands.get(self.task_id, wait_ms)))
            )

    def _update(self, task: executor_pb2.Task) -> None:
        # Replies to concurrent waiters come in any order.
        if not self.status.finished:
            self._task, self._asked = task, None

    async def _wait(self, timeout: float | None) -> None:
        clock = self._line.link.loop.time
        deadline = math.inf if timeout is None else clock() + timeout
        try:
            async with asyncio.timeout_at(None if timeout is None else deadline + LAST_ANSWER_S):
                while not self.status.finished:
                    await self._refresh(int(min(max(deadline - clock(), 0) * 1000, LONG_POLL_MS)))
                    if clock() >= deadline and not self.status.finished:
                        raise TimeoutError
        except TimeoutError:
            message = f"task {self.task_id} has not ended after {timeout} s; it goes on"
            raise TimeoutError(message) from None

    async def _page(self, after: int) -> tuple[list[Event], bool]:
        """The next events, and whether they are the last."""
        task_id = self.task_id
        reply = await self._line.ask(_commands.read(task_id, after, LONG_POLL_MS))
        if reply.HasField("error"):
            raise CallError.from_proto(reply.error)
        if reply.events.finished:
            await self._refresh()
        return [parse_event(task_id, event) for event in reply.events.events], reply.events.finished

    def _heard(self, event: Event) -> int:
        """Returns its sequence. A reply must go to the question that the reader has seen."""
        if type(event) is StateChanged:
            self._asked = event.questions
        return event.sequence

    async def _wait_question(self, timeout: float | None) -> Question | None:
        try:
            async with asyncio.timeout(timeout):
                await self._refresh()
                while not (self._task.questions or self.status.finished):
                    # Unlike a wait for the task, this misses nothing asked since the refresh.
                    await self._page(self._task.last_sequence)
                    await self._refresh()
        except TimeoutError:
            message = f"task {self.task_id} has asked nothing after {timeout} s; it goes on"
            raise TimeoutError(message) from None
        return next(iter(parse_questions(self._task.questions)), None)

    async def _reply(self, answer: object, question: Question | None) -> None:
        text = jsontext.dumps(answer, "answer")
        check_size("answer", text, MAX_PAYLOAD_BYTES)
        if question is None and not self.questions:
            await self._refresh()
        request = executor_pb2.AnswerRequest(task_id=self.task_id, answer_json=text)
        if len(meant := (question,) if question else self.questions) == 1:
            request.question_id = meant[0].question_id
        try:
            response = await self._line.link.call_executor(
                lambda channel: ExecutorServiceStub(channel).Answer, request
            )
        except ReachError as error:
            raise CallError.from_proto(error.to_proto()) from None
        self._update(response.task)

    async def _rollback(self) -> executor_pb2.Task | None:
        await self._refresh()
        rollback_id = self._task.rollback_task_id
        return (
            _commands.task_of(await self._line.ask(_commands.get(rollback_id)))
            if rollback_id
            else None
        )

    async def _resume(self, timeout_ms: int | None, reason: str | None) -> executor_pb2.Task:
        command = _commands.resume(self.task_id, timeout_ms, reason, _commands.DEFAULT_SYNC_WAIT_MS)
        return _commands.task_of(await self._line.ask(command))

    async def _download(self, name: str, to: StrPath | None) -> Path:
        # Until the task ends, a later attempt may replace the file.
        await self._wait(None)
        if name not in self.files:
            self._result()  # Its failure says more than that the file is missing.
        return await _files.download(self._line.link, name, self.files, to or self._line.folder())

    async def _cancel(self, reason: str | None) -> None:
        self._update(await cancel_task(self._line.link, self.task_id, reason))


class AsyncTask(_Handle):
    """A task of an `AsyncAgent` or an `async def` handler. See `Task`."""

    __slots__ = ()

    async def wait_result(self, timeout: float | None = None) -> Any:
        if self._task.state != TASK_STATE_SUCCEEDED:
            await self._wait(timeout)
        return self._result()

    async def whole_result(self, timeout: float | None = None) -> Any:
        return await self._whole_result(timeout)

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        finished = False
        while not finished:
            events, finished = await self._page(after)
            for event in events:
                after = self._heard(event)
                yield event

    async def download(self, name: str, to: StrPath | None = None) -> Path:
        return await self._download(name, to)

    async def wait_question(self, timeout: float | None = None) -> Question | None:
        return await self._wait_question(timeout)

    async def reply(self, answer: object, question: Question | None = None) -> Self:
        await self._reply(answer, question)
        return self

    async def rollback(self) -> Self | None:
        found = await self._rollback()
        return None if found is None else type(self)(self._line, found)

    async def resume(self, *, timeout_ms: int | None = None, reason: str | None = None) -> Self:
        return type(self)(self._line, await self._resume(timeout_ms, reason))

    async def refresh(self) -> Self:
        await self._refresh()
        return self

    async def cancel(self, reason: str | None = None) -> Self:
        await self._cancel(reason)
        return self


class Task(_Handle):
    """A task in the mesh, which goes on whether or not anyone waits for it."""

    __slots__ = ()

    def wait_result(self, timeout: float | None = None) -> Any:
        """Returns the output or raises the task's ReachError.

        After `timeout` seconds it raises the built-in TimeoutError, and the task goes on.
        """
        if self._task.state != TASK_STATE_SUCCEEDED:
            _blocking.run(self._line.link.loop, self._wait(timeout))
        return self._result()

    def whole_result(self, timeout: float | None = None) -> Any:
        """Like wait_result(), but never truncated."""
        return _blocking.run(self._line.link.loop, self._whole_result(timeout))

    def events(self, after: int = 0) -> Iterator[Event]:
        """Yields every event after that sequence, once and in order, until the task ends."""
        finished = False
        while not finished:
            events, finished = _blocking.run(self._line.link.loop, self._page(after))
            for event in events:
                after = self._heard(event)
                yield event

    def download(self, name: str, to: StrPath | None = None) -> Path:
        """Waits for the task to end, saves the file of that name and returns where.

        `to` is a file to replace, or a folder, in which nothing is overwritten. By default it is
        the current folder; in a handler, one that is deleted when the handler returns.
        """
        return _blocking.run(self._line.link.loop, self._download(name, to))

    def wait_question(self, timeout: float | None = None) -> Question | None:
        """Returns an open question once there is one, or None when the task has ended."""
        return _blocking.run(self._line.link.loop, self._wait_question(timeout))

    def reply(self, answer: object, question: Question | None = None) -> Self:
        """Answers the open question; name it if there are several.

        An answer that does not fit raises INVALID_INPUT and leaves the question open.
        """
        _blocking.run(self._line.link.loop, self._reply(answer, question))
        return self

    def rollback(self) -> Self | None:
        """The task that undoes this one, if it has ended and left anything to undo."""
        found = _blocking.run(self._line.link.loop, self._rollback())
        return None if found is None else type(self)(self._line, found)

    def resume(self, *, timeout_ms: int | None = None, reason: str | None = None) -> Self:
        """Continues a chain that did not succeed, as a new task. A repeat gives the same task."""
        resumed = _blocking.run(self._line.link.loop, self._resume(timeout_ms, reason))
        return type(self)(self._line, resumed)

    def refresh(self) -> Self:
        _blocking.run(self._line.link.loop, self._refresh())
        return self

    def cancel(self, reason: str | None = None) -> Self:
        """Ends the task and those below it. A finished task stays as it is."""
        _blocking.run(self._line.link.loop, self._cancel(reason))
        return self
