"""A router's plan, compiled once so that deciding a call is cheap."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import Struct

from agentreach.v1 import common_pb2, router_pb2
from reach_model.conditions import Condition, compile_condition
from reach_model.documents import Policy, Route, parse
from reach_model.schemas import Schema, compile_schema
from reach_model.skills import scope_of
from reach_model.versions import UNVERSIONED, parse_version

_POLICY_ORDER = ("deny", "require_approval", "allow")


@dataclass(frozen=True, slots=True)
class Provider:
    agent_id: str
    instance_id: str
    endpoint: str
    max_concurrency: int
    lease_ms: int


class Handling(Struct, frozen=True, array_like=True, gc=False):
    """What few skills ask for. It is stored with an attempt, so fields are only added last."""

    max_output_len: int = 0
    normalize_output: bool = False
    max_iterations: int = 0


@dataclass(frozen=True, slots=True)
class Terms:
    """How one declaration of a skill is to be run."""

    version: str = UNVERSIONED
    read_only: bool = False
    repeatable: bool = False
    read_timeout_ms: int = 0
    exclusive: bool = False
    require_permission: bool = False
    rate_limit: float = 0
    secret_fields: tuple[str, ...] = ()
    input_schema: Schema | None = None
    output_schema: Schema | None = None
    handling: Handling | None = None
    compensate: str = ""
    chain_json: str = ""


class Offer:
    """Providers that no rule tells apart, so that one verdict serves them all."""

    def __init__(self, skill: common_pb2.Skill, agents: Iterable[common_pb2.Agent] = ()) -> None:
        self.skill = skill
        self.version = skill.version or UNVERSIONED
        self.agents = list(agents)
        self.providers = tuple(
            Provider(a.agent_id, a.instance_id, a.endpoint, a.max_concurrency, a.lease_ms)
            for a in self.agents
            if not (a.not_ready or a.drained)
        )
        self.agent_ids = {agent.agent_id for agent in self.agents}
        listed = skill.HasField("allowed_callers")
        self.allowed_callers = tuple(skill.allowed_callers.callers) if listed else None
        if skill.local_to:
            self.allowed_callers = (skill.local_to,)
        self.labels = dict(self.agents[0].metadata) if self.agents else None
        self.facts: dict[str, Any] = {
            "skill.name": skill.name,
            "skill.version": self.version,
            "skill.scope": scope_of(skill),
            "skill.tags": list(skill.tags),
        }
        if self.agents:
            self.facts |= {"provider.id": self.agents[0].agent_id, "provider.labels": self.labels}

    def lacks(self, labels: Mapping[str, str]) -> bool:
        """Of a declaration without providers, that is not known."""
        return self.labels is not None and not has_labels(self.labels, labels)

    @cached_property
    def terms(self) -> Terms:
        skill = self.skill
        inputs = compile_schema(skill.input_schema_json) if skill.input_schema_json else None
        outputs = compile_schema(skill.output_schema_json) if skill.output_schema_json else None
        secrets = {name for schema in (inputs, outputs) if schema for name in schema.secret_fields}
        read_only = skill.scope == common_pb2.SCOPE_READ_ONLY
        handling = Handling(skill.max_output_len, skill.normalize_output, skill.max_iterations)
        return Terms(
            version=self.version,
            read_only=read_only,
            # A chain's steps are repeated one by one, and never the whole.
            repeatable=(read_only or skill.idempotent) and not skill.chain_json,
            read_timeout_ms=skill.read_timeout_ms,
            exclusive=skill.HasField("allow_parallel") and not skill.allow_parallel,
            require_permission=skill.require_permission,
            rate_limit=skill.rate_limit,
            secret_fields=tuple(sorted(secrets)),
            input_schema=inputs,
            output_schema=outputs,
            handling=None if handling == Handling() else handling,
            compensate=skill.compensate,
            chain_json=skill.chain_json,
        )


class Plan:
    """Holds for one caller and one requested name."""

    def __init__(self, proto: router_pb2.Plan) -> None:
        # A copy, because a part of a message keeps the whole batch in memory.
        proto = router_pb2.Plan.FromString(proto.SerializeToString())
        self.requested = proto.requested
        self.skill = proto.skill
        self.match = proto.match
        self.suggestions = tuple(proto.suggestions)
        rules = [parse(document) for document in proto.documents]
        self.routes = in_deciding_order(rule for rule in rules if isinstance(rule, Route))
        self.policies = sorted(
            (rule for rule in rules if isinstance(rule, Policy)),
            key=lambda policy: (_POLICY_ORDER.index(policy.effect), policy.name),
        )
        by_routes, by_policies = _variables(self.routes), _variables(self.policies)
        self.variables = by_routes | by_policies
        self.reads_payload = "payload" in self.variables
        self.routes_read_payload = "payload" in by_routes
        self.policies_read_payload = "payload" in by_policies
        self.reads_context = "context" in self.variables
        self.reads_origin = any(name.startswith("origin.") for name in self.variables)
        self.tells_providers_apart = any(route.labels for route in self.routes) or any(
            name.startswith("provider.") for name in self.variables
        )
        self.offers = self._group(proto)
        self.away = [Offer(skill) for skill in proto.away]
        self._departed = proto.departed
        self._documents = proto.documents
        # What `decide` worked out, by all that it depends on. It dies with the plan.
        self.memo: dict[object, Any] = {}

    @cached_property
    def departed(self) -> list[tuple[int, Plan]]:
        """For each agent that left: when, and the plan that has it as its one, unready provider."""
        plans = []
        for agent in self._departed:
            alone = router_pb2.Plan(
                requested=self.requested,
                skill=self.skill,
                match=self.match,
                documents=self._documents,
                skills=agent.skills,
            )
            alone.providers.add(agent=agent).agent.not_ready = True
            plans.append((agent.registered_at_ms, Plan(alone)))
        return plans

    @cached_property
    def varying_conditions(self) -> list[tuple[Condition, dict[str, Any]]]:
        """Those that read the context or payload, each with what it reads about an offer.

        A policy's condition on the payload is left out: it sees each offer's own defaults.
        """
        found = {}
        for rule in (rule for rule in (*self.routes, *self.policies) if rule.condition):
            condition = compile_condition(rule.condition)
            names = condition.variables
            if not (isinstance(rule, Route) if "payload" in names else "context" in names):
                continue
            wanted = sorted(name for name in names if name.startswith(("skill.", "provider.")))
            for offer in (*self.offers, *self.away):
                if offer.facts.keys() >= set(wanted):
                    about = {name: offer.facts[name] for name in wanted}
                    found[rule.condition, repr(about)] = (condition, about)
        return list(found.values())

    @cached_property
    def secret_fields(self) -> tuple[str, ...]:
        """What any declaration marks as secret, since a refused call has no terms of its own."""
        offers = (*self.offers, *self.away, *(Offer(each.skills[0]) for each in self._departed))
        return tuple(sorted({name for offer in offers for name in offer.terms.secret_fields}))

    def _group(self, proto: router_pb2.Plan) -> list[Offer]:
        selectors = [route.labels for route in self.routes if route.labels]
        groups: dict[tuple[Any, ...], list[common_pb2.Agent]] = {}
        for provider in proto.providers:
            agent = provider.agent
            key = (
                provider.skill_index,
                "provider.id" in self.variables and agent.agent_id,
                "provider.labels" in self.variables and frozenset(agent.metadata.items()),
                *(has_labels(agent.metadata, wanted) for wanted in selectors),
            )
            groups.setdefault(key, []).append(agent)
        online = {key[0] for key in groups}
        offers = [Offer(proto.skills[key[0]], agents) for key, agents in groups.items()]
        offers += [Offer(skill) for index, skill in enumerate(proto.skills) if index not in online]
        return sorted(offers, key=lambda offer: parse_version(offer.version), reverse=True)


def in_deciding_order(routes: Iterable[Route]) -> list[Route]:
    """Highest priority first. A tie goes to deny, and then to the more particular route."""
    return sorted(
        routes,
        key=lambda route: (
            -route.priority,
            route.effect != "deny",
            not (route.version or route.versions or route.labels),
            "*" in route.target_skill,
            "*" in route.source,
            route.name,
        ),
    )


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())


def _variables(rules: Iterable[Route | Policy]) -> set[str]:
    conditions = (compile_condition(rule.condition) for rule in rules if rule.condition)
    return {name for condition in conditions for name in condition.variables}
