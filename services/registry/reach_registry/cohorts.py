"""Lets agents whose heartbeats come together share a lease, since etcd renews one at a time.

A shared lease is renewed only when all of its holders have been heard. If some are silent, the
others move to a new lease and leave them on the old one, which runs out when their own would have.
All who need a new lease in one slot get it together, so a restart costs etcd little.
"""

import asyncio
import math
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agentreach.wire.errors import ReachError
from reach_registry.catalog import Catalog
from reach_registry.presence import Presence

# Heartbeats are asked to come in bursts this far apart, which also saves waking for each.
BURST_S = 0.5
# How long heartbeats wait for each other, which can delay an expiry by as much.
SLOT_S = 0.25
GATHER_S = 0.02  # after a slot, for the holders of every lease that it left unrenewed
EARLY_S = 0.005  # by which an agent's timer may fire too soon
MIN_INTERVAL_S = 2 * BURST_S
# Fewer would not repay the write that moves them; more would make one silent agent costly.
MIN_HOLDERS = 8
MAX_HOLDERS = 32


@dataclass
class _Round:
    """The heartbeats of one shared lease's holders."""

    heard: set[str] = field(default_factory=set)
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    renewed: bool = False


@dataclass
class _Move:
    """Agents that are next due together, with the leases that they would leave."""

    leases: dict[str, int | None] = field(default_factory=dict)
    # Some have no other way to be renewed. The rest only have few companions.
    needed: bool = False
    moved: set[str] = field(default_factory=set)
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Cohorts:
    def __init__(self, catalog: Catalog, presence: Presence) -> None:
        self._catalog = catalog
        self._presence = presence
        self._rounds: dict[int, _Round] = {}
        self._moves: dict[tuple[float, int], _Move] = {}  # by when they are due and their TTL
        self._jobs: set[asyncio.Task[None]] = set()

    async def heartbeat(self, key: str) -> float:
        """Returns in how many seconds the next one should come, or 0 if that does not matter."""
        agent, arrived = self._catalog.agents.get(key), time.monotonic()
        if agent is None or (interval_s := agent.heartbeat_interval_ms / 1000) < MIN_INTERVAL_S:
            await self._presence.heartbeat(key)
            return 0
        slot_ends = _round_down(arrived, SLOT_S) + SLOT_S
        due = _round_down(slot_ends - SLOT_S + interval_s, BURST_S)
        kept = await self._renew_in_place(key, slot_ends)
        lease = self._catalog.leases.get(key)
        lonely = lease is not None and len(self._catalog.holders[lease]) < MIN_HOLDERS
        if self._catalog.agents.get(key) is agent and (lonely or not kept):
            move = self._next_move(due, agent.lease_ms // 1000, slot_ends)
            move.leases[key] = lease
            if not kept:
                move.needed = True
                await move.over.wait()
                kept = key in move.moved
        if not kept:
            # By itself, and so it learns its own error.
            await self._presence.heartbeat(key)
        return min(max(due - time.monotonic(), 0) + EARLY_S, interval_s)

    async def _renew_in_place(self, key: str, slot_ends: float) -> bool:
        lease = self._catalog.leases.get(key)
        if lease is None or len(holders := self._catalog.holders[lease]) == 1:
            return await self._presence.renew(lease)
        if (round_ := self._rounds.get(lease)) is None:
            round_ = self._rounds[lease] = _Round()
            self._start(self._renew(lease, round_, slot_ends))
        round_.heard.add(key)
        if holders <= round_.heard:
            round_.complete.set()
        await round_.over.wait()
        return round_.renewed and key in round_.heard

    async def _renew(self, lease: int, round_: _Round, slot_ends: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(slot_ends - time.monotonic()):
                await round_.complete.wait()
        del self._rounds[lease]
        try:
            holders = self._catalog.holders.get(lease)
            if holders and holders <= round_.heard:
                round_.heard &= holders
                with suppress(ReachError):
                    round_.renewed = await self._presence.renew(lease)
        finally:
            round_.over.set()

    def _next_move(self, due: float, ttl_s: int, slot_ends: float) -> _Move:
        if (due, ttl_s) not in self._moves:
            self._moves[due, ttl_s] = _Move()
            self._start(self._unite(due, ttl_s, slot_ends))
        return self._moves[due, ttl_s]

    async def _unite(self, due: float, ttl_s: int, slot_ends: float) -> None:
        async def move_group(group: dict[str, int | None]) -> None:
            with suppress(ReachError):
                move.moved.update(await self._presence.move(group, ttl_s))

        await asyncio.sleep(max(slot_ends - time.monotonic(), 0) + GATHER_S)
        move = self._moves.pop((due, ttl_s))
        try:
            if move.needed or len(move.leases) >= MIN_HOLDERS:
                agents, count = list(move.leases.items()), math.ceil(len(move.leases) / MAX_HOLDERS)
                await asyncio.gather(*(move_group(dict(agents[n::count])) for n in range(count)))
        finally:
            move.over.set()

    def _start(self, job: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(task := asyncio.create_task(job))
        task.add_done_callback(self._jobs.discard)


def _round_down(moment: float, step: float) -> float:
    return moment - moment % step
