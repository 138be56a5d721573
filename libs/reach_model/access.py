"""The two steps of authorization, for one offer: may the caller find it, and may it run?"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from reach_model.conditions import compile_condition
from reach_model.documents import Policy, Route
from reach_model.identity import Caller
from reach_model.patterns import matches_any
from reach_model.plan import Offer, Plan, has_labels
from reach_model.versions import in_range

ALLOWED_CALLERS = "allowed_callers"
_PRIVILEGED_ROLES = ("admin", "orchestrator")

Facts = dict[str, Any]


class Note(NamedTuple):
    """Why a route or policy did or did not apply."""

    rule: Route | Policy
    applied: bool
    why: str


class Finding(NamedTuple):
    # The deciding route's name, "allowed_callers" or a role.
    rule: str
    route: Route | None = None
    refusal: ReachError | None = None


class Permit(NamedTuple):
    # The deciding policy's name, "allowed_callers", a role or "read_only".
    policy: str
    approval: Policy | None = None
    refusal: ReachError | None = None


def facts_about(prefix: str, caller: Caller) -> Facts:
    return {
        f"{prefix}.id": caller.subject,
        f"{prefix}.kind": caller.kind,
        f"{prefix}.roles": list(caller.roles),
    }


def could_find(routes: Sequence[Route], skill: common_pb2.Skill, caller: Caller) -> bool:
    """Whether some call could pass the first step. If none could, the skill is private."""
    if not (routes or skill.local_to):  # Most skills; spare them the wording of a refusal.
        return bool(_standing(skill.allowed_callers.callers, caller))
    offer = Offer(skill)
    facts = facts_about("caller", caller) | offer.facts
    return find(routes, offer, caller, facts, []).refusal is None


def find(
    routes: Iterable[Route], offer: Offer, caller: Caller, facts: Facts, notes: list[Note]
) -> Finding:
    """`routes` are those for this caller and skill, in deciding order."""
    who, skill = caller.subject, offer.skill.name
    if (owner := offer.skill.local_to) and who != owner:
        cause = f"{skill!r} is a local tool, which only {owner!r} may call"
        return Finding(ALLOWED_CALLERS, refusal=_not_found(ALLOWED_CALLERS, cause))
    standing = _standing(offer.allowed_callers, caller)
    if offer.allowed_callers is not None and not standing:
        cause = (
            f"{who!r} is not among the allowed_callers of {skill!r}, which no route overrides; "
            "add it to that list (callable.json, for a hosted skill)"
        )
        return Finding(ALLOWED_CALLERS, refusal=_not_found(ALLOWED_CALLERS, cause))
    missed = None
    for route in routes:
        note = _consider(route, facts) if _covers(route, offer) else _elsewhere(route)
        notes.append(note)
        if note.applied and route.effect == "allow":
            return Finding(route.name, route)
        if note.applied:
            cause = (
                f"route {route.name!r} denies {skill!r} to {who!r} ({note.why}); "
                f"an allowing route with a priority above {route.priority} would allow it"
            )
            return Finding(route.name, route, _not_found(route.name, cause))
        if route.effect == "allow":
            missed = missed or note
    if standing:
        return Finding(standing)
    if missed:
        name = missed.rule.name
        cause = f"route {name!r} would let {who!r} call {skill!r}, but {missed.why}"
        return Finding(name, refusal=_not_found(name, cause))
    cause = f"no route lets {who!r} call {skill!r}; {_route_hint(who, skill)}"
    return Finding("", refusal=_not_found("", cause))


def find_unknown(plan: Plan, caller: Caller, facts: Facts, notes: list[Note]) -> Finding:
    """A private skill has the same plan as a name that nobody offers, and so the same refusal."""
    name, who = plan.requested, caller.subject
    offer = Offer(common_pb2.Skill(name=name))
    finding = find(plan.routes, offer, caller, facts | offer.facts, notes)
    reason, rule, details = "UNKNOWN_SKILL", "", {"step": "find"}
    listed = f"if the skill has allowed_callers (callable.json), that list must name {who!r}"
    if finding.refusal is None:
        message = f"no agent offers {name!r} to {who!r}"
    elif rule := finding.rule:
        reason, message, details = "ROUTE_DENIED", finding.refusal.message, finding.refusal.details
    else:
        message = (
            f"refused at the find step: {who!r} can find no skill {name!r}; either no agent "
            "offers it, or it is private"
        )
        listed += f"; if it has none, {_route_hint(who, name)}"
    if not _standing(None, caller):
        message += f"; {listed}"
    if plan.suggestions:
        message += f"; did you mean {' or '.join(map(repr, plan.suggestions))}?"
    elif finding.refusal is None:
        message += "; is its agent running?"
    return Finding(rule, refusal=ReachError(reason, message, details=details))


def permit(
    policies: Iterable[Policy],
    offer: Offer,
    caller: Caller,
    read_only: bool,
    facts: Facts,
    notes: list[Note],
    *,
    any_payload: bool = False,
) -> Permit:
    """`policies` are those for this caller and skill: denials, then approvals, then grants.

    With `any_payload` it refuses only if no payload could pass.
    """
    consider = _consider_for_any_payload if any_payload else _consider
    who, skill, writes = caller.subject, offer.skill.name, not offer.terms.read_only
    if read_only and writes:
        return _forbidden("", f"{skill!r} is a write skill, and this call is in read_only mode")
    approval = missed = None
    for policy in policies:
        if approval and policy.effect == "require_approval":
            continue
        note = consider(policy, facts)
        notes.append(note)
        if not note.applied:
            missed = missed or (note if policy.effect == "allow" else None)
        elif policy.effect == "deny":
            cause = f"policy {policy.name!r} denies {skill!r} to {who!r} ({note.why})"
            return _forbidden(policy.name, cause)
        elif policy.effect == "require_approval":
            approval = policy
        else:
            return Permit(policy.name, approval)
    if granted := _standing(offer.allowed_callers, caller) or ("" if writes else "read_only"):
        return Permit(granted, approval)
    if missed:
        name = missed.rule.name
        return _forbidden(
            name, f"policy {name!r} would let {who!r} run {skill!r}, but {missed.why}"
        )
    cause = (
        f"{skill!r} is a write skill and no policy lets {who!r} run it; a policy with "
        f"source: {who}, target_skill: {skill} and effect: allow would allow it"
    )
    if approval:
        cause += f" (policy {approval.name!r} adds an approval, but grants nothing)"
    return _forbidden("", cause)


def _route_hint(who: str, skill: str) -> str:
    return f"a route with source: {who} and target_skill: {skill} would allow it"


def _standing(allowed_callers: Sequence[str] | None, caller: Caller) -> str:
    """What lets the caller through both steps when no document decides."""
    if allowed_callers and matches_any(allowed_callers, caller.subject):
        return ALLOWED_CALLERS
    for role in _PRIVILEGED_ROLES:
        if role in caller.roles:
            return role
    return ""


def _covers(route: Route, offer: Offer) -> bool:
    """A denial covers only the providers that it selects. An allowing route narrows later."""
    if route.effect == "allow":
        return True
    # No range holds a pre-release unless it names one, and that must not be a way round a denial.
    versions = (offer.version, offer.version.partition("-")[0])
    return has_labels(offer.labels or {}, route.labels) and any(
        in_range(version, route.version) for version in versions
    )


def _elsewhere(route: Route) -> Note:
    return Note(route, False, "it is about another version or other labels")


def _consider(rule: Route | Policy, facts: Facts) -> Note:
    if not rule.condition:
        return Note(rule, True, "it has no condition")
    condition = compile_condition(rule.condition)
    if not condition.variables <= facts.keys():
        # Only when nothing can run yet: in a listing, or while no provider is online.
        return Note(rule, rule.effect == "allow", "its condition waits for a provider")
    holds = condition.outcome(facts)
    if isinstance(holds, str):
        why = f"its condition `{rule.condition}` could not be evaluated: {holds}"
        return Note(rule, rule.effect != "allow", why)
    return Note(rule, holds, f"its condition `{rule.condition}` is {'true' if holds else 'false'}")


def _consider_for_any_payload(rule: Route | Policy, facts: Facts) -> Note:
    if not (rule.condition and "payload" in compile_condition(rule.condition).variables):
        return _consider(rule, facts)
    holds = compile_condition(rule.condition).for_any_input(facts)
    if holds is None:
        return Note(rule, rule.effect == "allow", "its condition depends on the payload")
    why = f"its condition `{rule.condition}` is {'true' if holds else 'false'} for any payload"
    return Note(rule, holds, why)


def _not_found(rule: str, cause: str) -> ReachError:
    details = {"step": "find", "rule": rule}
    return ReachError("ROUTE_DENIED", f"refused at the find step: {cause}", details=details)


def _forbidden(policy: str, cause: str) -> Permit:
    details = {"step": "run", "policy": policy}
    refusal = ReachError("POLICY_DENIED", f"refused at the run step: {cause}", details=details)
    return Permit(policy, refusal=refusal)
