"""The router's picture of the mesh, kept up to date one registry entry at a time. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from agentreach.v1 import common_pb2, registry_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.operations import LOCAL_SEPARATOR, tool_of
from reach_model.chain import Chain, chain_provider
from reach_model.documents import Policy, Route, SkillDocument, parse, to_document
from reach_model.names import NameIndex, discard
from reach_model.skills import name_problem
from reach_router.rules import RuleIndex, StoredRule
from reach_router.supply import Supply

Change = tuple[registry_pb2.Entry | None, registry_pb2.Entry | None]


@dataclass
class Impact:
    """What a batch of changes touched."""

    skills: set[str] = field(default_factory=set)
    # Names and aliases that came, went or are declared differently.
    names: set[str] = field(default_factory=set)
    rules: list[Route | Policy] = field(default_factory=list)
    unreadable: list[ReachError] = field(default_factory=list)


class Catalogue:
    def __init__(self) -> None:
        self.supplies: dict[str, Supply] = {}
        self.aliases: dict[str, set[str]] = {}
        # Skill names and aliases.
        self.names = NameIndex()
        self.rules = RuleIndex()
        self.drained: set[str] = set()
        # The names of local tools, by the agent that they are private to.
        self.local: dict[str, set[str]] = {}
        self._offered_by: dict[str, dict[str, list[str]]] = {}
        self._chains: dict[str, str] = {}  # the skill that each document offers
        self._in_order: list[str] | None = None

    def apply(self, changes: Iterable[Change]) -> Impact:
        """Each change is an entry before and after."""
        impact = Impact()
        for before, after in changes:
            if before is not None:
                self._remove(before, impact)
            if after is not None:
                self._add(after, impact)
        for name in impact.skills:
            if (supply := self.supplies.get(name)) is None:
                continue
            supply.changed(declarations=name in impact.names)
            if name in impact.names and supply.document:
                impact.names.update(supply.document.aliases)
            if not supply.exists:
                del self.supplies[name]
        for name in [name for name in impact.names if LOCAL_SEPARATOR in name]:
            self._index_local(name, impact)
        for name in impact.names:
            self._in_order = None
            if name in self.supplies or name in self.aliases:
                self.names.add(name)
            else:
                self.names.remove(name)
        return impact

    @property
    def in_order(self) -> list[str]:
        if self._in_order is None:
            self._in_order = sorted(self.supplies)
        return self._in_order

    def _index_local(self, name: str, impact: Impact) -> None:
        owner, supply = name.rpartition(LOCAL_SEPARATOR)[0], self.supplies.get(name)
        was_local = name in self.local.get(owner, ())
        discard(self.local, owner, name)
        # One that its agent has dropped is not awaited: the shared tool takes its place again.
        offered = supply and (supply.online or owner not in self._offered_by)
        if supply and offered and any(each.local_to for each in supply.declarations):
            self.local.setdefault(owner, set()).add(name)
        elif not was_local:
            return
        impact.skills.add(tool_of(name))
        impact.names.add(tool_of(name))

    def _touch(self, name: str, impact: Impact, *, declarations: bool = False) -> Supply:
        impact.skills.add(name)
        if declarations:
            impact.names.add(name)
        if name not in self.supplies:
            self.supplies[name] = Supply()
        return self.supplies[name]

    def _add(self, entry: registry_pb2.Entry, impact: Impact) -> None:
        match entry.WhichOneof("value"):
            case "agent":
                fields = {each.name: value for each, value in entry.agent.ListFields()}
                fields.pop("skills", None)
                bare = common_pb2.Agent(**fields)
                offered = [skill.name for skill in entry.agent.skills]
                self._offered_by.setdefault(bare.agent_id, {})[entry.key] = offered
                for name in self.local.get(bare.agent_id, ()):
                    self._touch(name, impact, declarations=True)
                for skill in entry.agent.skills:
                    if self._touch(skill.name, impact).add_provider(entry.key, bare, skill):
                        impact.names.add(skill.name)
            case "known_skill":
                known = registry_pb2.KnownSkill()
                known.CopyFrom(entry.known_skill)
                self._touch(known.skill.name, impact, declarations=True).known[entry.key] = known
            case "drained_agent_id":
                self.drained.add(entry.drained_agent_id)
                self._touch_agent(entry.drained_agent_id, impact)
            case "document" if entry.document.kind in ("route", "policy", "skill", "chain"):
                self._add_document(entry.key, entry.document, impact)

    def _remove(self, entry: registry_pb2.Entry, impact: Impact) -> None:
        match entry.WhichOneof("value"):
            case "agent":
                processes = self._offered_by[entry.agent.agent_id]
                for name in processes.pop(entry.key):
                    if self._touch(name, impact).remove_provider(entry.key):
                        impact.names.add(name)
                if not processes:
                    del self._offered_by[entry.agent.agent_id]
            case "known_skill":
                name = entry.known_skill.skill.name
                del self._touch(name, impact, declarations=True).known[entry.key]
            case "drained_agent_id":
                self.drained.discard(entry.drained_agent_id)
                self._touch_agent(entry.drained_agent_id, impact)
            case "document":
                if rule := self.rules.remove(entry.key):
                    impact.rules.append(rule)
                elif entry.document.kind == "skill":
                    self._remove_skill_document(entry.document.name, impact)
                elif chain := self._chains.pop(entry.key, None):
                    self._touch(chain, impact, declarations=True).remove_provider(entry.key)

    def _touch_agent(self, agent_id: str, impact: Impact) -> None:
        for offered in self._offered_by.get(agent_id, {}).values():
            impact.skills.update(offered)

    def _add_document(self, key: str, document: common_pb2.Document, impact: Impact) -> None:
        try:
            model = parse(document)
        except ReachError as error:
            impact.unreadable.append(error)
            model = _denial_in_place_of(document)
            document = to_document("policy", model)
        if isinstance(model, Route | Policy):
            self.rules.add(key, StoredRule(model, document))
            impact.rules.append(model)
        elif isinstance(model, Chain):
            self._chains[key] = model.skill_name
            supply = self._touch(model.skill_name, impact, declarations=True)
            supply.add_provider(key, chain_provider(model.name), model.to_skill())
        elif isinstance(model, SkillDocument):
            self._touch(model.name, impact, declarations=True).document = model
            for alias in model.aliases:
                self.aliases.setdefault(alias, set()).add(model.name)

    def _remove_skill_document(self, name: str, impact: Impact) -> None:
        supply = self._touch(name, impact, declarations=True)
        for alias in supply.document.aliases if supply.document else ():
            discard(self.aliases, alias, name)
            impact.names.add(alias)
        supply.document = None


def _denial_in_place_of(document: common_pb2.Document) -> Policy:
    """A newer registry may store fields that this router lacks. Skipping them could open a door."""
    body = jsontext.loads(document.body_json)

    def pattern(value: object) -> str:
        return value if isinstance(value, str) and not name_problem(value, pattern=True) else "*"

    return Policy(
        name=f"unreadable {document.kind} {document.name[:200]}",
        source=pattern(body.get("source")),
        target_skill=pattern(body.get("target_skill", document.name)),
        effect="deny",
    )
