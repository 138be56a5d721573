"""One executor's subscriptions, and which of them a change can affect. Pure."""

from collections import defaultdict
from dataclasses import dataclass
from hashlib import blake2b

from agentreach.v1 import router_pb2
from reach_model.documents import Route
from reach_model.identity import Caller
from reach_model.names import bears_on
from reach_model.patterns import matches_any
from reach_router.catalogue import Catalogue, Impact
from reach_router.planner import Planner

# Past this many changed names or patterns, planning again is cheaper than ruling it out.
MAX_CHANGES_TO_SIFT = 32


@dataclass(slots=True)
class _Subscription:
    caller: Caller
    requested: str
    # The name whose providers and rules are in the last plan.
    name: str
    digest: bytes = b""


class Subscriptions:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._all: dict[int, _Subscription] = {}
        self._by_name: defaultdict[str, set[int]] = defaultdict(set)
        # Those without an exact match, which other names can change.
        self._inexact: set[int] = set()

    def __len__(self) -> int:
        return len(self._all)

    def add(self, plan_id: int, caller: Caller, requested: str) -> None:
        self.remove(plan_id)
        self._all[plan_id] = _Subscription(caller, requested, requested)

    def remove(self, plan_id: int) -> None:
        if plan_id in self._all:
            self._unindex(plan_id)
            del self._all[plan_id]

    def changed_plan(self, plan_id: int) -> router_pb2.Plan | None:
        """The plan, unless it is the one that was last returned or the subscription is gone."""
        subscription = self._all.get(plan_id)
        if subscription is None:
            return None
        plan = Planner(self._catalogue, subscription.caller).plan(subscription.requested)
        self._unindex(plan_id)
        subscription.name = plan.skill or plan.requested
        self._by_name[subscription.name].add(plan_id)
        if plan.match != router_pb2.NAME_MATCH_EXACT:
            self._inexact.add(plan_id)
        digest = blake2b(plan.SerializeToString(deterministic=True), digest_size=16).digest()
        unchanged, subscription.digest = digest == subscription.digest, digest
        return None if unchanged else plan

    def affected(self, impact: Impact) -> set[int]:
        targets = {target for rule in impact.rules for target in rule.targets}
        patterns = {target for target in targets if "*" in target}
        sources = {rule.source for rule in impact.rules if isinstance(rule, Route)}
        if len(patterns) > MAX_CHANGES_TO_SIFT:
            return set(self._all)
        names = impact.skills | targets
        if patterns:
            names |= {name for name in self._by_name if matches_any(patterns, name)}
        found = {plan_id for name in names for plan_id in self._by_name.get(name, ())}
        if len(impact.names) + len(sources) > MAX_CHANGES_TO_SIFT:
            return found | self._inexact
        for plan_id in self._inexact if impact.names or sources else ():
            subscription = self._all[plan_id]
            if matches_any(sources, subscription.caller.subject) or any(
                bears_on(name, subscription.requested) for name in impact.names
            ):
                found.add(plan_id)
        return found

    def _unindex(self, plan_id: int) -> None:
        name = self._all[plan_id].name
        self._inexact.discard(plan_id)
        self._by_name[name].discard(plan_id)
        if not self._by_name[name]:
            del self._by_name[name]
