"""Puts the trace of a decision into words."""

from agentreach.v1 import common_pb2, router_pb2
from agentreach.wire.errors import ReachError
from reach_model.access import Note
from reach_model.documents import Policy, Route
from reach_model.plan import Offer, Plan

_INEXACT = {
    router_pb2.NAME_MATCH_ALIAS: "is an alias of",
    router_pb2.NAME_MATCH_SPELLING: "is another spelling of",
    router_pb2.NAME_MATCH_SIMILAR: "is similar to",
}


class Trace:
    def __init__(self, plan: Plan, caller: str) -> None:
        self._plan = plan
        self._caller = caller
        self.notes: list[Note] = []
        self.left_out: dict[Offer, str] = {}

    def refused(self, refusal: ReachError, rule: str) -> router_pb2.PreviewResponse:
        response = self._response(rule, refusal.message, set(), refusal.message)
        response.refusal.CopyFrom(refusal.to_proto())
        return response

    def allowed(
        self,
        *,
        rule: str,
        policy: str,
        version: str,
        approval_policy: str,
        confirmation: bool,
        usable: set[str],
    ) -> router_pb2.PreviewResponse:
        plan = self._plan
        finds = f"route {rule!r}" if any(each.name == rule for each in plan.routes) else rule
        if any(each.name == policy for each in plan.policies):
            policy = f"policy {policy!r}"
        runs = "a read_only skill needs no grant" if policy == "read_only" else ""
        sentence = (
            f"{self._caller!r} may call {plan.skill!r}: {finds} lets it find the skill, "
            f"and {runs or f'{policy} lets it run'}"
        )
        for route in (each for each in plan.routes if each.name == rule and each.versions):
            total = sum(route.versions.values())
            shares = (f"{100 * n / total:.3g}% to {to}" for to, n in route.versions.items())
            sentence += f"; the route sends {', '.join(shares)}"
            if route.sticky:
                sentence += f", and keeps this caller on {version}"
        if approval_policy:
            sentence += f"; policy {approval_policy!r} needs an approver first"
        if confirmation:
            sentence += "; the skill needs a person's confirmation first"
        if not usable:
            sentence += "; no provider can take it now, so the call would wait"
        response = self._response(rule, sentence, usable, "")
        response.allowed = True
        response.needs_approval = bool(approval_policy) or confirmation
        return response

    def _response(
        self, rule: str, sentence: str, usable: set[str], refusal: str
    ) -> router_pb2.PreviewResponse:
        plan = self._plan
        if plan.match in _INEXACT:
            sentence = f"{plan.requested!r} {_INEXACT[plan.match]} {plan.skill!r}; {sentence}"
        return router_pb2.PreviewResponse(
            skill=plan.skill,
            match=plan.match,
            rule=rule,
            explanation=sentence,
            rules=[
                *(self._verdict("route", route) for route in plan.routes),
                *(self._verdict("policy", policy) for policy in plan.policies),
            ],
            candidates=[
                router_pb2.CandidateVerdict(
                    agent_id=agent.agent_id,
                    instance_id=agent.instance_id,
                    version=offer.version,
                    left_out_because=""
                    if agent.instance_id in usable
                    else self.left_out.get(offer) or self._why_unusable(agent) or refusal,
                )
                for offer in plan.offers
                for agent in offer.agents
            ],
        )

    def _verdict(self, kind: str, rule: Route | Policy) -> router_pb2.RuleVerdict:
        """A rule is considered once for each offer; having applied to any is what counts."""
        note = max(
            (note for note in self.notes if note.rule is rule),
            key=lambda note: note.applied,
            default=Note(rule, False, "the decision was made before its turn"),
        )
        return router_pb2.RuleVerdict(
            kind=kind, name=rule.name, effect=rule.effect, applied=note.applied, why=note.why
        )

    def _why_unusable(self, agent: common_pb2.Agent) -> str:
        if agent.agent_id == self._caller:
            return "an agent is never routed to itself"
        if not agent.instance_id:
            return "it is offline"
        if agent.drained:
            return "it is drained"
        return "it is not ready" if agent.not_ready else ""
