"""Whether an agent may register what it declares. Pure."""

import re
from collections.abc import Iterable

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, Agent, Skill
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MIB
from reach_model import endpoints, skills
from reach_model.identity import Caller
from reach_model.names import NameIndex
from reach_model.patterns import matches_any
from reach_registry.catalog import Catalog

MAX_AGENT_BYTES = 16 * MIB
MAX_HEARTBEAT_MS = 3600 * 1000
_ID = re.compile(r"[\w.:@-]{1,128}", re.ASCII)


def check_id(what: str, text: str) -> None:
    if not _ID.fullmatch(text):
        message = f"{what} must be 1 to 128 letters, digits or . _ - : @, not {text[:140]!r}"
        raise ReachError("INVALID_ARGUMENT", message)


def acting_for(caller: Caller, agent_id: str) -> str:
    """The agent that a request is about: the caller, unless an admin names another."""
    if agent_id not in ("", caller.subject) and not caller.has_role("admin"):
        message = f"this token belongs to {caller.subject!r}, not to the agent {agent_id!r}"
        raise ReachError("PERMISSION_DENIED", message)
    return agent_id or caller.subject


def may_provide(caller: Caller, name: str) -> bool:
    return caller.has_role("admin") or matches_any(caller.provides, name)


def check_declaration(agent: Agent, caller: Caller) -> None:
    if (size := agent.ByteSize()) > MAX_AGENT_BYTES:
        message = f"the agent's manifest is {size:,} bytes; the limit is {MAX_AGENT_BYTES:,}"
        raise ReachError("TOO_LARGE", message)
    if agent.heartbeat_interval_ms > MAX_HEARTBEAT_MS:
        raise ReachError("INVALID_ARGUMENT", "the heartbeat interval must be at most one hour")
    check_id("instance_id", agent.instance_id)
    # A compensation runs with the caller's rights, so an agent cannot name another's skill.
    for name in (
        name for skill in agent.skills for name in (skill.name, skill.compensate or skill.name)
    ):
        if not may_provide(caller, name):
            message = (
                f"the token of {caller.subject!r} may not provide the skill {name!r}; "
                f"issue one with `reach token {caller.subject} --provides PATTERN`"
            )
            raise ReachError("PERMISSION_DENIED", message)
    skills.check_agent(agent)


def check_endpoint(agent: Agent, allowed: endpoints.AllowList, catalog: Catalog) -> None:
    """A host name may not resolve yet, or here; the executor checks it when it connects."""
    if agent.endpoint and (endpoint := endpoints.parse(agent.endpoint)).is_ip:
        own = [
            (host.strip("[]"), int(port))
            for replica in catalog.replicas.values()
            for address in (replica.address, replica.metrics_address)
            for host, _, port in [address.rpartition(":")]
            if port.isdecimal()
        ]
        allowed.check(endpoint.host, endpoint.host, endpoint.port, own)


def newly_declared(agent: Agent, before: Agent | None) -> list[Skill]:
    """What a process already offers is not judged again when it only reports its readiness."""
    if before is None or before.version != agent.version:
        return list(agent.skills)
    old = {skill.name: skill for skill in before.skills}
    return [skill for skill in agent.skills if old.get(skill.name) != skill]


def check_dictionary(declared: Iterable[Skill], caller: Caller, catalog: Catalog) -> None:
    if not any(settings.strict_dictionary for settings in catalog.settings.values()):
        return
    name = next((skill.name for skill in declared if skill.name not in catalog.dictionary), None)
    if name is None:
        return
    # Hints come only from names that the caller could register, so that none is revealed.
    index, standard = NameIndex(), {}
    for entry_name, entry in catalog.dictionary.items():
        if may_provide(caller, entry_name):
            standard.update(dict.fromkeys((entry_name, *entry.aliases), entry_name))
    for spelling in standard:
        index.add(spelling)
    nearest = [name] if name in standard else index.nearest(name)
    hint = f"did you mean {standard[nearest[0]]!r}?" if nearest else "add a `skill` document for it"
    raise ReachError("NOT_IN_DICTIONARY", f"{name!r} is not in the capability dictionary; {hint}")


def check_conflicts(
    agent: Agent, declared: Iterable[Skill], caller: Caller, catalog: Catalog
) -> None:
    """Processes of one agent never conflict: that is an upgrade under way."""
    chains = {chain.skill_name for chain in catalog.chains.values()}
    for skill in declared:
        if skill.name in chains:
            raise ReachError("SKILL_CONFLICT", f"{skill.name!r} is the name of a chain")
        version = skills.version_of(agent, skill)
        for key, (rival, theirs, _) in catalog.offers.get(skill.name, {}).items():
            if (
                key not in catalog.agents
                or rival.agent_id == agent.agent_id
                or _contract(theirs) == _contract(skill)
                or skills.version_of(rival, theirs) != version
                or (difference := skills.conflict(skill, theirs)) is None
            ):
                continue
            if caller.owns(skill.name):
                what = f"conflicts with what {rival.agent_id!r} offers: {difference}"
            else:
                what = "is already offered with another scope or schema"
            message = f"the skill {skill.name!r} {what}; match it, or declare another version"
            raise ReachError("SKILL_CONFLICT", message)


def _contract(skill: Skill) -> tuple[bool, str, str]:
    return skill.scope == SCOPE_READ_ONLY, skill.input_schema_json, skill.output_schema_json
