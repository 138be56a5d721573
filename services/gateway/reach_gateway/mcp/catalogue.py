"""What one caller may find, asked of the router with that caller's token."""

import asyncio
import time
from contextlib import aclosing, suppress

from agent_reach_sdk._tools import _LOOKS_RENAMED
from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import is_outage
from reach_gateway.mcp import tools
from reach_gateway.mesh import Mesh

# A declaration only shapes a call; the executor authorizes each one afresh.
FRESH_S = 1.0
REFRESH_PATIENCE_S = 1.0
MAX_REMEMBERED = 10_000


def remember[Key, Value](memory: dict[Key, Value], key: Key, value: Value) -> None:
    if key not in memory and len(memory) >= MAX_REMEMBERED:
        del memory[next(iter(memory))]
    memory[key] = value


class Catalogue:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._renamed: dict[str, str] = {}  # the same for every caller, and shown to none
        self._declared: dict[tuple[str, str], tuple[float, common_pb2.Skill]] = {}

    async def listed(self, token: str) -> list[common_pb2.Skill] | None:
        """The skills that can run now, or None if there are too many to list."""
        skills = []
        async with aclosing(self._mesh.listings(token)) as listings:
            async for listing in listings:
                if listing.agent_ids:
                    skills.append(listing.skill)
                if len(skills) > tools.MAX_LISTED_SKILLS:
                    return None
        return skills

    async def skill_of(self, tool: str, token: str) -> common_pb2.Skill | None:
        name = await self._first_name(tool, token) if _LOOKS_RENAMED.search(tool) else tool
        try:
            return await self.declaration(name, token) if name else None
        except ReachError as error:
            if error.reason in ("UNKNOWN_SKILL", "INVALID_ARGUMENT"):
                return None
            raise

    async def declaration(self, name: str, token: str) -> common_pb2.Skill:
        """By the exact name. While the router is away, the last one known."""
        key, now = (token, name), time.monotonic()
        until, known = self._declared.get(key, (0.0, None))
        if known is None:
            return await self._fetch(name, token)
        if now >= until:
            self._declared[key] = now + FRESH_S, known
            try:
                with suppress(TimeoutError):
                    return await asyncio.wait_for(self._fetch(name, token), REFRESH_PATIENCE_S)
            except ReachError as error:
                if not is_outage(error):
                    self._declared.pop(key, None)
                    raise
        return known

    async def _fetch(self, name: str, token: str) -> common_pb2.Skill:
        skill = await self._mesh.describe(name, token)
        remember(self._declared, (token, name), (time.monotonic() + FRESH_S, skill))
        return skill

    async def _first_name(self, tool: str, token: str) -> str | None:
        if tool not in self._renamed:
            async with aclosing(self._mesh.listings(token)) as listings:
                async for listing in listings:
                    if tools.name_of(listing.skill.name) == tool:
                        remember(self._renamed, tool, listing.skill.name)
                        break
        return self._renamed.get(tool)
