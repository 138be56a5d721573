"""The skills planner.plan and planner.repair."""

import asyncio
from typing import Any

from agent_reach_sdk import AsyncAgent, ReachError
from reach_agents.planner import drafting
from reach_agents.planner.drafting import Offered
from reach_agents.planner.model import Model, Unusable

TRIES = 2


def planner(agent_id: str, model: Model) -> AsyncAgent:
    """Open to every caller: it only answers, and what it plans runs with the caller's rights."""
    agent = AsyncAgent(agent_id=agent_id, agent_name="Planner", max_concurrency=8)

    @agent.skill("planner.plan", scope="read_only", allowed_callers=["*"])
    async def plan(request: str, skills: list[Offered]) -> Any:
        """Order the given skills into a chain that does the request."""
        errors: dict[str, str] = {}
        for _ in range(TRIES):
            try:
                return await _draft(model, request, skills, errors)
            except Unusable as problem:
                errors = {"errors": str(problem)}
        raise ReachError("NO_PLAN", f"the model's plan failed the checks twice: {errors['errors']}")

    @agent.skill("planner.repair", scope="read_only", allowed_callers=["*"])
    async def repair(
        skill: str, payload: Any, error: Any, description: str = "", input_schema: Any = None
    ) -> Any:
        """Correct the arguments of a call that was refused."""
        facts = {"skill": skill, "description": description, "schema": input_schema}
        facts |= {"payload": payload, "error": error}
        try:
            return await model.ask(
                drafting.REPAIRING, facts, drafting.repairing_schema(input_schema)
            )
        except Unusable as problem:
            raise ReachError("NO_PLAN", str(problem)) from None

    return agent


async def _draft(model: Model, request: str, skills: list[Offered], errors: dict[str, str]) -> Any:
    facts = drafting.ordering_facts(request, skills) | errors
    order = await model.ask(drafting.ORDERING, facts, drafting.ordering_schema(request, skills))
    if not (steps := drafting.read_order(order, request, skills)):
        raise ReachError("NO_PLAN", "none of the skills that were found does what you asked")

    async def arguments(step: drafting.Step) -> Any:
        if not step.takes_arguments:
            return {}
        facts = drafting.extracting_facts(step) | errors
        return await model.ask(drafting.EXTRACTING, facts, drafting.extracting_schema(step))

    return drafting.to_chain(steps, await asyncio.gather(*map(arguments, steps)))
