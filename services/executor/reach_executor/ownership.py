"""Shows peers that this executor is alive, and adopts the tasks of one that is not."""

import asyncio
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NoReturn

from agentreach.wire.errors import ReachError
from agentreach.wire.retry import through_outages
from reach_executor import metrics
from reach_executor.core import inputs
from reach_executor.core.task import Task
from reach_executor.core.transitions import is_placeable
from reach_executor.engine import Engine
from reach_executor.journal import Journal
from reach_executor.live import Live
from reach_executor.outbox import Outbox
from reach_executor.store import chain_queries, owners, queries
from reach_executor.store.schema import RESIGNED
from reach_executor.store.writer import Fenced
from reach_executor.transports.attached import Attached
from reach_model.chain import CHAIN_ENDPOINT
from reach_server import logs
from reach_server.sql import Database

BEAT_S = 0.5
LOAD_BATCH = 1_000
# An agent finds a new executor within a few seconds. An attempt that is safe to repeat waits
# this long for it; any other waits a whole lease.
REATTACH_MS = 10_000


class Ownership:
    def __init__(
        self,
        me: owners.Owner,
        database: Database,
        engine: Engine,
        attached: Attached,
        outbox: Outbox,
        timeout_ms: int,
    ) -> None:
        self._me = me
        self._database = database
        self._engine = engine
        self._attached = attached
        self._outbox = outbox
        self._silent_polls_allowed = round(timeout_ms / 1000 / BEAT_S)
        self.on_replicas: Callable[[int], object] = lambda count: None

    async def beat(self, journal: Journal) -> NoReturn:
        while True:
            journal.beat()
            await asyncio.sleep(BEAT_S)

    async def watch_peers(self) -> NoReturn:
        """Counts polls, not time, so neither clocks nor a pause of our own condemn a peer."""
        silent: dict[owners.Owner, int] = {}
        while True:
            try:
                everyone = await self._database.read(owners.everyone)
            except ReachError:
                silent = {}  # They could not commit either.
            else:
                peers = [owner for owner in everyone if owner.id != self._me.id]
                silent = {peer: silent.get(peer, -1) + 1 for peer in peers}
                dead = [peer for peer in peers if self._is_dead(peer, silent[peer])]
                self.on_replicas(1 + len(peers) - len(dead))
                for peer in dead:
                    await self._adopt(peer)
            await asyncio.sleep(BEAT_S)

    def _is_dead(self, peer: owners.Owner, silent_polls: int) -> bool:
        was_replaced_by_me = peer.address == self._me.address
        return (
            peer.beat == RESIGNED
            or was_replaced_by_me
            or silent_polls >= self._silent_polls_allowed
        )

    async def _adopt(self, peer: owners.Owner) -> None:
        if self._engine.stopped:
            return
        database, adoption = self._database, owners.Adoption(self._me.id, peer)
        persist = through_outages(inf)
        try:
            await persist(database.write, adoption.run)
        except Fenced:
            return  # The journal finds out too, and ends the process.
        ids = sorted(adoption.task_ids)
        tasks: list[Task] = []
        for first in range(0, len(ids), LOAD_BATCH):
            load = partial(queries.unfinished, ids=ids[first : first + LOAD_BATCH])
            tasks += await persist(database.read, load)
        chain_ids = [task.id for task in tasks if task.part and task.part.flow_json]
        steps: Any = await persist(
            database.read, partial(chain_queries.ended_steps, chain_ids=chain_ids)
        )
        self._resume(tasks, steps)
        await persist(self._outbox.recount)
        metrics.ADOPTED.inc(len(tasks))
        logs.info("adopted", peer=peer.id, tasks=len(tasks))

    def _resume(self, tasks: list[Task], ended_steps: list[Task]) -> None:
        engine = self._engine
        tasks.sort(key=lambda task: task.request.origin.depth if task.request.origin else 0)
        lives = [Live(task, task) for task in tasks]
        for live in lives:
            engine.add(live)
        for live in lives:
            engine.resume(live)
        engine.chains.adopt(lives, ended_steps)
        for live in lives:
            attempt = live.task.running_attempt
            if attempt and attempt.endpoint == CHAIN_ENDPOINT:
                engine.chains.dispatch(live, live.task.payload_json)
            elif attempt and attempt.endpoint:
                engine.apply(live, inputs.Lost(attempt.number, "its executor stopped mid-call"))
            elif attempt:
                self._attached.recall(live, REATTACH_MS)
            elif is_placeable(live.task):
                engine.scheduler.place(live)
