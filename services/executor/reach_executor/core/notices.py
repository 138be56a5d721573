"""The tasks that the mesh itself submits, to tell an agent about another task."""

from agentreach.wire import jsontext
from reach_executor.core.admission import span_of
from reach_executor.core.task import Request, Task, Wait
from reach_model.identity import Caller

MESH = Caller("reach-executor", "tool", ("orchestrator",))
SCHEDULER_SKILL = "scheduler.notify"
APPROVAL_SKILL = "approval.notify"
PATIENCE_MS = 24 * 3600 * 1000


def of_failure(failed: Task, task_id: str, now_us: int) -> Task:
    """Leaves the payload out: the scheduler may not be among those who can see the task."""
    assert failed.failure is not None
    payload = {
        "task_id": failed.id,
        "trace_id": failed.request.trace_id,
        "skill": failed.skill,
        "caller": failed.request.caller.subject,
        "rule": failed.rule,
        "agent_id": failed.attempt.worker[0] if failed.attempt else None,
        "reason": failed.failure.reason,
        "message": failed.failure.message,
        "outcome_unknown": failed.outcome_unknown,
    }
    return _notice(SCHEDULER_SKILL, payload, failed, task_id, now_us)


def of_approval(waiting: Task, wait: Wait, task_id: str, now_us: int) -> Task:
    payload = {
        "task_id": wait.task_id,
        "trace_id": waiting.request.trace_id,
        "skill": wait.skill,
        "caller": wait.caller,
        "origin": wait.origin,
        "policy": wait.policy or None,
        "reason": wait.reason,
        "payload_sha256": wait.payload_sha256,
        "expires_at_ms": wait.expires_at_ms,
    }
    return _notice(APPROVAL_SKILL, payload, waiting, task_id, now_us)


def _notice(skill: str, payload: object, about: Task, task_id: str, now_us: int) -> Task:
    request = Request(
        requested=skill,
        caller=MESH,
        context_json="",
        version="",
        reason=f"about task {about.id}",
        read_only=False,
        key=None,
        trace_id=about.request.trace_id,
        parent_span_id=span_of(about.id, 0),
        created_at_us=now_us,
        patient=True,
        sampled=about.request.sampled,
    )
    return Task(task_id, request, jsontext.dumps(payload), now_us // 1000 + PATIENCE_MS, skill)
