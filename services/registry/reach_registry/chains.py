"""Compiles the chains of an Apply against the skills that the mesh will know afterwards. Pure."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from agentreach.v1.common_pb2 import Document, Skill
from agentreach.wire.errors import ReachError
from reach_model import documents, skills
from reach_model.chain import Chain
from reach_model.chain_compile import compile_chain
from reach_model.manifest import SkillDocument
from reach_model.versions import UNVERSIONED, in_range, parse_version
from reach_registry.catalog import Catalog, DocumentId


def with_compiled_chains(
    wanted: Mapping[DocumentId, Document], catalog: Catalog
) -> Mapping[DocumentId, Document]:
    if not any(kind == "chain" for kind, _ in wanted):
        return wanted
    chains, manifests = dict(catalog.chains), dict(catalog.dictionary)
    for (kind, name), document in wanted.items():
        if isinstance(model := documents.parse(document), Chain):
            chains[name] = model
        elif isinstance(model, SkillDocument) and kind == "skill":
            manifests[name] = model
    offering: dict[str, dict[str, Chain]] = {}
    for chain in chains.values():
        offering.setdefault(chain.skill_name, {})[chain.name] = chain

    def lookup(name: str, version: str) -> Skill | None:
        declared = [chain.to_skill() for chain in offering.get(name, {}).values()]
        declared = declared or _declared_by_agents(name, catalog)
        if manifest := manifests.get(name):
            declared = [manifest.override(each) for each in declared] or [manifest.to_skill()]
        fitting = (each for each in declared if in_range(each.version or UNVERSIONED, version))
        return max(
            fitting, key=lambda each: parse_version(each.version or UNVERSIONED), default=None
        )

    compiled = dict(wanted)
    for skill_name in _inner_first(offering):
        for name, chain in offering.get(skill_name, {}).items():
            if ("chain", name) in wanted:
                _check_alone(chain, offering[skill_name], catalog)
                offering[skill_name][name] = done = compile_chain(chain, lookup)
                compiled["chain", name] = documents.to_document("chain", done)
    return compiled


def _declared_by_agents(name: str, catalog: Catalog) -> list[Skill]:
    """By those that are online, or else by the last one."""
    online = []
    for key, (agent, skill, _) in catalog.offers.get(name, {}).items():
        if key in catalog.agents:
            online.append(declared := Skill())
            declared.CopyFrom(skill)
            declared.version = skills.version_of(agent, skill)
    known = catalog.known_skill(name) if name in catalog.offers else None
    return online or ([known.skill] if known else [])


def _inner_first(offering: Mapping[str, Mapping[str, Chain]]) -> list[str]:
    calls = {
        name: {called for chain in chains.values() for called in chain.called_skills}
        for name, chains in offering.items()
    }
    try:
        return list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        message = f"chains call each other in a cycle: {' <- '.join(error.args[1])}"
        raise ReachError("INVALID_DOCUMENT", message) from None


def _check_alone(chain: Chain, siblings: Mapping[str, Chain], catalog: Catalog) -> None:
    """Two providers of one name and version share its calls, so they must do the same."""
    name = chain.skill_name
    if any(key in catalog.agents for key in catalog.offers.get(name, {})):
        cause = f"an agent offers a skill named {name!r}"
    elif any(o.name != chain.name and o.version == chain.version for o in siblings.values()):
        cause = f"another chain offers this version of {name!r}"
    else:
        return
    raise ReachError("INVALID_DOCUMENT", f"chain {chain.name!r}: {cause}")
