"""The catalogue as one caller sees it: which skill a name means, its plan, its listing. Pure."""

from agentreach.v1 import common_pb2, router_pb2
from agentreach.wire.operations import DEFAULT_OPERATION, local_name, tool_of
from reach_model.access import could_find
from reach_model.documents import Route
from reach_model.identity import Caller
from reach_model.plan import in_deciding_order
from reach_model.skills import name_problem
from reach_model.versions import parse_version
from reach_router.catalogue import Catalogue


class Planner:
    """Good until the catalogue changes. The skills that `operator` owns are never hidden."""

    def __init__(
        self, catalogue: Catalogue, caller: Caller, operator: Caller | None = None
    ) -> None:
        self._catalogue = catalogue
        self._caller = caller
        self._operator = operator
        self._local = catalogue.local.get(caller.subject, set())
        self._visible: dict[str, tuple[int, ...]] = {}

    def plan(self, requested: str) -> router_pb2.Plan:
        plan = router_pb2.Plan(requested=requested)
        if name_problem(requested):
            return plan
        plan.skill, plan.match = self._resolve(requested)
        rules = self._catalogue.rules.matching(self._caller.subject, plan.skill or requested)
        documents = [each.document for each in rules if plan.skill or isinstance(each.rule, Route)]
        plan.documents.extend(sorted(documents, key=lambda each: (each.kind, each.name)))
        if plan.skill:
            plan.MergeFrom(self._part(plan.skill))
            plan.departed.extend(self._departed(plan.skill))
            if away := self._catalogue.supplies[plan.skill].away:
                routes = self._routes(plan.skill)
                plan.away.extend(each for each in away if self._may_see(plan.skill, each, routes))
        else:
            near = self._catalogue.names.nearest(requested, self._leads_somewhere)
            plan.suggestions.extend(self._skills_named(near))
        return plan

    def names_in_order(self) -> list[str]:
        """The catalogue's, with the caller's local tools under the names that it calls them by."""
        names = self._catalogue.in_order
        return sorted({*names, *map(tool_of, self._local)} - self._local) if self._local else names

    def listing(self, name: str) -> router_pb2.SkillListing | None:
        name = self._own(name) or name
        if (listed := self.listed_declaration(name)) is None:
            return None
        part = self._part(name)
        by_version = sorted(part.skills, key=lambda skill: parse_version(skill.version))
        listing = router_pb2.SkillListing(
            skill=self._catalogue.supplies[name].declarations[listed],
            versions=list(dict.fromkeys(skill.version for skill in by_version)),
            agent_ids=sorted({provider.agent.agent_id for provider in part.providers}),
        )
        if name in self._local:
            listing.skill.name = tool_of(name)
        if not self._operates(name):
            listing.skill.ClearField("allowed_callers")
            listing.skill.ClearField("chain_json")
        return listing

    def listed_declaration(self, name: str) -> int | None:
        """Which of the skill's declarations its listing shows: the newest that is not private."""
        visible = self._declarations(name)
        if visible and self._is_own_shared_skill(name):
            return None
        if len(visible) < 2:
            return visible[0] if visible else None
        declarations = self._catalogue.supplies[name].declarations
        return max(reversed(visible), key=lambda at: parse_version(declarations[at].version))

    def _resolve(self, requested: str) -> tuple[str, router_pb2.NameMatch.ValueType]:
        catalogue, nothing = self._catalogue, ("", router_pb2.NAME_MATCH_UNSPECIFIED)
        if own := self._own(requested):
            return (own, router_pb2.NAME_MATCH_EXACT) if self._declarations(own) else nothing
        plain = requested.removesuffix(f"/{DEFAULT_OPERATION}")
        if plain != requested and requested not in catalogue.supplies:
            skill, match = self._resolve(plain)
            # Never exact, so that the plan is made again if a skill takes this very name.
            return skill, match and max(match, router_pb2.NAME_MATCH_ALIAS)
        # Nothing stands in for a skill that exists, or taking a route away would send its
        # calls to a neighbour.
        if requested in catalogue.supplies:
            found = self._can_find(requested)
            return (requested, router_pb2.NAME_MATCH_EXACT) if found else nothing
        if requested in catalogue.aliases:
            match, names = router_pb2.NAME_MATCH_ALIAS, [requested]
        elif names := catalogue.names.respelt(requested, self._leads_somewhere):
            match = router_pb2.NAME_MATCH_SPELLING
        else:
            match = router_pb2.NAME_MATCH_SIMILAR
            names = catalogue.names.similar(requested, self._leads_somewhere)
        skills = self._skills_named(names)
        if len(skills) != 1:
            return nothing
        if match == router_pb2.NAME_MATCH_SIMILAR:
            departed = (agent.skills[0] for agent in self._departed(skills[0]))
            declared = (*self._part(skills[0]).skills, *departed)
            if any(each.scope != common_pb2.SCOPE_READ_ONLY for each in declared):
                return nothing
        return skills[0], match

    def _skills_named(self, names: list[str]) -> list[str]:
        """The skills that these names or aliases stand for and that the caller can find."""
        catalogue = self._catalogue
        skills = (
            skill
            for name in names
            for skill in ([name] if name in catalogue.supplies else sorted(catalogue.aliases[name]))
        )
        return [skill for skill in dict.fromkeys(skills) if self._can_find(skill)]

    def _can_find(self, name: str) -> bool:
        return bool(self._declarations(name) or self._departed(name))

    def _departed(self, name: str) -> list[common_pb2.Agent]:
        supply = self._catalogue.supplies.get(name)
        if not (departed := supply.departed if supply else []):
            return []
        routes = self._routes(name)
        return [each for each in departed if self._may_see(name, each.skills[0], routes)]

    def _own(self, tool: str) -> str:
        """The caller's local tool of that name, if it has one."""
        if not self._local:
            return ""
        name = local_name(self._caller.subject, tool)
        return name if name in self._local else ""

    def _is_own_shared_skill(self, name: str) -> bool:
        """Nobody else offers it, and an agent is never routed to itself."""
        return (
            name not in self._local
            and not self._operates(name)
            and self._catalogue.supplies[name].is_offered_only_by(self._caller.subject)
        )

    def _may_see(self, name: str, skill: common_pb2.Skill, routes: list[Route]) -> bool:
        if self._local and self._own(name):
            return False
        if skill.local_to == self._caller.subject:
            if name not in self._local:
                return False
        elif name in self._local:  # Another provider of that name must not get its calls.
            return False
        return self._operates(name) or could_find(routes, skill, self._caller)

    def _leads_somewhere(self, name: str) -> bool:
        return bool(self._skills_named([name]))

    def _operates(self, name: str) -> bool:
        return self._operator is not None and self._operator.owns(name)

    def _declarations(self, name: str) -> tuple[int, ...]:
        """The positions of the declarations that are not private to the caller."""
        if name not in self._visible:
            supply = self._catalogue.supplies.get(name)
            routes = self._routes(name)
            self._visible[name] = tuple(
                index
                for index, skill in enumerate(supply.declarations if supply else ())
                if self._may_see(name, skill, routes)
            )
        return self._visible[name]

    def _routes(self, name: str) -> list[Route]:
        rules = self._catalogue.rules.matching(self._caller.subject, name)
        routes = [each.rule for each in rules if isinstance(each.rule, Route)]
        return in_deciding_order(routes) if len(routes) > 1 else routes

    def _part(self, name: str) -> router_pb2.Plan:
        supply = self._catalogue.supplies[name]
        return supply.part_of_plan(self._declarations(name), self._catalogue.drained)
