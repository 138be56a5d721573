"""Builds commands, refusing a bad value before it can join a shared batch, and reads replies."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

from agent_reach_sdk import _tracing
from agentreach.v1 import executor_pb2
from agentreach.v1.executor_pb2 import Command, Reply
from agentreach.wire import jsontext, limits
from agentreach.wire.errors import CallError, ReachError
from agentreach.wire.ids import new_id

DEFAULT_SYNC_WAIT_MS = 5_000

Context = Mapping[str, Any] | None

_next_id = itertools.count(1).__next__


def submit(
    skill: str,
    payload: object,
    context: Context,
    timeout_ms: int | None,
    idempotency_key: str | None,
    reason: str | None,
    version: str | None,
    sync_wait_ms: int,
    traceparent: str | None = None,
    parent_token: str | None = None,
    session_id: str | None = None,
) -> tuple[Command, int]:
    """Returns the command and its rough size."""
    text = "{}" if payload is None else jsontext.dumps(payload, "payload")
    limits.check_size("payload", text, limits.MAX_PAYLOAD_BYTES)
    size = len(text)
    # Assignments cost half of what keyword arguments do.
    command = Command()
    command.id = _next_id()
    request = command.submit
    try:
        request.skill = _short("skill", skill)
        request.payload_json = text
        if sync_wait_ms > limits.MAX_SYNC_WAIT_MS:
            sync_wait_ms = limits.MAX_SYNC_WAIT_MS
        request.wait_ms = int(sync_wait_ms)
        if idempotency_key is not None:
            request.idempotency_key = _short("idempotency_key", idempotency_key)
        elif parent_token is None:
            request.idempotency_key = new_id()
        if parent_token is not None:
            request.parent_token = parent_token
        if context:
            request.context_json = text = context_text(context)
            size += len(text)
        if timeout_ms is not None:
            if not 1 <= timeout_ms <= limits.MAX_TIMEOUT_MS:
                raise ValueError(f"timeout_ms must be from 1 to {limits.MAX_TIMEOUT_MS:,}")
            request.timeout_ms = int(timeout_ms)
        if reason:
            request.reason = brief(reason)
        if version:
            request.version = _short("version", version)
        if session_id is not None:
            request.session_id = _short("session_id", session_id)
        if not traceparent and _tracing.API in sys.modules:
            traceparent = _tracing.current_traceparent()
        if traceparent:
            request.traceparent = _short("traceparent", traceparent)
    except (TypeError, ValueError) as error:
        raise ReachError("INVALID_ARGUMENT", f"cannot make this call: {error}") from None
    return command, size


def question(
    text: str, schema_json: str, timeout_ms: int | None, parent_token: str
) -> tuple[Command, int]:
    command, _ = submit("-", None, None, timeout_ms, None, None, None, 0, None, parent_token)
    request = command.submit
    request.skill = request.payload_json = ""
    try:
        request.question.text, request.question.schema_json = text, schema_json
    except TypeError, ValueError:
        raise ReachError("INVALID_ARGUMENT", f"a question is text, not {text!r:.80}") from None
    limits.check_size("question", request.question.text, limits.MAX_QUESTION_BYTES)
    limits.check_size("question's schema", schema_json, limits.MAX_QUESTION_BYTES)
    return command, len(text) + len(schema_json)


def resume(task_id: str, timeout_ms: int | None, reason: str | None, sync_wait_ms: int) -> Command:
    command, _ = submit("-", None, None, timeout_ms, None, reason, None, sync_wait_ms)
    command.submit.skill, command.submit.resume_task_id = "", checked_id(task_id)
    return command


def prepared(request: executor_pb2.SubmitRequest) -> Command:
    request.wait_ms = DEFAULT_SYNC_WAIT_MS
    return Command(id=_next_id(), submit=request)


def get(task_id: str, wait_ms: int = 0, *, whole: bool = False) -> Command:
    request = executor_pb2.GetTaskRequest(
        task_id=checked_id(task_id), wait_ms=wait_ms, whole_output=whole
    )
    return Command(id=_next_id(), get=request)


def read(task_id: str, after: int, wait_ms: int) -> Command:
    if not (isinstance(after, int) and 0 <= after < 2**32):
        raise ReachError("INVALID_ARGUMENT", f"after={after!r} is not an event's sequence")
    request = executor_pb2.ReadEventsRequest(task_id=task_id, after_sequence=after, wait_ms=wait_ms)
    return Command(id=_next_id(), read=request)


def task_of(reply: Reply) -> executor_pb2.Task:
    if reply.HasField("error"):
        raise CallError.from_proto(reply.error)
    return reply.task


def context_text(context: Mapping[str, Any]) -> str:
    if not isinstance(context, Mapping):
        raise ReachError("INVALID_ARGUMENT", "the context must be a dict")
    text = jsontext.dumps(dict(context), "context")
    limits.check_size("context", text, limits.MAX_CONTEXT_BYTES)
    return text


def checked_id(task_id: str) -> str:
    if not (isinstance(task_id, str) and task_id.isascii() and 0 < len(task_id) <= 256):
        raise ReachError("INVALID_ARGUMENT", f"{task_id!r:.80} is not a task id")
    return task_id


def brief(text: object) -> str:
    """Any value as text that a proto field takes, cut to the limit for messages."""
    return str(text)[: limits.MAX_TEXT_CHARS].encode(errors="replace").decode()


def _short(name: str, text: str) -> str:
    if not (isinstance(text, str) and 0 < len(text) <= limits.MAX_KEY_CHARS):
        raise ValueError(f"{name} must be text of 1 to {limits.MAX_KEY_CHARS} characters")
    return text
