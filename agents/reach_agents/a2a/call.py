"""One attempt at a task, as a task of the remote agent. No message is ever sent twice in it."""

import asyncio
import itertools
import mimetypes
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, cast

import httpx2
from a2a import types
from a2a.client import A2AClientError, Client
from a2a.types import Part, TaskState
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import A2AError, ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import ParseError
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from agent_reach_sdk import AsyncTaskContext, ReachError
from agentreach.wire import jsontext
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MAX_QUESTION_BYTES
from reach_agents.a2a.results import Results
from reach_model.a2a_parts import MAX_DEPTH, fits_data_part, part_of, texts_of, values_of

FIRST_POLL_S, SLOWEST_POLL_S = 0.05, 2.0
RECONNECT_PATIENCE_S = 3.0
CANCEL_TIMEOUT_S = 5.0

# No answer, or one that cannot be read. Neither says what the agent has done.
_BROKEN = (A2AClientError, ParseError, ValueError)
_STOPPED = {*TERMINAL_TASK_STATES, TaskState.TASK_STATE_INPUT_REQUIRED}


class Call:
    def __init__(
        self, ctx: AsyncTaskContext, client: Client, skill: str, streams: bool, repeatable: bool
    ) -> None:
        self._ctx = ctx
        self._client = client
        self._skill = skill
        self._streams = streams
        self._repeatable = repeatable
        self._results = Results(ctx)
        self._status = types.TaskStatus()
        self._task_id = self._context_id = ""
        # Two callers may use the same name, also through one agent, and must not share a context.
        if ctx.session_id:
            conversation = jsontext.dumps([ctx.caller, ctx.origin, skill, ctx.session_id])
            self._context_id = str(uuid.uuid5(uuid.NAMESPACE_OID, conversation))

    async def run(self, text: str, data: Any) -> dict[str, Any]:
        parts = [_part(value) for value in (text or None, data) if value is not None]
        parts += await self._files()
        try:
            for turn in itertools.count():
                await self._send(parts or [part_of({})], turn)  # Agents refuse an empty text.
                await self._poll()
                if self._status.state != TaskState.TASK_STATE_INPUT_REQUIRED:
                    break
                parts = [_part(await self._ctx.ask(self._question()))]
        finally:
            await self._cancel_if_unfinished()
        if self._status.state == TaskState.TASK_STATE_COMPLETED:
            return await self._results.output(self._status.message.parts)
        state = TaskState.Name(self._status.state).removeprefix("TASK_STATE_").lower()
        message = f"the agent's task ended as {state}: {self._said()}".removesuffix(": ")
        raise ReachError("SKILL_ERROR", message, details={"a2a_state": state})

    async def _send(self, parts: list[Part], turn: int) -> None:
        ctx = self._ctx
        message = types.Message(
            message_id=f"{ctx.task_id}-{turn}" if turn else ctx.task_id,
            task_id=self._task_id,
            context_id=self._context_id,
            role=types.Role.ROLE_USER,
            parts=parts,
            metadata={"skill": self._skill},
        )
        request = types.SendMessageRequest(message=message)
        # Cancelling needs the task's id. An answer waits, or its question might still show.
        request.configuration.return_immediately = not (self._streams or turn)
        heard = False
        try:
            responses = cast(AsyncGenerator[Any], self._client.send_message(request))
            async with aclosing(responses):
                async for response in responses:
                    heard = heard or not (turn and self._streams and response.HasField("task"))
                    await self._take(response)
                    if response.HasField("status_update") and self._status.state in _STOPPED:
                        break
        except _BROKEN as error:
            if not heard:
                raise self._unanswered(error) from None
            self._doubt_status()
        except A2AError as error:
            if not heard:
                wrong_input = isinstance(error, InvalidParamsError | ContentTypeNotSupportedError)
                reason = "INVALID_INPUT" if wrong_input else "SKILL_ERROR"
                raise ReachError(reason, f"the agent answered with an error: {error}") from None
            self._doubt_status()
        if not (self._task_id or self._status.state in TERMINAL_TASK_STATES):
            raise self._lost("it sent no task")

    def _doubt_status(self) -> None:
        """A stream that broke may have left a question showing that has been answered."""
        if self._status.state not in TERMINAL_TASK_STATES:
            self._status = types.TaskStatus(state=TaskState.TASK_STATE_WORKING)

    async def _take(self, response: types.StreamResponse) -> None:
        if response.HasField("message"):
            completed = TaskState.TASK_STATE_COMPLETED
            self._status = types.TaskStatus(state=completed, message=response.message)
        elif response.HasField("task"):
            await self._take_task(response.task)
        elif response.HasField("status_update"):
            update = response.status_update
            self._task_id, self._context_id = update.task_id, update.context_id
            self._take_status(update.status)
        elif response.HasField("artifact_update"):
            await self._results.update(response.artifact_update)

    async def _take_task(self, task: types.Task) -> None:
        self._task_id, self._context_id = task.id, task.context_id
        self._take_status(task.status)
        await self._results.replace(task.artifacts)

    def _take_status(self, status: types.TaskStatus) -> None:
        changed, self._status = status != self._status, status
        if changed and status.state not in _STOPPED and (said := self._said()):
            self._ctx.progress(0, said)

    async def _poll(self) -> None:
        """For an agent that does not stream, and after a stream that broke."""
        patiently = AsyncRetrying(
            retry=retry_if_exception_type(_BROKEN),
            wait=wait_exponential(multiplier=FIRST_POLL_S),
            stop=stop_after_delay(RECONNECT_PATIENCE_S),
            reraise=True,
        )
        request, pause_s = types.GetTaskRequest(id=self._task_id, history_length=0), FIRST_POLL_S
        while self._status.state not in _STOPPED:
            await asyncio.sleep(pause_s := min(pause_s * 1.5, SLOWEST_POLL_S))
            try:
                task: types.Task = await patiently(self._client.get_task, request)
            except (A2AError, *_BROKEN) as error:
                raise self._lost(_cause(error)) from None
            await self._take_task(task)

    async def _cancel_if_unfinished(self) -> None:
        if self._task_id and self._status.state not in TERMINAL_TASK_STATES:
            with suppress(A2AError, TimeoutError, *_BROKEN):
                async with asyncio.timeout(CANCEL_TIMEOUT_S):
                    await self._client.cancel_task(types.CancelTaskRequest(id=self._task_id))

    async def _files(self) -> list[Part]:
        files = self._ctx.files
        if sum(file.size for file in files.values()) > MAX_PAYLOAD_BYTES:
            limit = f"{MAX_PAYLOAD_BYTES:,} bytes in all"
            raise ReachError("TOO_LARGE", f"files travel inside an A2A message, up to {limit}")
        return [
            Part(
                raw=await asyncio.to_thread((await self._ctx.download(name)).read_bytes),
                filename=name,
                media_type=mimetypes.guess_type(name)[0] or "application/octet-stream",
            )
            for name in files
        ]

    def _said(self) -> str:
        return "\n".join(texts_of(self._status.message.parts))

    def _question(self) -> str:
        lines = [self._said(), *map(jsontext.dumps, values_of(self._status.message.parts))]
        return "\n".join(lines).strip()[: MAX_QUESTION_BYTES // 4] or "The agent needs more input."

    def _unanswered(self, error: Exception) -> ReachError:
        cause = error.__cause__
        if not self._task_id:
            if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
                message = f"the agent cannot be reached ({_cause(error)}); nothing was sent"
                return ReachError("UNAVAILABLE", message, retryable=True)
            if isinstance(cause, httpx2.HTTPStatusError) and cause.response.is_client_error:
                return ReachError("SKILL_ERROR", f"the agent refused the call ({_cause(error)})")
        return self._lost(_cause(error))

    def _lost(self, why: str) -> ReachError:
        message = f"the agent was lost during the call ({why})"
        details = {"a2a_task_id": self._task_id} if self._task_id else {}
        if self._repeatable:
            return ReachError("AGENT_LOST", message, details=details, retryable=True)
        advice = "The write may or may not have happened, so it was not repeated"
        return ReachError("OUTCOME_UNKNOWN", f"{message}. {advice}", details=details)


def _part(value: Any) -> Part:
    if not fits_data_part(value):
        problem = f"an integer past 2^53 or over {MAX_DEPTH} levels of nesting"
        raise ReachError("INVALID_INPUT", f"A2A's data cannot carry {problem}; send it as text")
    return part_of(value)


def _cause(error: Exception) -> str:
    """Not the error's text, which holds the URL and so may hold a key."""
    cause = error.__cause__ or error
    if isinstance(cause, httpx2.HTTPStatusError):
        return f"HTTP {cause.response.status_code}"
    return type(cause).__name__
