"""The two requests that name no skill: a chain given inline, and the resumption of one."""

import hashlib

from agentreach.v1 import common_pb2, executor_pb2, router_pb2
from agentreach.wire.errors import ReachError
from reach_executor.core.admission import span_of
from reach_executor.core.chain_state import ROLLBACK_FLOW
from reach_executor.core.task import SUCCEEDED, Task
from reach_model import documents
from reach_model.chain import Chain, chain_provider
from reach_model.identity import Caller
from reach_model.plan import Plan
from reach_model.versions import in_range

INLINE_SKILL = "reach.chain"  # what lists and audit records show


def read_inline(request: executor_pb2.SubmitRequest) -> Chain:
    if request.skill or request.version or request.session_id or request.HasField("question"):
        message = "chain_json goes with no skill, version, session_id or question"
        raise ReachError("INVALID_ARGUMENT", message)
    chain = documents.parse_inline_chain(request.chain_json, INLINE_SKILL)
    if stated := chain.model_fields_set & {"policy", "allowed_callers", "offers", "compensate"}:
        message = f"only an applied chain can have `{min(stated)}`"
        raise ReachError("INVALID_DOCUMENT", message)
    return chain


def as_inline_call(request: executor_pb2.SubmitRequest) -> executor_pb2.SubmitRequest:
    """Its version is its digest, so that a key cannot be used again with another chain."""
    call = executor_pb2.SubmitRequest()
    call.CopyFrom(request)
    call.skill = INLINE_SKILL
    call.version = f"0.0.0-c{hashlib.sha256(request.chain_json.encode()).hexdigest()[:32]}"
    return call


def inline_plan(declared: common_pb2.Skill, version: str) -> Plan:
    """Open to everyone, and still subject to the input's schema and to read_only mode."""
    plan = router_pb2.Plan(
        requested=INLINE_SKILL,
        skill=INLINE_SKILL,
        match=router_pb2.NAME_MATCH_EXACT,
        skills=[declared],
        providers=[router_pb2.Provider(agent=chain_provider(INLINE_SKILL))],
    )
    skill = plan.skills[0]
    skill.name, skill.version = INLINE_SKILL, version
    skill.allowed_callers.callers.append("*")
    return Plan(plan)


def declaration(plan: Plan, version: str) -> common_pb2.Skill | None:
    """The newest in the range."""
    return next((each.skill for each in plan.offers if in_range(each.version, version)), None)


def check_resumable(task: Task, caller: Caller) -> None:
    part = task.part
    if task.request.caller.subject != caller.subject:
        message = f"only its caller, {task.request.caller.subject!r}, can resume task {task.id}"
        raise ReachError("PERMISSION_DENIED", message)
    if part is None or part.flow_json in ("", ROLLBACK_FLOW):
        why = "it is not a chain that started"
    elif part.step:
        why = "it is a step; resume the chain around it"
    elif not task.ended_at_us or task.phase == SUCCEEDED:
        why = "it succeeded" if task.ended_at_us else "it has not ended"
    else:
        return
    raise ReachError("NOT_RESUMABLE", f"task {task.id} cannot be resumed: {why}")


def as_resuming_call(
    request: executor_pb2.SubmitRequest, ended: Task
) -> executor_pb2.SubmitRequest:
    first = ended.request
    return executor_pb2.SubmitRequest(
        skill=ended.skill,
        version=first.version,
        payload_json=ended.payload_json,
        context_json=first.context_json,
        timeout_ms=request.timeout_ms,
        wait_ms=request.wait_ms,
        reason=request.reason or f"resumes task {ended.id}",
        traceparent=f"00-{first.trace_id}-{span_of(ended.id, 0)}-0{first.sampled:d}",
    )


def declaration_of_inline(ended: Task) -> common_pb2.Skill:
    assert ended.attempt is not None
    assert ended.part is not None
    return common_pb2.Skill(
        scope=common_pb2.SCOPE_READ_ONLY if ended.attempt.read_only else common_pb2.SCOPE_WRITE,
        output_schema_json=ended.attempt.output_schema_json,
        chain_json=ended.part.flow_json,
    )
