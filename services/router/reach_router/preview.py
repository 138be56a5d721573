"""Answers a Preview with the executor's own decision code. Pure."""

from agentreach.v1 import router_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, check_size
from reach_model.context import is_read_only
from reach_model.decision import Call, explain
from reach_model.documents import roles_problem
from reach_model.fields import unknown
from reach_model.identity import KINDS, Caller
from reach_model.plan import Plan
from reach_model.skills import check_name
from reach_router.catalogue import Catalogue
from reach_router.planner import Planner


def acting_as(asker: Caller, source: str, kind: str = "", roles: tuple[str, ...] = ()) -> Caller:
    """The caller that a request is about. Only an admin may ask about another."""
    if not (kind or roles) and source in ("", asker.subject):
        return asker
    asker.require_role("ask what another caller may do", "admin")
    check_name("source", source)
    if kind and kind not in KINDS:
        raise ReachError("INVALID_ARGUMENT", unknown("kind", kind, KINDS))
    if problem := roles_problem(roles):
        raise ReachError("INVALID_ARGUMENT", problem)
    return Caller(source, kind or "agent", roles)


def call_of(request: router_pb2.PreviewRequest, asker: Caller, now_ms: int = 0) -> Call:
    caller = acting_as(asker, request.source, request.source_kind, tuple(request.source_roles))
    check_name("skill name", request.skill)
    check_size("payload", request.payload_json, MAX_PAYLOAD_BYTES)
    jsontext.check(request.payload_json or "{}", "payload")
    read_only = is_read_only(request.context_json or "{}")
    return Call(
        caller,
        caller,
        request.context_json,
        request.payload_json,
        request.version,
        read_only,
        made_at_ms=now_ms,
    )


def preview(
    catalogue: Catalogue, skill: str, call: Call, asker: Caller
) -> router_pb2.PreviewResponse:
    """Whoever operates a skill also learns what is hidden from the caller, and why."""
    plan = Planner(catalogue, call.caller).plan(skill)
    response = explain(Plan(plan), call)
    if not asker.owned:
        return response
    whole = Planner(catalogue, call.caller, asker).plan(plan.skill or skill)
    if not whole.skill or not asker.owns(whole.skill):
        return response
    if plan.skill:
        whole.requested, whole.match = plan.requested, plan.match
    truth = explain(Plan(whole), call)
    if truth.allowed != response.allowed:
        return response
    if not response.allowed:
        truth.refusal.CopyFrom(response.refusal)
    return truth
