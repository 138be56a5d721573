"""Keeps an agent's skills in step with an MCP server, through list changes and restarts."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from agent_reach_sdk import ReachError
from agentreach.wire.credentials import Target
from agentreach.wire.tasks import first_to_end
from reach_agents.mcp.member import Member
from reach_agents.mcp.skills import Terms, skill_of
from reach_agents.mcp.upstream import Transport, Upstream

START_TIMEOUT_S = 120.0  # `npx` and `uvx` download the server first
POLL_S = 15.0  # for a server that tells nobody of changes
FIRST_PAUSE_S = 0.2
LONGEST_PAUSE_S = 10.0


class Bridge:
    def __init__(
        self,
        transport: Callable[[], Transport],
        target: Target,
        *,
        agent_id: str,
        terms: Terms,
        on_problem: Callable[[str], object],
        on_serving: Callable[[str, int], object],
    ) -> None:
        """Without an `agent_id` it takes the server's name. `on_serving` gets it, and a count."""
        self._transport = transport
        self._target = target
        self._agent_id = agent_id
        self._terms = terms
        self._on_problem = on_problem
        self._on_serving = on_serving
        self._member: Member | None = None
        self._served = False
        self._problems: list[str] = []

    async def run(self) -> NoReturn:
        """Raises if the first connection fails, which is likely to be a mistake in the command."""
        pause_s = FIRST_PAUSE_S
        while True:
            started = time.monotonic()
            try:
                await self._serve_one_connection()
            except Exception as failure:  # The SDK passes on whatever its transport raises.
                cause = _cause(failure)
                if not self._served:
                    raise cause from None
                self._report([f"{cause.message}; trying again"])
            if time.monotonic() - started > LONGEST_PAUSE_S:
                pause_s = FIRST_PAUSE_S
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    def hurry(self) -> None:
        """Ends a leave() without waiting for running calls."""
        if self._member is not None:
            self._member.hurry()

    async def leave(self) -> None:
        """Lets running calls finish, so call it while run() still runs."""
        if self._member is not None:
            await self._member.close()

    async def _serve_one_connection(self) -> None:
        upstream = Upstream(self._transport())
        async with asyncio.timeout(START_TIMEOUT_S) as starting, upstream.client as client:
            starting.reschedule(None)
            if self._member is None:
                name = client.server_info.name if client.server_info else "mcp-server"
                self._member = Member(self._agent_id or name, self._terms)
                await self._member.join(self._target)
            member = self._member
            member.upstream = upstream
            try:
                await first_to_end(self._follow(member, upstream), upstream.listen())
            finally:
                member.upstream = None
                with suppress(ReachError):
                    await member.set_ready(False)

    async def _follow(self, member: Member, upstream: Upstream) -> NoReturn:
        settled = False
        while True:
            skills = map(partial(skill_of, terms=self._terms), await upstream.tools())
            wanted = {skill.name: skill for skill in skills}
            before, refused = member.offers if settled else None, []
            if wanted != before and not member.closed:
                try:
                    refused = await member.offer(wanted)
                    settled = True
                except ReachError as error:
                    if not self._served:
                        raise
                    settled, refused = False, [f"the mesh is not up to date: {error}"]
            self._report(upstream.problems + refused)
            if settled and member.offers != before:
                self._served = True
                self._on_serving(member.agent_id, len(member.offers))
            with suppress(TimeoutError):
                await asyncio.wait_for(upstream.look.wait(), POLL_S)

    def _report(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._problems:
                self._on_problem(problem)
        self._problems = problems


def _cause(failure: BaseException) -> ReachError:
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    if isinstance(failure, ReachError):
        return failure
    if isinstance(failure.__cause__, Exception) and str(failure.__cause__):
        failure = failure.__cause__
    why = str(failure) or type(failure).__name__
    return ReachError("UNAVAILABLE", f"the MCP server does not answer: {why}")
