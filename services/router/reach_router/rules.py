"""Routes and policies, indexed by the skills that they are about."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from agentreach.v1 import common_pb2
from reach_model.documents import Policy, Route
from reach_model.patterns import matches, matches_any


class StoredRule(NamedTuple):
    rule: Route | Policy
    document: common_pb2.Document


class RuleIndex:
    """Files each rule under its target's text up to and including the first `*`."""

    def __init__(self) -> None:
        self._heads: dict[str, str] = {}
        self._by_head: dict[str, dict[str, StoredRule]] = {}
        self._prefix_lengths: Counter[int] = Counter()

    def add(self, key: str, stored: StoredRule) -> None:
        prefix, star, _ = stored.rule.stem.partition("*")
        self._heads[key] = prefix + star
        self._by_head.setdefault(prefix + star, {})[key] = stored
        if star:
            self._prefix_lengths[len(prefix)] += 1

    def remove(self, key: str) -> Route | Policy | None:
        head = self._heads.pop(key, None)
        if head is None:
            return None
        stored = self._by_head[head].pop(key)
        if not self._by_head[head]:
            del self._by_head[head]
        if head.endswith("*"):
            self._prefix_lengths -= Counter([len(head) - 1])
        return stored.rule

    def matching(self, caller: str, skill: str) -> Iterator[StoredRule]:
        heads = {skill, *(skill[:length] + "*" for length in self._prefix_lengths)}
        above = skill
        while "/" in above:
            heads.add(above := above.rpartition("/")[0])
        for head in heads:
            for stored in self._by_head.get(head, {}).values():
                if matches(stored.rule.source, caller) and matches_any(stored.rule.targets, skill):
                    yield stored
