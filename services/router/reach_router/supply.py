"""Everything that is known of one skill name: its providers, its past and its document."""

from copy import deepcopy

from agentreach.v1 import common_pb2, registry_pb2, router_pb2
from reach_model.documents import SkillDocument
from reach_model.skills import version_of


class Supply:
    def __init__(self) -> None:
        self.document: SkillDocument | None = None
        self.known: dict[str, registry_pb2.KnownSkill] = {}
        # Agent processes by entry key, under the bytes of what they declare.
        self._online: dict[bytes, dict[str, common_pb2.Agent]] = {}
        self._declared_by: dict[str, bytes] = {}
        self._declarations: list[common_pb2.Skill] | None = None
        self._parts: dict[tuple[int, ...], router_pb2.Plan] = {}

    @property
    def exists(self) -> bool:
        return bool(self._online or self.known or self.document)

    @property
    def online(self) -> bool:
        return bool(self._online)

    def is_offered_only_by(self, agent_id: str) -> bool:
        groups = self._online.values()
        return self.online and all(
            agent.agent_id == agent_id for agents in groups for agent in agents.values()
        )

    def add_provider(self, key: str, agent: common_pb2.Agent, skill: common_pb2.Skill) -> bool:
        """Returns whether the declaration is a new one, or its sole agent may now call it."""
        declared = common_pb2.Skill(version=agent.version)
        declared.MergeFrom(skill)
        text = self._declared_by[key] = declared.SerializeToString(deterministic=True)
        is_new = text not in self._online
        if not is_new:
            first = next(iter(self._online[text].values())).agent_id
            is_new = first != agent.agent_id and self.is_offered_only_by(first)
        self._online.setdefault(text, {})[key] = agent
        return is_new

    def remove_provider(self, key: str) -> bool:
        """Returns whether nobody is left with its declaration."""
        text = self._declared_by.pop(key)
        del self._online[text][key]
        if self._online[text]:
            return False
        del self._online[text]
        return True

    def changed(self, *, declarations: bool) -> None:
        self._parts.clear()
        if declarations:
            self._declarations = None

    @property
    def declarations(self) -> list[common_pb2.Skill]:
        """After the operator's overrides. With nobody online, the last known ones."""
        if self._declarations is None:
            declared = [common_pb2.Skill.FromString(text) for text in sorted(self._online)]
            declared = declared or [known.skill for _, known in sorted(self.known.items())]
            if document := self.document:
                declared = [document.override(each) for each in declared] or [document.to_skill()]
            for skill in declared:
                skill.version = version_of(common_pb2.Agent(), skill)
            self._declarations = declared
        return self._declarations

    @property
    def away(self) -> list[common_pb2.Skill]:
        """The last declarations of versions that nobody offers now."""
        away = [skill for known in self.known.values() for skill in known.away]
        return list(map(self.document.override, away)) if self.document else away

    @property
    def departed(self) -> list[common_pb2.Agent]:
        """Agents that may only be restarting, after the operator's overrides."""
        departed = [agent for known in self.known.values() for agent in known.departed]
        if document := self.document:
            departed = list(map(deepcopy, departed))
            for agent in departed:
                agent.skills[0].CopyFrom(document.override(agent.skills[0]))
        return departed

    def part_of_plan(self, chosen: tuple[int, ...], drained: set[str]) -> router_pb2.Plan:
        """The chosen declarations and their providers, built once for all who see the same."""
        if chosen not in self._parts:
            part = router_pb2.Plan()
            groups = [agents for _, agents in sorted(self._online.items())]
            positions: dict[bytes, int] = {}
            for index in chosen:
                skill = self.declarations[index]
                position = positions.setdefault(skill.SerializeToString(), len(positions))
                if position == len(part.skills):
                    part.skills.append(skill)
                for _, agent in sorted(groups[index].items()) if groups else ():
                    provider = part.providers.add(agent=agent, skill_index=position)
                    provider.agent.drained = agent.agent_id in drained
            self._parts[chosen] = part
        return self._parts[chosen]
