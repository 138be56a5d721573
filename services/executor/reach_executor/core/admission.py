"""Checks a request and makes its task, before any rule is consulted."""

import hashlib
import hmac
import re
from collections.abc import Callable

import jwt
import msgspec

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext, limits
from agentreach.wire.errors import ReachError
from reach_executor.core import files
from reach_executor.core.task import Origin, Request, Task
from reach_model.context import is_read_only
from reach_model.decision import Call
from reach_model.identity import Caller

KEY_LIFETIME_MS = 24 * 3600 * 1000  # counted from the task's end
MAX_NAME_CHARS = 256
_TRACEPARENT = re.compile(
    r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})"
)


def new_task(
    submit: executor_pb2.SubmitRequest,
    caller: Caller,
    parent: Task | None,
    task_id: str,
    now_us: int,
    sampler: Callable[[str], bool] | None = None,
) -> Task:
    """`parent` has passed `check_parent`. A root task's id is its trace id, unless it joins one."""
    skill, payload, context = submit.skill, submit.payload_json or "{}", submit.context_json
    version, key, timeout_ms = submit.version, submit.idempotency_key, submit.timeout_ms
    session_id = submit.session_id
    if not 0 < len(skill) <= MAX_NAME_CHARS or len(version) > MAX_NAME_CHARS:
        message = f"a call needs a skill; it and the version take up to {MAX_NAME_CHARS} characters"
        raise ReachError("INVALID_ARGUMENT", message)
    if len(key) > limits.MAX_KEY_CHARS or len(session_id) > limits.MAX_KEY_CHARS:
        message = f"a key or session_id takes up to {limits.MAX_KEY_CHARS} characters"
        raise ReachError("TOO_LARGE", message)
    if timeout_ms > limits.MAX_TIMEOUT_MS:
        raise ReachError("TOO_LARGE", f"timeout_ms is over {limits.MAX_TIMEOUT_MS:,} (30 days)")
    limits.check_size("payload", payload, limits.MAX_PAYLOAD_BYTES)
    jsontext.check(payload, "payload")
    read_only = bool(context) and is_read_only(context)
    stored_key = f"{caller.subject}\n{key}".encode() if key else None
    now_ms = now_us // 1000
    deadline_ms = now_ms + (timeout_ms or limits.DEFAULT_TIMEOUT_MS)
    trace_id, span_id, origin = task_id, "", None
    if (traceparent := submit.traceparent) and (found := _TRACEPARENT.match(traceparent)):
        trace_id, span_id, sampled = found[1], found[2], bool(int(found[3], 16) & 1)
    else:
        sampled = sampler is None or sampler(trace_id)
    if parent is not None:
        assert parent.attempt is not None
        origin = origin_below(parent)
        read_only |= parent.request.read_only or parent.attempt.read_only
        inherited_ms = now_ms + parent.deadline_ms - (parent.paused_at_ms or now_ms)
        deadline_ms = min(deadline_ms, inherited_ms) if timeout_ms else inherited_ms
        stored_key = stored_key or _nested_key(parent.id, submit, payload)
        if trace_id != parent.request.trace_id:
            trace_id, span_id = parent.request.trace_id, span_of(parent.id, parent.attempt.number)
        sampled = parent.request.sampled
    reason = submit.reason[: limits.MAX_TEXT_CHARS]
    request = Request(
        skill,
        caller,
        context,
        version,
        reason,
        read_only,
        stored_key,
        trace_id,
        span_id,
        now_us,
        origin,
        False,
        session_id,
        sampled,
    )
    return Task(task_id, request, payload, deadline_ms, skill)


def unchecked_task(
    submit: executor_pb2.SubmitRequest, caller: Caller, task_id: str, now_us: int
) -> Task:
    """Enough of a task to record the refusal of a request that `new_task` rejects."""
    skill = submit.skill[:MAX_NAME_CHARS]
    return Task(
        task_id, Request(skill, caller, "", "", "", False, None, task_id, "", now_us), "", 0, skill
    )


