"""A task's status and the events that it goes through."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, ClassVar

import msgspec

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import CallError, ReachError


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    WAITING_APPROVAL = "waiting_approval"
    WAITING_INPUT = "waiting_input"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)


STATUSES = {executor_pb2.TaskState.Value(f"TASK_STATE_{each.name}"): each for each in Status}


class Turn(msgspec.Struct, frozen=True):
    """An earlier call of a conversation."""

    task_id: str
    payload: Any
    output: Any


class Question(msgspec.Struct, frozen=True):
    """What a handler has asked. `schema` is the answer's JSON Schema, or None for anything."""

    question_id: str
    text: str
    schema: Any
    asked_by: str
    expires_at_ms: int


def parse_questions(questions: Iterable[executor_pb2.Question]) -> tuple[Question, ...]:
    return tuple(
        Question(
            each.question_id,
            each.text,
            jsontext.loads(each.schema_json or "null"),
            each.asked_by,
            each.expires_at_ms,
        )
        for each in questions
    )


class Event(msgspec.Struct, frozen=True):
    """`sequence` counts a task's events from 1. A kind newer than this SDK is a bare Event."""

    kind: ClassVar[str] = "unknown"
    task_id: str
    sequence: int
    happened_at_ms: int


class StateChanged(Event, frozen=True):
    """The last event of every task is one of these, with its `output` or `error`."""

    kind: ClassVar[str] = "state"
    status: Status
    detail: str
    output: Any
    error: ReachError | None
    outcome_unknown: bool
    approvals: tuple[executor_pb2.Approval, ...]
    questions: tuple[Question, ...]


class AttemptStarted(Event, frozen=True):
    """The task is now running. Discard the chunks of earlier attempts."""

    kind: ClassVar[str] = "attempt"
    attempt: int
    agent_id: str
    version: str


class Progress(Event, frozen=True):
    kind: ClassVar[str] = "progress"
    fraction: float
    message: str


class Chunk(Event, frozen=True):
    kind: ClassVar[str] = "chunk"
    text: str


class Retracted(Event, frozen=True):
    """Discard the newest `chunks` chunks: they came from a child that started over or failed."""

    kind: ClassVar[str] = "retracted"
    chunks: int


def parse_event(task_id: str, event: executor_pb2.Event) -> Event:
    head = (task_id, event.sequence, event.happened_at_ms)
    match event.WhichOneof("body"):
        case "chunk":
            return Chunk(*head, event.chunk)
        case "retracted":
            return Retracted(*head, event.retracted)
        case "progress":
            return Progress(*head, event.progress.fraction, event.progress.message)
        case "attempt":
            started = event.attempt
            return AttemptStarted(*head, started.attempt, started.agent_id, started.version)
        case "state":
            state = event.state
            return StateChanged(
                *head,
                STATUSES[state.state],
                state.detail,
                jsontext.loads(state.output_json or "null", "output"),
                CallError.from_proto(state.error) if state.HasField("error") else None,
                state.outcome_unknown,
                tuple(state.approvals),
                parse_questions(state.questions),
            )
    return Event(*head)
