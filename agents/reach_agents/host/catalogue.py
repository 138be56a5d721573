"""Turns a tree into what each agent offers, importing every handler once to check it."""

from dataclasses import dataclass, field
from pathlib import Path

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.operations import DEFAULT_OPERATION
from reach_agents.host.frames import Frame
from reach_agents.host.pool import Pool
from reach_agents.host.process import Process
from reach_agents.host.tree import Code, Entry, Tree
from reach_model.skills import check_agent


@dataclass(frozen=True)
class Offer:
    skill: common_pb2.Skill
    folder: Path
    operation: str
    code: Code | None  # None: its calls fail


@dataclass
class Catalogue:
    # By agent id, then by skill name.
    agents: dict[str, dict[str, Offer]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @property
    def offers(self) -> list[Offer]:
        return [offer for offers in self.agents.values() for offer in offers.values()]


class Inspector:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loaded: dict[Code, Frame] = {}
        # Tried again only once saved again, so that an import that hangs holds up one reload.
        self._broken: dict[Code, str] = {}

    async def catalogue(self, tree: Tree) -> Catalogue:
        catalogue = Catalogue(problems=list(tree.problems))
        await self._load([entry.code for entry in tree.entries if entry.code])
        catalogue.problems += self._broken.values()
        taken: dict[str, Path] = {}
        members = {entry.agent_id for entry in tree.entries}
        for entry in tree.entries:
            agent_id, offers = self._offers(entry)
            try:
                if offers and not entry.agent_id and agent_id in members:
                    raise ReachError("SKILL_CONFLICT", f"{agent_id!r} is already an agent's name")
                _check(agent_id, offers, taken)
            except ReachError as error:
                catalogue.problems.append(f"{entry.folder}: {error.message}")
                continue
            for offer in offers:
                taken[offer.skill.name] = entry.folder
                catalogue.agents.setdefault(agent_id, {})[offer.skill.name] = offer
        return catalogue

    async def _load(self, codes: list[Code]) -> None:
        """One process takes them in turn, since a tree may have hundreds."""
        self._loaded = {code: self._loaded[code] for code in codes if code in self._loaded}
        self._broken = {code: self._broken[code] for code in codes if code in self._broken}
        new = [code for code in codes if code not in self._loaded and code not in self._broken]
        if not all(code.from_config for code in codes):
            self._pool.imports = ["agent_reach_sdk._schemas"]
        process: Process | None = None
        try:
            for code in new:
                if process is None or not process.alive:
                    process = await self._pool.blank()
                try:
                    self._loaded[code] = await process.load(self._pool.root, code)
                except ReachError as error:
                    self._broken[code] = error.message
        finally:
            if process is not None:
                process.kill()

    def _offers(self, entry: Entry) -> tuple[str, list[Offer]]:
        code = entry.code if entry.code in self._loaded else None
        if code:
            name, operations = self._loaded[code]["name"], self._loaded[code]["operations"]
        else:
            # A broken local tool keeps its name, or its calls would go to a shared tool.
            name = entry.manifest[0].name if entry.manifest else entry.folder.name
            operations = {DEFAULT_OPERATION: ""} if entry.is_local else {}
        offers = []
        for operation, declared in operations.items():
            signature = common_pb2.Skill.FromString(bytes.fromhex(declared))
            skill = entry.declare(operation, signature, name)
            offers.append(Offer(skill, entry.folder, operation, code))
        return entry.agent_id or name, offers


def _check(agent_id: str, offers: list[Offer], taken: dict[str, Path]) -> None:
    if offers:
        check_agent(common_pb2.Agent(agent_id=agent_id, skills=[each.skill for each in offers]))
    for name in (offer.skill.name for offer in offers):
        if name in taken:
            raise ReachError("SKILL_CONFLICT", f"{name!r} is already offered by {taken[name]}")