def to_call(task: Task) -> Call:
    request = task.request
    return Call(
        caller=request.caller,
        origin=task.origin_caller,
        context_json=request.context_json,
        payload_json=task.payload_json,
        version=request.version,
        read_only=request.read_only,
        roll=int(task.id[-6:], 16) / 0x1000000,
        made_at_ms=request.created_at_us // 1000,
    )


def span_of(task_id: str, attempt: int) -> str:
    """The W3C span id of an attempt; attempt 0 is the task itself."""
    return f"{task_id[-12:]}{attempt & 0xFFFF:04x}"


def parent_proof(task_id: str, secret: str) -> str:
    return f"{task_id}:{secret}"


def read_parent_token(token: str) -> tuple[str, str]:
    """Returns the task id and the attempt's secret, which `check_parent` then compares."""
    if "." in token:
        try:
            token = str(jwt.decode(token, options={"verify_signature": False}).get("jti"))
        except jwt.PyJWTError:
            raise ReachError("INVALID_ARGUMENT", "parent_token is not a dispatch token") from None
    task_id, _, secret = token.partition(":")
    return task_id, secret


def check_parent(parent: Task | None, secret: str, caller: Caller) -> Task:
    attempt = parent.running_attempt if parent else None
    if not (parent and attempt and hmac.compare_digest(attempt.secret.encode(), secret.encode())):
        raise ReachError("STALE_ATTEMPT", "the attempt that made this call has ended")
    if attempt.worker[0] != caller.subject:
        raise ReachError("PERMISSION_DENIED", "that dispatch token was given to another agent")
    return parent


def check_iterations(parent: Task) -> None:
    if parent.calls_made >= (limit := parent.handling.max_iterations):
        message = f"one run of {parent.skill!r} may make {limit} calls (max_iterations)"
        raise ReachError("TOO_MANY_CALLS", message)


def check_same_request(known: Task, again: Task) -> None:
    """For two tasks with one key."""
    for what, first, second in (
        ("skill", known.request.requested, again.request.requested),
        ("session_id", known.request.session_id, again.request.session_id),
        ("set of files", files.contents(known.files), files.contents(again.files)),
        ("version", known.request.version, again.request.version),
        ("payload", canonical(known.payload_json), canonical(again.payload_json)),
        ("context", canonical(known.request.context_json), canonical(again.request.context_json)),
    ):
        if first != second:
            message = f"this idempotency key was used with another {what}, by task {known.id}"
            raise ReachError("IDEMPOTENCY_CONFLICT", message)


def key_has_lapsed(known: Task, now_ms: int) -> bool:
    """A nested call's own key lasts as long as its task, because the parent may yet replay."""
    if not known.ended_at_us or (known.request.key or b"").startswith(b"\n"):
        return False
    return now_ms > known.ended_at_us // 1000 + KEY_LIFETIME_MS


def origin_below(parent: Task) -> Origin:
    above = parent.request.origin
    if above is None:
        return Origin(parent.id, parent.id, 1, parent.request.caller)
    if above.depth >= limits.MAX_CALL_DEPTH:
        raise ReachError("TOO_DEEP", f"calls nest at most {limits.MAX_CALL_DEPTH} deep")
    return Origin(parent.id, above.root_id, above.depth + 1, above.caller)


def _nested_key(parent_id: str, submit: executor_pb2.SubmitRequest, payload: str) -> bytes:
    """Belongs to the parent task and no caller, because a replay may run on another agent."""
    names = (submit.skill, submit.version, files.contents(submit.files), submit.session_id)
    parts = (*names, canonical(payload), canonical(submit.context_json))
    digest = hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]
    return f"\n{parent_id}/{digest}/{submit.occurrence}".encode()


def canonical(json_text: str) -> bytes:
    return msgspec.json.encode(jsontext.loads(json_text or "{}"), order="sorted")
