"""What the stored keys mean: decodes each change, keeps the indexes and tells the feed."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from agentreach.v1.common_pb2 import Agent, Document, Identity, Skill
from agentreach.v1.registry_pb2 import (
    TOPIC_AGENTS,
    TOPIC_DOCUMENTS,
    TOPIC_PRESENCE,
    TOPIC_REPLICAS,
    TOPIC_TRUST,
    Anchor,
    Entry,
    KnownSkill,
    ListDocumentsResponse,
    PublicKey,
    Removal,
    Replica,
    Revocation,
)
from agentreach.wire.errors import ReachError
from reach_model import documents, skills
from reach_registry import keys
from reach_registry.feed import Feed
from reach_registry.store import Changes, Item
from reach_server import logs

DocumentId = tuple[str, str]  # kind and name
MAX_VERSIONS_AWAY = 4
MAX_DEPARTED = 8


class Offer(NamedTuple):
    agent: Agent
    skill: Skill
    revision: int


class Catalog:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.agents: dict[str, Agent] = {}
        self.departed: dict[str, Agent] = {}
        self.replicas: dict[str, Replica] = {}
        # By the key of an agent or replica: its lease, or that it is listed without one.
        self.leases: dict[str, int] = {}
        self.lapsed: set[str] = set()
        self.holders: dict[int, set[str]] = {}  # `leases`, the other way round
        # By skill name, then by the key in `agents` or `departed`.
        self.offers: dict[str, dict[str, Offer]] = {}
        self.forgotten: dict[str, Item] = {}
        self.drained: set[str] = set()
        self.shards: dict[str, dict[DocumentId, Document]] = {}
        self.dictionary: dict[str, documents.SkillDocument] = {}
        self.chains: dict[str, documents.Chain] = {}
        self.issuers: dict[str, documents.Issuer] = {}
        self.settings: dict[str, documents.Settings] = {}
        self.retired_keys: set[str] = set()
        self.revocations: dict[str, Revocation] = {}
        self.subjects: dict[str, Identity] = {}
        self.outbox: dict[str, bytes] = {}
        self.outbox_bytes = 0
        self.anchor: Anchor | None = None
        self._touched_skills: set[str] = set()
        self._readers: dict[str, Callable[[str, Item | None], None]] = {
            keys.AGENTS: self._agent,
            keys.DEPARTED: self._departure,
            keys.FORGOTTEN: self._forgetting,
            keys.DRAINS: self._drain,
            keys.REPLICAS: self._replica,
            keys.ALIVE: self._lease,
            keys.DOCUMENTS: self._shard,
            keys.SIGNING_KEYS: self._signing_key,
            keys.RETIRED_KEYS: self._retired_key,
            keys.REVOKED: self._revocation,
            keys.SUBJECTS: self._subject,
            keys.OUTBOX: self._batch,
            keys.ANCHOR: self._anchor,
        }

    def apply(self, revision: int, changes: Changes) -> set[int]:
        """Returns the topics that changed."""
        self._feed.advance(revision)
        # Leases last: an agent that goes together with its lease has not expired.
        for key in sorted(changes, key=lambda key: key.startswith(keys.ALIVE)):
            if read := self._readers.get("".join(key.partition("/")[:2])):
                read(key, changes[key])
        while self._touched_skills:
            name = self._touched_skills.pop()
            self._publish(TOPIC_AGENTS, f"skills/{name}", known_skill=self.known_skill(name))
        return self._feed.just_changed

    def own_lease(self, key: str) -> int | None:
        """None also if it is shared: renewing that would speak for the other holders."""
        lease = self.leases.get(key)
        return lease if lease is not None and len(self.holders[lease]) == 1 else None

    def documents(self) -> Iterator[Document]:
        for shard in self.shards.values():
            yield from shard.values()

    def known_skill(self, name: str) -> KnownSkill | None:
        """As its newest live provider declares it, or else its last one."""
        forgotten_at = self.forgotten[name].revision if name in self.forgotten else 0
        ranked = [
            (key in self.agents, offer.agent.registered_at_ms, key)
            for key, offer in self.offers.get(name, {}).items()
            if key in self.agents or offer.revision > forgotten_at
        ]
        if not ranked:
            return None
        agent, skill, _ = self.offers[name][max(ranked)[-1]]
        known = KnownSkill(skill=skill, agent_id=agent.agent_id)
        known.skill.version = skills.version_of(agent, skill)
        if min(ranked)[0]:  # Nobody has left.
            return known
        seen: set[str] = set()
        for online, _, key in sorted(ranked, reverse=True):
            agent, skill, _ = self.offers[name][key]
            version = skills.version_of(agent, skill)
            if seen and not (online or version in seen) and len(known.away) < MAX_VERSIONS_AWAY:
                known.away.append(skill)
                known.away[-1].version = version
            seen.add(version)
        offers = [(online, self.offers[name][key]) for online, _, key in sorted(ranked)[::-1]]
        known.departed.extend(islice(_departed(offers), MAX_DEPARTED))
        return known

    def _agent(self, key: str, item: Item | None) -> None:
        agent = self._index_offers(self.agents, key, item)
        if agent is None:
            for topic in (TOPIC_AGENTS, TOPIC_PRESENCE):
                self._feed.publish(topic, Removal(key=key, expired=key in self.lapsed))
        else:
            self._publish(TOPIC_AGENTS, key, agent=agent)
            ids = Agent(agent_id=agent.agent_id, instance_id=agent.instance_id)
            if "sla_ms" in agent.metadata:
                ids.metadata["sla_ms"] = agent.metadata["sla_ms"]
            self._publish(TOPIC_PRESENCE, key, agent=ids)
        self._note_lapse(key)

    def _departure(self, key: str, item: Item | None) -> None:
        self._index_offers(self.departed, key, item)

    def _index_offers(self, table: dict[str, Agent], key: str, item: Item | None) -> Agent | None:
        for skill in table.pop(key, Agent()).skills:
            self._touched_skills.add(skill.name)
            del self.offers[skill.name][key]
            if not self.offers[skill.name]:
                del self.offers[skill.name]
        if item is None:
            return None
        agent = table[key] = Agent.FromString(item.value)
        for skill in agent.skills:
            self._touched_skills.add(skill.name)
            self.offers.setdefault(skill.name, {})[key] = Offer(agent, skill, item.revision)
        return agent

    def _forgetting(self, key: str, item: Item | None) -> None:
        name = key.removeprefix(keys.FORGOTTEN)
        _set(self.forgotten, name, item)
        self._touched_skills.add(name)

    def _drain(self, key: str, item: Item | None) -> None:
        agent_id = key.removeprefix(keys.DRAINS)
        _include(self.drained, agent_id, item is not None)
        self._publish(TOPIC_AGENTS, key, drained_agent_id=agent_id if item else None)

    def _replica(self, key: str, item: Item | None) -> None:
        _set(self.replicas, key, Replica.FromString(item.value) if item else None)
        self._publish(TOPIC_REPLICAS, key, replica=self.replicas.get(key))
        self._note_lapse(key)

    def _lease(self, key: str, item: Item | None) -> None:
        holder = key.removeprefix(keys.ALIVE)
        if (old := self.leases.pop(holder, None)) is not None:
            self.holders[old].remove(holder)
            if not self.holders[old]:
                del self.holders[old]
        if item is not None:
            self.leases[holder] = item.lease
            self.holders.setdefault(item.lease, set()).add(holder)
        self._note_lapse(holder)

    def _note_lapse(self, key: str) -> None:
        listed = key in self.agents or key in self.replicas
        _include(self.lapsed, key, listed and key not in self.leases)

    def _shard(self, key: str, item: Item | None) -> None:
        stored = ListDocumentsResponse.FromString(item.value if item else b"").documents
        before = self.shards.get(key, {})
        after = self.shards[key] = {(doc.kind, doc.name): doc for doc in stored}
        for kind, name in before.keys() | after.keys():
            if (document := after.get((kind, name))) != before.get((kind, name)):
                self._document(kind, name, document)

    def _document(self, kind: str, name: str, document: Document | None) -> None:
        self._publish(TOPIC_DOCUMENTS, f"{keys.DOCUMENTS}{kind}/{name}", document=document)
        if kind == "issuer":
            self._publish(TOPIC_TRUST, f"{keys.DOCUMENTS}{kind}/{name}", document=document)
        tables: dict[str, dict[str, Any]] = {
            "skill": self.dictionary,
            "chain": self.chains,
            "issuer": self.issuers,
            "settings": self.settings,
        }
        if kind in tables:
            _set(tables[kind], name, readable(document) if document else None)

    def _signing_key(self, key: str, item: Item | None) -> None:
        public = PublicKey.FromString(item.value) if item else None
        self._publish(TOPIC_TRUST, key, signing_key=public)

    def _retired_key(self, key: str, item: Item | None) -> None:
        key_id = key.removeprefix(keys.RETIRED_KEYS)
        _include(self.retired_keys, key_id, item is not None)
        self._publish(TOPIC_TRUST, key, revocation=Revocation(key_id=key_id) if item else None)

    def _revocation(self, key: str, item: Item | None) -> None:
        _set(self.revocations, key, Revocation.FromString(item.value) if item else None)
        self._publish(TOPIC_TRUST, key, revocation=self.revocations.get(key))

    def _subject(self, key: str, item: Item | None) -> None:
        _set(self.subjects, key, Identity.FromString(item.value) if item else None)

    def _batch(self, key: str, item: Item | None) -> None:
        self.outbox_bytes += len(item.value if item else b"") - len(self.outbox.get(key, b""))
        _set(self.outbox, key, item.value if item else None)

    def _anchor(self, key: str, item: Item | None) -> None:
        self.anchor = Anchor.FromString(item.value) if item else None

    def _publish(self, topic: int, key: str, **value: Any) -> None:
        gone = all(part is None for part in value.values())
        self._feed.publish(topic, Removal(key=key) if gone else Entry(key=key, **value))


def _departed(offers: list[tuple[bool, Offer]]) -> Iterator[Agent]:
    """`offers` are those online, then the rest from the newest. An agent's latest word counts."""
    latest: dict[str, Skill] = {}
    seen: set[object] = set()
    for online, (agent, skill, _) in offers:
        version = skills.version_of(agent, skill)
        callers = latest.setdefault(agent.agent_id, skill).allowed_callers
        provider = (agent.agent_id, version, frozenset(agent.metadata.items()))
        if not (online or provider in seen) and skill.allowed_callers == callers:
            departed = Agent(
                agent_id=agent.agent_id,
                metadata=agent.metadata,
                skills=[skill],
                registered_at_ms=agent.registered_at_ms,
            )
            departed.skills[0].version = version
            yield departed
        seen.add(provider)


def readable(document: Document) -> object | None:
    """A newer release may have stored a document that this one cannot read."""
    try:
        return documents.parse(document)
    except ReachError as error:
        logs.warning("unreadable_document", name=document.name, message=error.message)
        return None


def _set[T](table: dict[str, T], key: str, value: T | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def _include(members: set[str], member: str, included: bool) -> None:
    if included:
        members.add(member)
    else:
        members.discard(member)
