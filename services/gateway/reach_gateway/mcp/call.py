"""One tools/call: follows its task to a result, and cancels it if the client gives up."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import ServerMessageMetadata
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.v1.executor_pb2 import Question, Task
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_gateway.mcp import questions, results, tools
from reach_gateway.mcp.catalogue import Catalogue
from reach_gateway.mcp.submission import Submission
from reach_gateway.mesh import LONG_POLL_MS, Mesh
from reach_model.mcp_results import RESULT_IN_CHUNKS
from reach_server import logs

# A task that ends within the first wait costs one RPC, but its events are held up that long.
FIRST_WAIT_MS = 1000
FIRST_WAIT_WATCHED_MS = 200
APPROVAL_PATIENCE_S = 40.0  # with one more poll, within the minute that common clients wait

Result = types.CallToolResult | types.InputRequiredResult


@dataclass
class Call:
    mesh: Mesh
    catalogue: Catalogue
    ctx: ServerRequestContext[Any, Any]
    token: Callable[[], str]
    wants_chunks: bool
    cancelling: set[asyncio.Task[None]]
    cancels_its_task: bool = True
    _skill: common_pb2.Skill = field(default_factory=common_pb2.Skill)
    _seen: int = 0
    _fraction: float = -1.0
    _answered: set[str] = field(default_factory=set)
    _problem: str = ""

    async def start(self, skill: common_pb2.Skill, payload: object) -> Result:
        self._skill = skill
        meta: dict[str, Any] = dict(self.ctx.meta or {})
        headers = {} if self.ctx.request is None else self.ctx.request.headers
        watched = self.wants_chunks or "progress_token" in meta
        request = executor_pb2.SubmitRequest(
            skill=skill.name,
            payload_json=jsontext.dumps(payload, "input"),
            wait_ms=FIRST_WAIT_WATCHED_MS if watched else FIRST_WAIT_MS,
            idempotency_key=self._callers_key(),
            traceparent=str(meta.get("traceparent") or headers.get("traceparent", "")),
        )
        submission = Submission(self.mesh, request, self.token())
        try:
            task = await submission.accepted()
        except asyncio.CancelledError as why:
            if self._ends_its_task(why):
                self._cancel_soon(submission.reply)
            raise
        return await self._to_the_end(task)

    async def resume(
        self, task_id: str, replies: Mapping[str, object], answer_json: str | None = None
    ) -> Result:
        task = await self._get(task_id)
        self._seen = task.last_sequence
        with suppress(ReachError):  # The task may have outlived its skill.
            self._skill = await self.catalogue.declaration(task.skill, self.token())
        if answer_json is not None:
            if not task.questions:
                raise ReachError("NOT_WAITING", f"task {task_id} has no question open")
            task = await self._answer(task, task.questions[0], answer_json)
        for question in list(task.questions):
            if question.question_id in replies:
                task = await self._take_reply(task, question, replies[question.question_id])
        return await self._to_the_end(task)

    async def _to_the_end(self, task: Task) -> Result:
        try:
            return await self._follow(task)
        except (asyncio.CancelledError, MCPError) as why:
            if self._ends_its_task(why):
                self._cancel_soon(task)
            raise
        except ReachError as error:
            error.message += f". Task {task.task_id} was accepted, so do not repeat the call"
            return results.failure(error, task.task_id)

    async def _follow(self, task: Task) -> Result:
        wants_progress = "progress_token" in (self.ctx.meta or {})
        patient_until = math.inf
        while not task.ended_at_ms:
            waiting = [each for each in task.questions if each.question_id not in self._answered]
            if waiting:
                outcome = await self._ask(task, waiting[0])
                if not isinstance(outcome, Task):
                    return outcome
                task = outcome
                continue
            if not task.approvals:
                patient_until = math.inf
            else:
                notice = _awaiting_approval(task)
                patient_until = min(patient_until, time.monotonic() + APPROVAL_PATIENCE_S)
                if not wants_progress or time.monotonic() > patient_until:
                    return _left_waiting(task, "WAITING_APPROVAL", notice)
                await self._progress(0, notice)
            if await self._relay_events(task):
                task = await self._get(task.task_id)
        if self.wants_chunks or (wants_progress and task.HasField("progress")):
            while self._seen < task.last_sequence:
                await self._relay_events(task)
        return await self._result(task)

    async def _relay_events(self, task: Task) -> bool:
        """One page. Returns whether the task's state has changed."""
        request = executor_pb2.ReadEventsRequest(
            task_id=task.task_id, after_sequence=self._seen, wait_ms=LONG_POLL_MS
        )
        page: executor_pb2.ReadEventsResponse = await self.mesh.call(request, self.token())
        for event in page.events:
            self._seen = event.sequence
            if event.HasField("progress"):
                await self._progress(event.progress.fraction, event.progress.message)
            elif event.HasField("chunk") and self.wants_chunks:
                said = types.LoggingMessageNotificationParams(
                    level="info", logger=task.skill, data=event.chunk
                )
                notification = types.LoggingMessageNotification(params=said)
                await self.ctx.session.send_notification(notification, self.ctx.request_id)
        if page.finished:
            self._seen = max(self._seen, task.last_sequence)
        return page.finished or any(event.HasField("state") for event in page.events)

    async def _progress(self, fraction: float, message: str) -> None:
        # MCP wants it to rise each time, though a new attempt starts again.
        self._fraction = max(fraction, self._fraction + 1e-6)
        await self.ctx.session.report_progress(self._fraction, 1.0, message or None)

    async def _ask(self, task: Task, question: Question) -> Task | Result:
        session = self.ctx.session
        request = questions.request_for(question, session.client_capabilities, self._problem)
        if request is None:
            return _left_waiting(task, "WAITING_INPUT", _awaiting_answer(task, question))
        if self.ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return types.InputRequiredResult(
                input_requests={question.question_id: request}, request_state=task.task_id
            )
        is_form = isinstance(request, types.ElicitRequest)
        kind: Any = types.ElicitResult if is_form else types.CreateMessageResult
        related = ServerMessageMetadata(related_request_id=self.ctx.request_id)
        reply = await session.send_request(request, kind, metadata=related)
        return await self._take_reply(task, question, reply)

    async def _take_reply(self, task: Task, question: Question, reply: object) -> Task:
        self._problem = ""
        try:
            if (answer_json := questions.answer_in(reply, question)) is None:
                return await self._cancel(task, "the caller declined to answer its question")
            return await self._answer(task, question, answer_json)
        except ReachError as error:
            if error.reason == "INVALID_INPUT":
                self._problem = error.message
            elif error.reason == "NOT_WAITING":
                self._answered.add(question.question_id)
            else:
                raise
        return await self._get(task.task_id)

    async def _answer(self, task: Task, question: Question, answer_json: str) -> Task:
        request = executor_pb2.AnswerRequest(
            task_id=task.task_id, question_id=question.question_id, answer_json=answer_json
        )
        await self.mesh.call(request, self.token())
        self._answered.add(question.question_id)
        return await self._get(task.task_id)

    async def _result(self, task: Task) -> types.CallToolResult:
        if task.state == executor_pb2.TASK_STATE_SUCCEEDED:
            if task.output_truncated or not tools.returns_mcp_results(self._skill):
                return results.success(task.output_json, task.task_id)
            result = results.passed_through(task.output_json)
        elif task.error.details.get(RESULT_IN_CHUNKS) == task.task_id:
            result = results.passed_through(await self._chunks(task))
        else:
            return results.failure(results.error_of(task), task.task_id)
        is_modern = self.ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        if not (is_modern or isinstance(result.structured_content, dict)):
            result.structured_content = None  # Earlier revisions allow only an object.
        return result

    async def _chunks(self, task: Task) -> str:
        chunks: list[str] = []
        async with aclosing(self.mesh.pages(task.task_id, 0, self.token())) as pages:
            async for page in pages:
                for event in page.events:
                    if event.HasField("attempt"):
                        chunks.clear()
                    chunks.append(event.chunk)
        return "".join(chunks)

    async def _get(self, task_id: str) -> Task:
        request = executor_pb2.GetTaskRequest(task_id=task_id)
        return await self.mesh.task(request, self.token())

    async def _cancel(self, task: Task, reason: str) -> Task:
        request = executor_pb2.CancelTaskRequest(task_id=task.task_id, reason=reason)
        return await self.mesh.task(request, self.token())

    def _callers_key(self) -> str:
        meta: dict[str, Any] = dict(self.ctx.meta or {})
        return str(meta.get("agentreach/idempotency_key") or "")

    def _ends_its_task(self, why: BaseException) -> bool:
        """A client with a key may be back for the result, unless it has said that it gives up."""
        if self._callers_key() and isinstance(why, asyncio.CancelledError | ConnectionClosedError):
            # The SDK has no public way to this. It is never set over HTTP from 2026-07-28, where
            # a cancel is only a closed stream.
            said_so = self.ctx.session._request_outbound.cancel_requested.is_set()
            return self.cancels_its_task and said_so
        return self.cancels_its_task

    def _cancel_soon(self, what: Task | Awaitable[Task]) -> None:
        """In a task of its own, since the request's is being cancelled."""

        async def cancel() -> None:
            try:
                task = what if isinstance(what, Task) else await what
                await self._cancel(task, "the MCP client gave up the call")
            except ReachError as error:
                logs.warning("mcp_cancel_failed", reason=error.reason, message=error.message)

        self.cancelling.add(job := asyncio.create_task(cancel()))
        job.add_done_callback(self.cancelling.discard)


def _awaiting_approval(task: Task) -> str:
    approval = task.approvals[0]
    return f"{approval.skill!r} runs once a person approves it: `reach approve {approval.task_id}`"


def _awaiting_answer(task: Task, question: Question) -> str:
    schema = f" (the answer's schema: {question.schema_json})" if question.schema_json else ""
    return (
        f"{question.asked_by!r} asks: {question.text}{schema}\n"
        f"Answer with `reach task reply {task.task_id} ANSWER`, or as {tools.CALL.name}'s `answer`"
    )


def _left_waiting(task: Task, reason: str, notice: str) -> types.CallToolResult:
    advice = (
        f"The task goes on, so do not repeat the call. For its result, use {tools.CALL.name} "
        f'with {{"task_id": "{task.task_id}"}} or `reach task watch {task.task_id}`'
    )
    return results.failure(ReachError(reason, f"{notice}. {advice}"), task.task_id)
