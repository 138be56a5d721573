"""A task's status and the events that it goes through."""

from enum import StrEnum
from typing import Any, ClassVar

import msgspec

from agent_reach_sdk._commands import CallError
from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError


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


def parse_event(task_id: str, event: executor_pb2.Event) -> Event:
    head = (task_id, event.sequence, event.happened_at_ms)
    match event.WhichOneof("body"):
        case "chunk":
            return Chunk(*head, event.chunk)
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
            )
    return Event(*head)
