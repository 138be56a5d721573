"""The audit records that the executor writes."""

from agentreach.v1 import audit_pb2
from agentreach.wire.limits import KIB
from reach_executor.core.task import STATE_NAMES, Attempt, Failure, File, Task, Wait

# A refused caller must not be able to fill the audit store faster than an allowed one.
MAX_REFUSED_INPUT_CHARS = 64 * KIB


def _about(task: Task, kind: str, outcome: str, now_us: int) -> audit_pb2.Record:
    request = task.request
    record = audit_pb2.Record(
        kind=kind,
        outcome=outcome,
        happened_at_ms=now_us // 1000,
        caller=request.caller.subject,
        skill=task.skill,
        rule=task.rule,
        task_id=task.id,
        trace_id=request.trace_id,
    )
    # Setting a field costs as much when it is empty, and these usually are.
    if task.policy:
        record.policy = task.policy
    if request.requested != task.skill:
        record.requested_skill = request.requested
    if request.origin:
        record.origin = request.origin.caller.subject
        record.parent_task_id = request.origin.parent_id
    if request.reason:
        record.reason = request.reason
    if task.secret_fields:
        record.secret_fields.extend(task.secret_fields)
    return record


def _add_failure(record: audit_pb2.Record, failure: Failure) -> None:
    record.error_reason = failure.reason
    record.detail = failure.message


def call(task: Task) -> audit_pb2.Record:
    record = _about(task, "call", STATE_NAMES[task.state], task.ended_at_us)
    record.input_json = task.payload_json
    record.duration_ms = (task.ended_at_us - task.request.created_at_us) / 1000
    if task.request.context_json:
        record.context_json = task.request.context_json
    if task.attempt:
        record.agent_id = task.attempt.worker[0]
        record.attempt = task.attempt.number
    if task.failure:
        _add_failure(record, task.failure)
        record.outcome_unknown = task.outcome_unknown
    else:
        record.output_json = task.output_json
    return record


def refusal(task: Task, failure: Failure) -> audit_pb2.Record:
    """`task` was never stored."""
    record = _about(task, "refusal", "refused", task.request.created_at_us)
    record.ClearField("task_id")
    record.context_json = task.request.context_json
    # Without a skill that the caller could find, nothing says which fields are secret.
    if task.match and len(task.payload_json) <= MAX_REFUSED_INPUT_CHARS:
        record.input_json = task.payload_json
    _add_failure(record, failure)
    return record


def attempt_given_up(
    task: Task, attempt: Attempt, outcome: str, failure: Failure, now_us: int
) -> audit_pb2.Record:
    record = _about(task, "attempt", outcome, now_us)
    record.agent_id = attempt.worker[0]
    record.attempt = attempt.number
    record.duration_ms = now_us / 1000 - attempt.started_at_ms
    _add_failure(record, failure)
    # The message may quote a secret, which is found by its place in the input.
    if len(task.payload_json) <= MAX_REFUSED_INPUT_CHARS:
        record.input_json = task.payload_json
    return record


def late_result(
    task: Task, agent_id: str, attempt: int, result: str | Failure, now_us: int
) -> audit_pb2.Record:
    failed = isinstance(result, Failure)
    record = _about(task, "late_result", "failed" if failed else "succeeded", now_us)
    record.agent_id = agent_id
    record.attempt = attempt
    if isinstance(result, Failure):
        _add_failure(record, result)
        record.input_json = task.payload_json
    else:
        record.output_json = result
    return record


def approval(
    task: Task, wait: Wait, outcome: str, now_us: int, approver: str = "", reason: str = ""
) -> audit_pb2.Record:
    record = _about(task, "approval", outcome, now_us)
    record.policy = wait.policy
    record.detail = f"payload sha256 {wait.payload_sha256}"
    if approver:
        record.caller, record.origin, record.reason = approver, wait.origin, reason
    return record


def file(task: Task | None, moved: File, outcome: str, by: str, now_us: int) -> audit_pb2.Record:
    """An upload belongs to no task."""
    if task is None:
        record = audit_pb2.Record(kind="file", outcome=outcome, happened_at_ms=now_us // 1000)
    else:
        record = _about(task, "file", outcome, now_us)
    record.caller = by
    record.detail = f"sha256 {moved.sha256}, {moved.size} bytes, named {moved.name!r}"
    return record
