"""Plans a chain from a sentence. Nothing that the planner says is trusted."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from agentreach.v1 import common_pb2, executor_pb2, router_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.limits import MAX_TEXT_CHARS
from agentreach.wire.names import CHAIN_AGENT

PLANNER = "planner.plan"
OFFERED_SKILLS = 5
SEARCHED_SKILLS = 20  # some are offline, or the planner's own


class PlanStep(msgspec.Struct, frozen=True):
    """`values` are constants, and `inputs` name results of earlier steps."""

    name: str
    skill: str
    reason: str = ""
    values: dict[str, Any] = {}
    inputs: dict[str, str] = {}
    after: tuple[str, ...] = ()


class _Answer(msgspec.Struct):
    steps: tuple[PlanStep, ...]


@dataclass(frozen=True)
class Plan:
    text: str
    steps: tuple[PlanStep, ...]
    writes: frozenset[str]  # the skills among its steps that are not read_only

    def __str__(self) -> str:
        lines = []
        for number, step in enumerate(self.steps, 1):
            constants = (f"{name}={jsontext.dumps(each)}" for name, each in step.values.items())
            arguments = ", ".join([*constants, *map("=".join, step.inputs.items())])
            mark = " [writes]" if step.skill in self.writes else ""
            lines.append(f"{number}. {step.skill}({arguments}){mark}: {step.reason}")
        # A line break or a terminal's escape in the planner's words could hide a step.
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)

    def to_request(self) -> executor_pb2.SubmitRequest:
        return executor_pb2.SubmitRequest(
            chain_json=jsontext.dumps({"steps": self.steps}),
            # So that the mesh itself holds a plan to what was shown, if a skill has changed since.
            context_json="" if self.writes else '{"mode": "read_only"}',
            reason=self.text[:MAX_TEXT_CHARS],
            idempotency_key=new_id(),
        )


Confirm = bool | Callable[[Plan], bool | Awaitable[bool]]


class NoPlanner(ReachError):
    """`found` holds the search results, for the caller to choose from."""

    def __init__(self, found: Sequence[Any]) -> None:
        how = "start one with `reach planner --url http://HOST/v1 --model NAME`"
        super().__init__("NO_PLANNER", f"no planner is online; {how}")
        self.found = found


async def make_plan(
    text: str,
    found: Sequence[Any],
    describe: Callable[[str], Awaitable[router_pb2.SkillListing]],
    invoke: Callable[[str, object], Awaitable[Any]],
) -> Plan:
    """`found` are the search results for the text."""
    found = [skill for skill in found if not skill.name.startswith("planner.")]
    names = [skill.name for skill in found if skill.online][:OFFERED_SKILLS]
    found = found[:OFFERED_SKILLS]
    try:
        if not (await describe(PLANNER)).agent_ids:
            raise NoPlanner(found)
    except ReachError as error:
        raise (NoPlanner(found) if error.reason == "UNKNOWN_SKILL" else error) from None
    if not names:
        raise ReachError("NO_PLAN", "no skill that is online and open to you matches that")
    offered = await asyncio.gather(*map(describe, names))
    answer = await invoke(PLANNER, {"request": text, "skills": [_offer(each) for each in offered]})
    return _checked(text, answer, [listing.skill for listing in offered])


def _offer(listing: router_pb2.SkillListing) -> dict[str, Any]:
    skill = listing.skill
    avoid = skill.avoid_when and f"Not for: {skill.avoid_when}"
    return {
        "name": skill.name,
        "description": " ".join(filter(None, (skill.description, skill.usage_hint, avoid))),
        "scope": "read_only" if skill.scope == common_pb2.SCOPE_READ_ONLY else "write",
        "ready_made": CHAIN_AGENT in listing.agent_ids,
        "input_schema": jsontext.loads(skill.input_schema_json or "null"),
        "output_schema": jsontext.loads(skill.output_schema_json or "null"),
    }


def _checked(text: str, answer: Any, offered: Iterable[common_pb2.Skill]) -> Plan:
    """Keeps only the fields that are shown, so that nothing can run unseen."""
    try:
        steps = msgspec.convert(answer, _Answer).steps
    except msgspec.ValidationError as error:
        raise ReachError("NO_PLAN", f"the planner's answer is not a plan: {error}") from None
    scopes = {skill.name: skill.scope for skill in offered}
    if foreign := [step.skill for step in steps if step.skill not in scopes]:
        raise ReachError("NO_PLAN", f"the planner named {foreign[0]!r:.100}, which was not offered")
    writes = {step.skill for step in steps if scopes[step.skill] != common_pb2.SCOPE_READ_ONLY}
    return Plan(text, steps, frozenset(writes))


def check_confirmed(plan: Plan, confirmed: object) -> None:
    if plan.writes and confirmed is not True:
        raise ReachError("NOT_CONFIRMED", f"this plan writes, and was not confirmed:\n{plan}")
