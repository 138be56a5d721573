"""Keeps the mesh in step with a folder."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from agentreach.wire.credentials import Target
from agentreach.wire.errors import ReachError
from reach_agents.host.catalogue import Catalogue, Offer, catalogue_of
from reach_agents.host.inspector import Inspector
from reach_agents.host.member import Member
from reach_agents.host.pool import Pool
from reach_agents.host.snapshot import Snapshot, snapshot
from reach_agents.host.tree import Tree

POLL_S = 0.25
POLL_SHARE = 0.02  # of a core, so that a large tree is polled less often
SETTLE_S = 0.1  # an editor or a copy writes in several steps
RETRY_S = 5.0
RETRY_REFUSED_S = 60.0  # such as a name that another agent may give up
JOINING_AT_ONCE = 8


async def read_folder(pool: Pool, tools_id: str) -> Catalogue:
    tree, inspector = Tree(pool.root, snapshot(pool.root), tools_id), Inspector(pool)
    await inspector.inspect(tree.codes)
    await inspector.finish()
    return catalogue_of(tree, inspector)


class Host:
    def __init__(
        self,
        root: Path,
        *,
        tools_id: str,
        workers: int,
        target_of: Callable[[str], Target],
        on_problem: Callable[[str], object],
        on_serving: Callable[[int, int], object],
    ) -> None:
        """`on_serving` gets the numbers of skills and agents, after each change."""
        self._root = root
        self._tools_id = tools_id
        self._workers = workers
        self._target_of = target_of
        self._on_problem = on_problem
        self._on_serving = on_serving
        self._pool = Pool(root)
        self._inspector = Inspector(self._pool)
        self._members: dict[str, Member] = {}
        self._leaving: dict[Member, asyncio.Task[None]] = {}
        self._joining = asyncio.Semaphore(JOINING_AT_ONCE)
        self._files: Snapshot = {}
        self._catalogue = Catalogue()
        self._importing = False  # The catalogue lacks a handler that is slow to import.
        self._reported: set[str] = set()
        self._retry_at = math.inf

    async def start(self) -> None:
        """Raises if no agent can join the mesh, which an edit to the folder would not mend."""
        while True:
            failures = await self._reload(await asyncio.to_thread(snapshot, self._root))
            if len(failures) < len(self._catalogue.agents) or not self._importing:
                break
            await asyncio.sleep(POLL_S)
        if failures and len(failures) == len(self._catalogue.agents):
            raise failures[0]
        self._announce()

    async def follow(self) -> NoReturn:
        while True:
            started = time.monotonic()
            files = await asyncio.to_thread(snapshot, self._root)
            pause_s = max(POLL_S, (time.monotonic() - started) / POLL_SHARE)
            if files != self._files:
                await asyncio.sleep(SETTLE_S)
                if files == await asyncio.to_thread(snapshot, self._root):
                    await self._reload(files)
                    self._announce()
            elif self._inspector.has_news:
                await self._reload(files)
                self._announce()
            elif time.monotonic() > self._retry_at:
                before = self._counts()
                await self._publish()
                if self._counts() != before:
                    self._announce()
            self._pool.trim()
            await asyncio.sleep(min(pause_s, RETRY_S))

    def hurry(self) -> None:
        """Ends a close() without waiting for running tasks."""
        for member in (*self._members.values(), *self._leaving):
            member.hurry()

    async def close(self, drain_s: float) -> None:
        asyncio.get_running_loop().call_later(drain_s, self.hurry)
        closing = [member.close(drain_timeout=drain_s) for member in self._members.values()]
        try:
            await asyncio.gather(*closing, *self._leaving.values())
        finally:
            await self._inspector.close()
            await self._pool.close()

    def _counts(self) -> tuple[int, int]:
        sizes = [len(member.offers) for member in self._members.values() if member.offers]
        return sum(sizes), len(sizes)

    def _announce(self) -> None:
        if not self._importing:
            self._on_serving(*self._counts())

    async def _reload(self, files: Snapshot) -> list[ReachError]:
        tree = await asyncio.to_thread(Tree, self._root, files, self._tools_id)
        await self._inspector.inspect(tree.codes)
        self._files, self._catalogue = files, catalogue_of(tree, self._inspector)
        self._importing = self._inspector.busy
        self._pool.serve_only({offer.code for offer in self._catalogue.offers if offer.code})
        return await self._publish()

    async def _publish(self) -> list[ReachError]:
        """Returns why agents could not join."""
        wanted = self._catalogue.agents
        problems, failures, refused = list(self._catalogue.problems), [], []

        async def update(agent_id: str, offers: dict[str, Offer]) -> None:
            try:
                async with self._joining:
                    refused.extend(await self._member(agent_id).offer(offers))
            except ReachError as error:
                failures.append(error)
                refused.append(f"agent {agent_id!r} is not up to date on the mesh: {error}")

        for agent_id in self._members.keys() - wanted.keys():
            member = self._members.pop(agent_id)
            self._leaving[member] = asyncio.create_task(self._retire(member))
        await asyncio.gather(*(update(*each) for each in wanted.items()))
        wait_s = RETRY_S if failures else RETRY_REFUSED_S
        self._retry_at = time.monotonic() + wait_s if refused else math.inf
        for problem in dict.fromkeys(problems + refused):
            if problem not in self._reported:
                self._on_problem(problem)
        self._reported = {*problems, *refused}
        return failures

    def _member(self, agent_id: str) -> Member:
        if agent_id not in self._members:
            target = self._target_of(agent_id)
            self._members[agent_id] = Member(agent_id, target, self._pool, self._workers)
        return self._members[agent_id]

    async def _retire(self, member: Member) -> None:
        with suppress(ReachError):
            await member.close(drain_timeout=math.inf)
        del self._leaving[member]
