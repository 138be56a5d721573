"""Decides a call from its plan: what the caller may find and run, and whose input fits."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from agentreach.v1 import router_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_model import access
from reach_model.access import Facts, Finding, Permit
from reach_model.documents import DEFAULT_APPROVAL_TIMEOUT_MS, DEFAULT_FALLBACK, Route
from reach_model.identity import Caller
from reach_model.plan import Offer, Plan, Provider, Terms
from reach_model.preview import Trace
from reach_model.strict_json import loads_unambiguous
from reach_model.traffic import rank, share_of
from reach_model.versions import in_range, parse_range

MEMO_ENTRIES = 16  # askers for a plan, and outcomes for an asker
MEMO_CONTEXT_CHARS = 512
MEMO_CONDITIONS = 4  # With more, it is cheaper to evaluate only those that come to decide.
# For this long after a provider left, waiting for it comes before the refusal of those online.
RESTART_MS = 60_000


class Call(Struct, frozen=True, gc=False):
    caller: Caller
    origin: Caller
    context_json: str = ""
    payload_json: str = "{}"
    version: str = ""
    read_only: bool = False
    # From 0 to 1 and fixed for a task; it picks the version when a route splits traffic.
    roll: float = 0.0
    made_at_ms: int = 0


class Grant(Struct, frozen=True, gc=False):
    """Leave to run on any of `providers`, which is empty while they are all away."""

    providers: tuple[Provider, ...]
    terms: Terms
    payload_json: str
    rule: str
    policy: str
    approval_policy: str
    approval_timeout_ms: int
    timeout_ms: int
    fallback_action: str
    caller_rate_limit: float
    # Grants of one tier are equals. A later tier is for when earlier ones have nobody usable.
    tier: int


class Decision(Struct, frozen=True, gc=False):
    refusal: ReachError | None
    rule: str
    policy: str
    grants: Sequence[Grant]


class _Candidate:
    """An offer that passed the first step."""

    def __init__(self, offer: Offer, finding: Finding, providers: tuple[Provider, ...]) -> None:
        self.offer = offer
        self.terms = offer.terms
        self.providers = providers
        self.rule = finding.rule
        route = self.route = finding.route
        timeouts = (offer.skill.timeout_ms, route.timeout_ms if route else 0)
        self.timeout_ms = min(filter(None, timeouts), default=0)
        self.fallback_action = route.fallback_action if route else DEFAULT_FALLBACK
        self.rate_limit = route.rate_limit if route else 0
        # Whatever the payload. Policies that read it are asked again for each call.
        self.permit: Permit | None = None


class _Found(Struct):
    """The outcome of the first step."""

    facts: Facts
    candidates: list[_Candidate]
    refused: Decision | None = None
    split: Route | None = None


class _Memory(Struct):
    """What is known of the calls that differ only in context and payload."""

    facts: Facts
    by_outcomes: dict[tuple[bool | str, ...], _Found]
    last: _Found | None = None
    last_context_json: str = ""


def decide(plan: Plan, call: Call) -> Decision:
    try:
        payload = _read_payload(call) if plan.reads_payload else None
    except ReachError as error:
        return _refuse(error, "")
    decision = _decide(plan, call, payload, None)
    if decision.refusal and (awaited := _restarting(plan, call, payload, decision.refusal)):
        return _decide(awaited, call, payload, None)
    return decision


def explain(plan: Plan, call: Call) -> router_pb2.PreviewResponse:
    """An empty `payload_json` is not validated, and conditions see an empty object."""
    trace = Trace(plan, call.caller.subject)
    try:
        payload = _read_payload(call) if plan.reads_payload else None
    except ReachError as error:
        return trace.refused(error, "")
    decision = _decide(plan, call, payload, trace)
    if decision.refusal:
        if awaited := _restarting(plan, call, payload, decision.refusal, tracing=True):
            return explain(awaited, call)
        return trace.refused(decision.refusal, decision.rule)
    best = next((grant for grant in decision.grants if grant.providers), decision.grants[0])
    return trace.allowed(
        rule=decision.rule,
        policy=decision.policy,
        version=best.terms.version,
        approval_policy=best.approval_policy,
        confirmation=best.terms.require_permission,
        usable={provider.instance_id for grant in decision.grants for provider in grant.providers},
    )


def _restarting(
    plan: Plan, call: Call, payload: Any, refusal: ReachError, *, tracing: bool = False
) -> Plan | None:
    """The plan of a provider that has left, if that should decide a call that `plan` refuses."""
    misfit = None
    for left_at_ms, alone in plan.departed:
        if plan.offers and call.made_at_ms >= left_at_ms + RESTART_MS:
            continue
        [gone] = alone.offers
        if refusal.reason == "INVALID_INPUT" and any(
            gone.agent_ids <= offer.agent_ids for offer in plan.offers
        ):
            continue  # It is back, and takes other input now.
        trace = Trace(alone, call.caller.subject) if tracing else None
        own = _decide(alone, call, payload, trace)
        if any(route.name == own.rule and gone.lacks(route.labels) for route in alone.routes):
            continue
        if not own.refusal:
            return alone
        if own.refusal.reason == "INVALID_INPUT" != refusal.reason:
            misfit = misfit or alone
    if misfit:
        return misfit
    # With no other that it can find, the caller is refused as for any skill that is offline.
    return plan.departed[0][1] if plan.departed and not plan.offers else None


def _read_payload(call: Call) -> Any:
    return loads_unambiguous(call.payload_json or "{}", "payload")


def _decide(plan: Plan, call: Call, payload: Any, trace: Trace | None) -> Decision:
    try:
        if trace or not plan.offers:
            found = _find(plan, call, _with_input(_facts_about(call), plan, call, payload), trace)
        else:
            found = _find_again(plan, call, payload)
        if found.refused is None:
            return _run(plan, call, found, payload, trace)
        return _refuse(found.refused.refusal, found.refused.rule)
    except ReachError as error:
        return _refuse(error, "")


def _refuse(error: ReachError | None, rule: str, policy: str = "") -> Decision:
    """Copies the error, because one that is remembered would gather tracebacks when raised."""
    assert error is not None
    return Decision(
        ReachError(error.reason, error.message, details=error.details), rule, policy, ()
    )


def _find_again(plan: Plan, call: Call, payload: Any) -> _Found:
    """Calls that every condition judges alike find the same, so the first step is remembered."""
    caller = call.caller
    origin = call.origin if plan.reads_origin else None
    asker = (caller.subject, caller.kind, caller.roles, origin, call.version, call.read_only)
    memory: _Memory | None = plan.memo.get(asker)
    if memory is None:
        memory = _remember(plan.memo, asker, _Memory(_facts_about(call), {}))
    context_json = call.context_json if plan.reads_context else ""
    if memory.last and memory.last_context_json == context_json:
        return memory.last
    facts = _with_input(memory.facts, plan, call, payload)
    if len(plan.varying_conditions) > MEMO_CONDITIONS:
        found = _find(plan, call, facts, None)
    else:
        outcomes = tuple([each.outcome(facts | about) for each, about in plan.varying_conditions])
        alike = memory.by_outcomes.get(outcomes)
        if alike is None:
            alike = _remember(memory.by_outcomes, outcomes, _find(plan, call, facts, None))
            alike.facts = {}  # They hold this call's payload.
        found = _Found(facts, alike.candidates, alike.refused, alike.split)
    if not plan.routes_read_payload and len(context_json) <= MEMO_CONTEXT_CHARS:
        facts["payload"] = None
        memory.last, memory.last_context_json = found, context_json
    return found


def _remember[T](memo: dict[Any, T], key: object, value: T) -> T:
    if len(memo) >= MEMO_ENTRIES:
        memo.clear()
    memo[key] = value
    return value


def _facts_about(call: Call) -> Facts:
    return access.facts_about("caller", call.caller) | access.facts_about("origin", call.origin)


def _with_input(facts: Facts, plan: Plan, call: Call, payload: Any) -> Facts:
    facts = {**facts, "payload": payload}
    if plan.reads_context:
        facts["context"] = loads_unambiguous(call.context_json or "{}", "context")
    return facts


def _find(plan: Plan, call: Call, facts: Facts, trace: Trace | None) -> _Found:
    if call.version:
        try:
            parse_range(call.version)
        except ValueError as error:
            raise ReachError("INVALID_ARGUMENT", str(error)) from None
    notes = trace.notes if trace else []
    if not plan.offers:
        finding = access.find_unknown(plan, call.caller, facts, notes)
        return _Found(facts, [], Decision(finding.refusal, finding.rule, "", ()))

    who = call.caller.subject
    selected: list[_Candidate] = []
    unlabelled: list[_Candidate] = []
    denied: list[Finding] = []
    unfit: list[tuple[str, str]] = []
    for offer in plan.offers:
        finding = access.find(plan.routes, offer, call.caller, facts | offer.facts, notes)
        route = finding.route
        if finding.refusal:
            why = finding.refusal.message
            denied.append(finding)
        elif why := _why_unfit(offer, route, call):
            unfit.append((finding.rule, why))
        elif route and offer.lacks(route.labels):
            why = f"it lacks the labels that route {route.name!r} selects"
            unlabelled.append(_Candidate(offer, finding, ()))
        else:
            providers = offer.providers
            if who in offer.agent_ids and not offer.skill.local_to:
                providers = tuple(each for each in providers if each.agent_id != who)
            selected.append(_Candidate(offer, finding, providers))
        if trace and why:
            trace.left_out[offer] = why

    # With nobody labelled as wanted the skill counts as offline, so a restart fails no call.
    candidates = selected or unlabelled
    if unfit and not candidates:
        candidates = list(_awaited(plan, call, facts, notes))
    if candidates:
        split = next((c.route for c in candidates if c.route and c.route.versions), None)
        return _Found(facts, candidates, split=split)
    if unfit:
        causes = "; ".join(list(dict.fromkeys(why for _, why in unfit))[:5])
        refusal = ReachError("NO_PROVIDER", f"no provider of {plan.skill!r} fits: {causes}")
        return _Found(facts, [], Decision(refusal, unfit[0][0], "", ()))
    return _Found(facts, [], Decision(denied[0].refusal, denied[0].rule, "", ()))


def _awaited(
    plan: Plan, call: Call, facts: Facts, notes: list[access.Note]
) -> Iterator[_Candidate]:
    """The versions that would fit, and whose providers may only be restarting."""
    for offer in plan.away:
        finding = access.find(plan.routes, offer, call.caller, facts | offer.facts, notes)
        if not (finding.refusal or _why_unfit(offer, finding.route, call)):
            yield _Candidate(offer, finding, ())


def _why_unfit(offer: Offer, route: Route | None, call: Call) -> str:
    version = offer.version
    if not in_range(version, call.version):
        return f"version {version} is outside the requested range {call.version}"
    if route and not in_range(version, route.version):
        return f"version {version} is outside the range {route.version} of route {route.name!r}"
    if route and route.versions and not route.versions.get(share_of(version, route) or ""):
        return f"route {route.name!r} gives version {version} no traffic"
    if offer.agent_ids == {call.caller.subject} and not offer.skill.local_to:
        return "an agent is never routed to itself"
    return ""


def _run(plan: Plan, call: Call, found: _Found, payload: Any, trace: Trace | None) -> Decision:
    grants: list[Grant] = []
    closed = misfit = denied = None
    parsed = plan.reads_payload
    tiers = rank(found.split, call.caller.subject, call.roll) if found.split else None
    for candidate in found.candidates:
        terms = candidate.terms
        text, filled = call.payload_json, payload
        permit = candidate.permit or _permit_any_payload(plan, call, found, candidate, trace)
        if permit.refusal:
            closed = _leave_out(candidate, permit.refusal, permit.policy, trace)
            continue
        problem = None
        if (schema := terms.input_schema) and (text or not trace):
            if not parsed:
                payload, parsed = jsontext.loads(text or "{}", "payload"), True
            if not (problem := schema.problem(payload)):
                filled, text = schema.fill(payload, text or "{}")
            elif not _only_stands_in(plan, candidate):
                error = ReachError("INVALID_INPUT", f"invalid input for {plan.skill!r}: {problem}")
                invalid = _leave_out(candidate, error, "", trace)
                misfit = misfit or invalid
                continue
        if plan.policies_read_payload and not problem:
            offer, notes = candidate.offer, trace.notes if trace else []
            facts = {**found.facts, **offer.facts, "payload": filled}
            permit = access.permit(plan.policies, offer, call.caller, call.read_only, facts, notes)
            if permit.refusal:
                denied = _leave_out(candidate, permit.refusal, permit.policy, trace)
                continue
        approval = permit.approval
        tier = 0
        if tiers and found.split:
            tier = tiers.get(share_of(terms.version, found.split), len(tiers))
        grants.append(
            Grant(
                candidate.providers,
                terms,
                text,
                candidate.rule,
                permit.policy,
                approval.name if approval else "",
                approval.approval_timeout_ms if approval else DEFAULT_APPROVAL_TIMEOUT_MS,
                candidate.timeout_ms,
                candidate.fallback_action,
                candidate.rate_limit,
                tier,
            )
        )
    if len(grants) > 1:
        grants.sort(
            key=lambda grant: (grant.tier, not grant.providers, bool(grant.approval_policy))
        )
    elif not grants and (furthest := denied or misfit or closed):
        return furthest
    return Decision(None, grants[0].rule, grants[0].policy, grants)


def _permit_any_payload(
    plan: Plan, call: Call, found: _Found, candidate: _Candidate, trace: Trace | None
) -> Permit:
    """It comes before the schema, which is no concern of a caller who may not run the offer."""
    offer, facts = candidate.offer, found.facts | candidate.offer.facts
    notes: list[access.Note] = []
    permit = candidate.permit = access.permit(
        plan.policies, offer, call.caller, call.read_only, facts, notes, any_payload=True
    )
    if trace and (permit.refusal or not plan.policies_read_payload):
        trace.notes += notes
    return permit


def _only_stands_in(plan: Plan, candidate: _Candidate) -> bool:
    """Whether it is there to make the call wait, and may be a provider that the rules keep off."""
    offer, route = candidate.offer, candidate.route
    return bool(route and offer.lacks(route.labels)) if offer.agents else plan.tells_providers_apart


def _leave_out(
    candidate: _Candidate, why: ReachError, policy: str, trace: Trace | None
) -> Decision:
    if trace:
        trace.left_out.setdefault(candidate.offer, why.message)
    return _refuse(why, candidate.rule, policy)
