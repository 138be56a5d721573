"""Turns a tree into what each agent offers."""

from dataclasses import dataclass, field
from pathlib import Path

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.operations import DEFAULT_OPERATION
from reach_agents.host.frames import Frame
from reach_agents.host.inspector import Inspector
from reach_agents.host.tree import Code, Entry, Tree
from reach_model.skills import check_agent

_INDIRECT = {"$ref", "allOf", "anyOf", "oneOf"}  # A schema may state its inputs under these.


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


def catalogue_of(tree: Tree, inspector: Inspector) -> Catalogue:
    catalogue = Catalogue(problems=[*tree.problems, *inspector.broken.values()])
    taken: dict[str, Path] = {}
    members = {entry.agent_id for entry in tree.entries}
    for entry in tree.entries:
        loaded = inspector.loaded.get(entry.code.file) if entry.code else None
        agent_id, offers = _offers(entry, loaded, catalogue.problems)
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


def _offers(
    entry: Entry, loaded: tuple[Code, Frame] | None, problems: list[str]
) -> tuple[str, list[Offer]]:
    if loaded:
        code, name, operations = loaded[0], loaded[1]["name"], loaded[1]["operations"]
    else:
        # A broken local tool keeps its name, or its calls would go to a shared tool.
        code, name = None, entry.manifest[0].name if entry.manifest else entry.folder.name
        operations = {DEFAULT_OPERATION: ""} if entry.is_local else {}
    offers = []
    for operation, declared in operations.items():
        signature = common_pb2.Skill.FromString(bytes.fromhex(declared))
        skill = entry.declare(operation, signature, name)
        offers.append(Offer(skill, entry.folder, operation, code))
        if code and code == entry.code and (problem := _disagreement(skill, signature)):
            problems.append(f"{code.file}: {skill.name!r} {problem}")
    return entry.agent_id or name, offers


def _disagreement(skill: common_pb2.Skill, signature: common_pb2.Skill) -> str | None:
    """Why a call that fits the manifest could still be refused by the handler's parameters."""
    if signature.input_schema_json in ("", skill.input_schema_json):
        return None
    taken, stated = (jsontext.loads(each.input_schema_json) for each in (signature, skill))
    inputs = stated.get("properties", {})
    if stated.keys() & _INDIRECT:
        return None
    defaults = [
        name for name, each in inputs.items() if isinstance(each, dict) and "default" in each
    ]
    if missing := {*taken.get("required", ())} - {*stated.get("required", ()), *defaults}:
        return f"needs the input {min(missing)!r}, which its manifest neither requires nor fills in"
    extra = inputs.keys() - taken.get("properties", {}).keys()
    if extra and taken.get("additionalProperties") is False:
        return f"has no parameter for the input {min(extra)!r} of its manifest"
    return None


def _check(agent_id: str, offers: list[Offer], taken: dict[str, Path]) -> None:
    if offers:
        check_agent(common_pb2.Agent(agent_id=agent_id, skills=[each.skill for each in offers]))
    for name in (offer.skill.name for offer in offers):
        if name in taken:
            raise ReachError("SKILL_CONFLICT", f"{name!r} is already offered by {taken[name]}")
