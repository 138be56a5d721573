"""Tasks, events and attempts in their wire form."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict

from agentreach.v1 import common_pb2, executor_pb2
from reach_executor.core import files
from reach_executor.core.admission import parent_proof, span_of
from reach_executor.core.chain_state import Ending
from reach_executor.core.task import (
    AnyEvent,
    AttemptStarted,
    Chunk,
    Failure,
    Progressed,
    Retracted,
    Task,
    Wait,
)
from reach_model.outputs import shortened

# Field values that a message's constructor or `add` takes. Passing them on in this form builds
# each message once, in place, and leaves out empty fields, which cost as much as full ones.
Fields = dict[str, Any]


def task_fields(task: Task, *, whole: bool = False) -> Fields:
    request = task.request
    fields: Fields = {
        "task_id": task.id,
        "state": task.state,
        "skill": task.skill,
        "match": task.match,
        "caller": request.caller.subject,
        "trace_id": request.trace_id,
        "created_at_ms": request.created_at_us // 1000,
        "ended_at_ms": task.ended_at_us // 1000,
        "last_sequence": task.sequence,
    }
    if task.output_json:
        fields["output_json"] = task.output_json
    if attempt := task.attempt:
        fields["attempt"], fields["agent_id"] = attempt.number, attempt.worker[0]
        if attempt.handling and not whole:
            fields |= _cut(task.output_json, attempt.handling.max_output_len)
    if request.requested != task.skill:
        fields["requested_skill"] = request.requested
    if request.origin:
        fields["parent_task_id"] = request.origin.parent_id
    if task.failure and task.ended_at_us:
        fields["error"], fields["outcome_unknown"] = error(task.failure), task.outcome_unknown
        fields |= _ending_fields(task.ending, task.part.rollback_id if task.part else "")
    if task.progress:
        fields["progress"] = {"fraction": task.progress[0], "message": task.progress[1]}
    if task.files or task.attachments:
        fields["input_files"] = [files.message(file, task.id) for file in task.files]
        fields["files"] = [files.message(file, task.id) for file in task.attachments]
    if task.waits:
        fields |= _waits_fields(task.waits)
    if request.session_id:
        fields["session_id"] = request.session_id
    return fields


def _ending_fields(ending: Ending | None, rollback_id: str) -> Fields:
    return {"partial_json": ending and ending.partial_json, "rollback_task_id": rollback_id}


def _cut(output_json: str, limit: int) -> Fields:
    if not 0 < limit < len(output_json):
        return {}
    return {"output_json": shortened(output_json, limit), "output_truncated": True}


def task_message(task: Task, *, whole: bool = False) -> executor_pb2.Task:
    return executor_pb2.Task(**task_fields(task, whole=whole))


def dispatch_fields(task: Task, payload_json: str, now_ms: int) -> Fields:
    request, attempt = task.request, task.attempt
    assert attempt is not None
    deadline_ms = min(task.deadline_ms, attempt.deadline_ms or task.deadline_ms)
    flags = "01" if request.sampled else "00"
    fields: Fields = {
        "task_id": task.id,
        "attempt": attempt.number,
        "skill": task.skill,
        "payload_json": payload_json,
        "caller": request.caller.subject,
        "caller_kind": request.caller.kind,
        "traceparent": f"00-{request.trace_id}-{span_of(task.id, attempt.number)}-{flags}",
        "timeout_ms": max(1, deadline_ms - (task.paused_at_ms or now_ms)),
        "dispatch_token": parent_proof(task.id, attempt.secret),
    }
    if request.context_json:
        fields["context_json"] = request.context_json
    if request.origin:
        fields["origin"] = request.origin.caller.subject
    if task.checkpoint_json:
        fields["checkpoint_json"] = task.checkpoint_json
    if request.session_id:
        fields["session_id"] = request.session_id
        fields["history"] = [asdict(turn) for turn in task.history]
    if task.files or task.attachments:
        fields["files"] = [files.message(file, task.id) for file in task.files]
        fields["attachments"] = [files.message(file, task.id) for file in task.attachments]
    if attempt.version:
        fields["version"] = attempt.version
    return fields


def error(failure: Failure) -> common_pb2.Error:
    return common_pb2.Error(
        reason=failure.reason,
        message=failure.message,
        details=failure.details,
        retryable=failure.retryable,
        retry_after_ms=failure.retry_after_ms,
    )


def approval(wait: Wait) -> executor_pb2.Approval:
    return executor_pb2.Approval(
        task_id=wait.task_id,
        skill=wait.skill,
        caller=wait.caller,
        origin=wait.origin,
        policy=wait.policy,
        payload_sha256=wait.payload_sha256,
        expires_at_ms=wait.expires_at_ms,
        reason=wait.reason,
    )


def _waits_fields(waits: tuple[Wait, ...]) -> Fields:
    questions = [
        executor_pb2.Question(
            text=wait.question.text,
            schema_json=wait.question.schema_json,
            question_id=wait.task_id,
            asked_by=wait.caller,
            expires_at_ms=wait.expires_at_ms,
        )
        for wait in waits
        if wait.question
    ]
    approvals = [approval(wait) for wait in waits if not wait.question]
    return {"approvals": approvals, "questions": questions}


def events_page(
    events: Iterable[AnyEvent], *, finished: bool, max_output_len: int = 0
) -> executor_pb2.ReadEventsResponse:
    page = executor_pb2.ReadEventsResponse(finished=finished)
    add = page.events.add
    for event in events:
        if isinstance(event, Chunk):
            add(sequence=event.sequence, happened_at_ms=event.at_ms, chunk=event.text)
            continue
        body: Fields
        if isinstance(event, Progressed):
            body = {"progress": {"fraction": event.fraction, "message": event.message}}
        elif isinstance(event, Retracted):
            body = {"retracted": event.chunks}
        elif isinstance(event, AttemptStarted):
            started = {"attempt": event.attempt, "agent_id": event.agent_id}
            body = {"attempt": started | {"version": event.version}}
        else:
            changed = {
                "state": event.state,
                "detail": event.detail,
                "output_json": event.output_json,
                "error": event.failure and error(event.failure),
                "outcome_unknown": event.outcome_unknown,
                **_waits_fields(event.waits),
                **_ending_fields(event.ending, event.rollback_id),
                **_cut(event.output_json, max_output_len),
            }
            body = {"state": changed}
        add(sequence=event.sequence, happened_at_ms=event.at_ms, **body)
    return page
