"""Which approval a call still needs, and who may give it."""

import hashlib
from collections.abc import Sequence

from agentreach.wire.errors import ReachError
from reach_executor.core import inputs
from reach_executor.core.task import Task, Wait
from reach_model.decision import Grant
from reach_model.identity import Caller


def involves_people(grants: Sequence[Grant]) -> bool:
    for grant in grants:  # noqa: SIM110 - a generator costs more than the test, on every call
        if grant.approval_policy or grant.terms.require_permission:
            return True
    return False


def needed(task: Task, grant: Grant, now_ms: int) -> inputs.NeedsPerson | None:
    """An approver's consent under a policy also counts as the skill's confirmation."""
    policy = grant.approval_policy
    if not policy and not grant.terms.require_permission:
        return None
    digest = hashlib.sha256(grant.payload_json.encode()).hexdigest()
    if any(given == digest and policy in (name, "") for name, given in task.approved):
        return None
    wait = Wait(
        task.id,
        task.skill,
        task.request.caller.subject,
        task.origin_caller.subject,
        policy,
        digest,
        now_ms + grant.approval_timeout_ms,
        task.request.reason,
    )
    return inputs.NeedsPerson(wait, grant.payload_json)


def objection(task: Task, wait: Wait, person: Caller) -> str | None:
    """Why this caller may not decide, or None. `task` is the one that waits or one above it."""
    if person.kind != "human":
        return "only a person can approve or reject; this token is not of kind human"
    involved = person.subject in (wait.caller, wait.origin)
    is_approver = person.has_role("approver", "admin")
    if not wait.policy:
        started_it = person.subject == wait.origin and task.origin_caller.kind == "human"
        if is_approver or started_it:
            return None
        return "only the person who started the call, or an approver, can confirm it"
    if involved:
        return f"policy {wait.policy!r} needs an approver other than the caller and the origin"
    return None if is_approver else f"policy {wait.policy!r} needs the role approver"


def may_see(task: Task, wait: Wait, person: Caller) -> bool:
    return (
        person.has_role("approver")
        or person.may_see_call(wait.caller, wait.skill)
        or objection(task, wait, person) is None
    )


def find_wait(task: Task, payload_sha256: str) -> Wait:
    """The approval that a decision on this task is about."""
    own = task.own_wait
    waits = [wait for wait in ([own] if own else task.waits) if not wait.question]
    if payload_sha256:
        waits = [wait for wait in waits if wait.payload_sha256 == payload_sha256]
    if not waits:
        which = " of that payload" if payload_sha256 else ""
        raise ReachError("NOT_WAITING", f"task {task.id} is not waiting for approval{which}")
    if len(waits) > 1:
        ids = ", ".join(wait.task_id for wait in waits[:10])
        raise ReachError("INVALID_ARGUMENT", f"several tasks below it wait; name one of {ids}")
    return waits[0]
