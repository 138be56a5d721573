"""Keeps agents and service replicas listed for as long as they renew their leases.

A listing is durable, and only an empty key beside it is under the lease. So a lease that runs out
removes nothing by itself: a registry does, with its audit record, once no outage explains the
silence. Until then a heartbeat gets a new lease, and watchers notice nothing.
"""

import asyncio
import collections
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NoReturn

from prometheus_client import Counter

from agentreach.v1.audit_pb2 import Record
from agentreach.v1.common_pb2 import Agent
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from reach_model.skills import version_of
from reach_registry import keys
from reach_registry.catalog import Catalog
from reach_registry.mirror import Mirror
from reach_registry.outages import CONTACT_INTERVAL_S, Outages
from reach_registry.outbox import Outbox
from reach_registry.store import Lease, Write, lease_lost

REPLICA_LEASE_S = 5
EXPIRIES_AT_ONCE = 64

EXPIRIES = Counter("reach_lease_expiries", "Agents that this replica dropped for their silence.")


class Presence:
    def __init__(self, mirror: Mirror, catalog: Catalog, outbox: Outbox) -> None:
        self._mirror = mirror
        self._catalog = catalog
        self._outbox = outbox
        self._outages = Outages()
        self._vouched_for = collections.Counter[str]()
        self.woken = asyncio.Event()

    @contextmanager
    def vouching_for(self, *holders: str) -> Iterator[None]:
        """While renewing is up to us, a lease that runs out shows no silence of theirs."""
        self._vouched_for.update(holders)
        try:
            yield
        finally:
            for key in holders:
                self._vouched_for[key] -= 1
                if not self._vouched_for[key]:
                    del self._vouched_for[key]

    async def renew(self, lease: int | None) -> bool:
        if lease is None:
            return False
        return await self._mirror.patiently(partial(self._mirror.store.renew, lease))

    async def enlist(
        self,
        key: str,
        ttl_s: int,
        decide: Callable[[Write, Lease], object],
        *,
        lease: Lease | None = None,
        guarded: Collection[str] = (),
        reads: Collection[str] = (),
    ) -> Lease:
        """Commits what `decide` writes, with `key` under `lease` if it lives, or a new one."""

        def decide_with(lease: Lease, write: Write) -> None:
            decide(write, lease)
            if self._catalog.leases.get(key) != lease.id:
                _put_under(lease, write, key)

        if lease is None or not await self.renew(lease.id):
            lease = await self._mirror.patiently(partial(self._mirror.store.grant, ttl_s))
        started = time.monotonic()
        await self._mirror.transact(
            [key, keys.ALIVE + key, *guarded], partial(decide_with, lease), reads
        )
        await self._make_up_for_delay(lease, started)
        return lease

    async def _make_up_for_delay(self, lease: Lease, started: float) -> None:
        """A holder counts its lease from our reply."""
        if time.monotonic() - started > CONTACT_INTERVAL_S:
            await self.renew(lease.id)

    async def heartbeat(self, key: str) -> None:
        lease = self._catalog.leases.get(key)
        if lease is None or self._catalog.own_lease(key):
            kept = await self.renew(lease)
        else:
            kept = key in await self.move({key: lease}, self._catalog.agents[key].lease_ms // 1000)
        if kept:
            return

        def listed(*_: object) -> Agent:
            if key not in self._catalog.agents:
                raise lease_lost()
            return self._catalog.agents[key]

        agent = await self._mirror.transact([key], listed)
        await self.enlist(key, agent.lease_ms // 1000, listed)

    async def move(self, leases: Mapping[str, int | None], ttl_s: int) -> list[str]:
        """Puts under one new lease the agents that still have these or none, and returns them."""

        def decide(write: Write) -> list[str]:
            moving = [
                key
                for key, old in leases.items()
                if key in self._catalog.agents and self._catalog.leases.get(key, old) == old
            ]
            for key in moving:
                _put_under(lease, write, key)
            return moving

        with self.vouching_for(*leases):
            lease = await self._mirror.patiently(partial(self._mirror.store.grant, ttl_s))
            started = time.monotonic()
            moved = await self._mirror.transact([keys.ALIVE + k for k in leases], decide, leases)
            await self._make_up_for_delay(lease, started)
        return moved

    def remove(self, write: Write, key: str) -> None:
        write.values[key] = write.values[keys.ALIVE + key] = None
        if key in self._catalog.agents:
            remember_skills(write, self._catalog.agents[key])

    async def expire(self) -> NoReturn:
        while True:
            self.woken.clear()
            with suppress(ReachError):
                await self._mirror.store.ping()
                if not self._mirror.stale:
                    self._outages.note_contact(time.monotonic())
                    due = list(islice(filter(self._is_due, self._catalog.lapsed), EXPIRIES_AT_ONCE))
                    if any(await asyncio.gather(*map(self._expire, due))):
                        continue
            with suppress(TimeoutError):
                await asyncio.wait_for(self.woken.wait(), CONTACT_INTERVAL_S)

    def _is_due(self, key: str) -> bool:
        if key in self._vouched_for:
            return False
        agent = self._catalog.agents.get(key)
        lease_s = agent.lease_ms / 1000 if agent else REPLICA_LEASE_S
        return key in self._catalog.lapsed and not self._outages.excuse(lease_s, time.monotonic())

    async def _expire(self, key: str) -> bool:
        def decide(write: Write) -> bool:
            if not self._is_due(key):
                return False
            self.remove(write, key)
            if agent := self._catalog.agents.get(key):
                batch_id = keys.digest("expired", key, self._mirror.revision_of(key))
                record = registration_record("expired", "", agent)
                self._outbox.record(write, record, batch_id=batch_id)
            return True

        dropped = await self._mirror.transact([key, keys.ALIVE + key], decide)
        if dropped and key.startswith(keys.AGENTS):
            EXPIRIES.inc()
        return dropped


def _put_under(lease: Lease, write: Write, key: str) -> None:
    write.values[keys.ALIVE + key] = b""
    write.leases[keys.ALIVE + key] = lease.id


def remember_skills(write: Write, agent: Agent, keeping: Collection[str] = ()) -> None:
    """Keeps known the skills that a process stops offering."""
    if gone := [skill for skill in agent.skills if skill.name not in keeping]:
        departure = Agent(
            agent_id=agent.agent_id,
            version=agent.version,
            metadata=agent.metadata,
            skills=gone,
            registered_at_ms=now_ms(),
        )
        offered = (
            " ".join([skill.name, version_of(agent, skill), *skill.allowed_callers.callers])
            for skill in gone
        )
        key = keys.departed(offered, agent.agent_id, agent.metadata)
        write.values[key] = departure.SerializeToString()


def registration_record(outcome: str, caller: str, agent: Agent) -> Record:
    summary = {
        "instance_id": agent.instance_id,
        "version": agent.version,
        "skills": [skill.name for skill in agent.skills],
        "not_ready": agent.not_ready,
        # The rest of a URL may hold a secret.
        "endpoint": agent.endpoint.partition("?")[0],
    }
    return Record(
        kind="registration",
        outcome=outcome,
        caller=caller,
        agent_id=agent.agent_id,
        input_json=jsontext.dumps(summary),
    )
