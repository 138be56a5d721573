"""What the bridge's agent declares to a registry that takes all of its skills or none."""

import pytest

from agent_reach_sdk import ReachError
from agentreach.v1.common_pb2 import Skill
from reach_agents.mcp.member import Member
from reach_agents.mcp.skills import Terms


class Registering(Member):
    away = False

    async def register(self):
        if self.away:
            raise ReachError("UNAVAILABLE", "the registry is away", retryable=True)
        names = [skill.name for skill in self._describe(ready=True).skills]
        if "taken" in names:
            raise ReachError("SKILL_CONFLICT", "another agent offers it")
        self.listed = names


async def test_a_refused_tool_that_appears_in_an_outage_holds_back_no_other():
    member = Registering("shop", Terms())
    assert await member.offer({"old": Skill(name="old")}) == []
    wanted = {name: Skill(name=name) for name in ("old", "taken", "new")}
    member.away = True
    with pytest.raises(ReachError, match="away"):
        await member.offer(wanted)
    member.away = False
    [problem] = await member.offer(wanted)
    assert "'taken' is left out" in problem
    assert member.listed == ["old", "new"]
