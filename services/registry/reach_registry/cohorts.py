"""Lets agents whose heartbeats come together share a lease, since etcd renews one at a time.

A shared lease is renewed only when all of its holders have been heard. If some are silent, the
others move to a new lease and leave them on the old one, which runs out when their own would have.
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
EARLY_S = 0.005  # by which an agent's timer may fire too soon
MIN_INTERVAL_S = 2 * BURST_S
# Fewer would not repay the write that moves them; more would make one silent agent costly.
MIN_HOLDERS = 8
MAX_HOLDERS = 32


@dataclass
class _Round:
    """The heartbeats of one shared lease's holders."""

    began: float
    heard: set[str] = field(default_factory=set)
    complete: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    renewed: bool = False


class Cohorts:
    def __init__(self, catalog: Catalog, presence: Presence) -> None:
        self._catalog = catalog
        self._presence = presence
        self._rounds: dict[int, _Round] = {}
        # By when they are next due and their TTL: agents with few or no companions, and leases.
        self._loners: dict[tuple[float, int], dict[str, int]] = {}
        self._jobs: set[asyncio.Task[None]] = set()

    async def heartbeat(self, key: str) -> float:
        """Returns in how many seconds the next one should come, or 0 if that does not matter."""
        agent, arrived = self._catalog.agents.get(key), time.monotonic()
        if agent is None or (interval_s := agent.heartbeat_interval_ms / 1000) < MIN_INTERVAL_S:
            await self._presence.heartbeat(key)
            return 0
        ttl_s = agent.lease_ms // 1000
        if round_ := self._join_round(key, ttl_s, arrived):
            await round_.over.wait()
            arrived = round_.began
        if not (round_ and round_.renewed):
            await self._presence.heartbeat(key)
        due = _round_down(arrived + interval_s, BURST_S)
        if self._catalog.agents.get(key) is agent:
            self._note_if_lonely(key, ttl_s, due, arrived)
        return min(max(due - time.monotonic(), 0) + EARLY_S, interval_s)

    def _join_round(self, key: str, ttl_s: int, now: float) -> _Round | None:
        lease = self._catalog.leases.get(key)
        if lease is None or len(holders := self._catalog.holders[lease]) == 1:
            return None
        if (round_ := self._rounds.get(lease)) is None:
            round_ = self._rounds[lease] = _Round(now)
            self._start(self._renew(lease, ttl_s, round_))
        round_.heard.add(key)
        if holders <= round_.heard:
            round_.complete.set()
        return round_

    async def _renew(self, lease: int, ttl_s: int, round_: _Round) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SLOT_S):
                await round_.complete.wait()
        del self._rounds[lease]
        try:
            # After a failure each holder tries by itself, and so learns its own error.
            with suppress(ReachError):
                if round_.heard == self._catalog.holders.get(lease):
                    round_.renewed = await self._presence.renew(lease)
                else:
                    moving = dict.fromkeys(round_.heard, lease)
                    round_.renewed = await self._presence.move(moving, ttl_s)
        finally:
            round_.over.set()

    def _note_if_lonely(self, key: str, ttl_s: int, due: float, arrived: float) -> None:
        lease = self._catalog.leases.get(key)
        if lease is not None and len(self._catalog.holders[lease]) < MIN_HOLDERS:
            if (due, ttl_s) not in self._loners:
                self._loners[due, ttl_s] = {}
                self._start(self._unite(due, ttl_s, _round_down(arrived, SLOT_S) + SLOT_S))
            self._loners[due, ttl_s][key] = lease

    async def _unite(self, due: float, ttl_s: int, at: float) -> None:
        await asyncio.sleep(at - time.monotonic())
        loners = list(self._loners.pop((due, ttl_s)).items())
        if len(loners) >= MIN_HOLDERS:
            count = math.ceil(len(loners) / MAX_HOLDERS)
            groups = (dict(loners[first::count]) for first in range(count))
            with suppress(ReachError):  # They keep the leases that they have.
                await asyncio.gather(*(self._presence.move(group, ttl_s) for group in groups))

    def _start(self, job: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(task := asyncio.create_task(job))
        task.add_done_callback(self._jobs.discard)


def _round_down(moment: float, step: float) -> float:
    return moment - moment % step
