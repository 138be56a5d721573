"""The agent whose skills are an MCP server's tools."""

from typing import Any

from agent_reach_sdk import AsyncTaskContext
from agent_reach_sdk._handlers import Handler
from agentreach.v1 import common_pb2
from reach_agents.mcp.calling import call_tool
from reach_agents.mcp.skills import Terms
from reach_agents.mcp.upstream import Upstream
from reach_agents.member import ChangingAgent

Skills = dict[str, common_pb2.Skill]


class _Tool(Handler):
    """Passes the payload whole, so that a tool may have an argument called `ctx`."""

    def __init__(self, member: Member, tool: str) -> None:
        super().__init__(self._run, "tool", {})
        self._member = member
        self._tool = tool

    def call(self, context: Any, payload_json: str) -> Any:
        return self._run(context, arguments=self._parse(payload_json or "{}"))

    async def _run(self, ctx: AsyncTaskContext, **call: Any) -> Any:
        return await call_tool(self._member.upstream, self._tool, ctx, call["arguments"])


class Member(ChangingAgent[common_pb2.Skill]):
    def __init__(self, agent_id: str, terms: Terms) -> None:
        super().__init__(agent_id)
        self.upstream: Upstream | None = None
        self._prefix = terms.prefix

    async def offer(self, wanted: Skills) -> list[str]:
        """Returns why the mesh refused some."""
        self._ready = True
        if not await self._try(wanted):
            return []
        kept = {name: skill for name, skill in wanted.items() if self.offers.get(name) == skill}
        if refusal := await self._try(kept):
            raise refusal
        return await self._add([skill for name, skill in wanted.items() if name not in kept])

    async def _add(self, skills: list[common_pb2.Skill]) -> list[str]:
        """By halves, since the registry takes all or none."""
        refusal = await self._try({**self.offers, **{skill.name: skill for skill in skills}})
        if refusal is None:
            return []
        if not (half := len(skills) // 2):
            return [f"tool {skill.name!r:.100} is left out: {refusal}" for skill in skills]
        return await self._add(skills[:half]) + await self._add(skills[half:])

    def _skill_of(self, offer: common_pb2.Skill) -> common_pb2.Skill:
        return offer

    def _handler_of(self, offer: common_pb2.Skill) -> Handler:
        return _Tool(self, offer.name.removeprefix(self._prefix))
