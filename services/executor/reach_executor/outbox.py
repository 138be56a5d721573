"""Delivers the audit records that were committed with their changes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NoReturn

import sqlalchemy as sa

from agentreach.v1 import audit_pb2
from agentreach.v1.audit_pb2_grpc import AuditServiceStub
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB, MIB
from agentreach.wire.retry import keep_running
from reach_executor.store.database import TaskDatabase
from reach_executor.store.schema import outbox
from reach_server import logs
from reach_server.view import RegistryView

# No caller waits for this hop, so it trades a little delay for far fewer commits.
LINGER_S = 0.05
# A small delivery costs as much as a hundred records, and slows the calls around it.
SMALL_BYTES = 64 * KIB
SMALL_EVERY_S = 0.25
# After a burst there is nothing to slow, so a lull ends the wait.
BURST_BYTES = 4 * KIB
LULL_S = 0.0125
ROWS_PER_DELIVERY = 500
BYTES_PER_DELIVERY = 2 * MIB
APPEND_TIMEOUT_S = 30.0
BEHIND_S = 10.0

_SIZE = sa.func.length(outbox.c.batch)


class Outbox:
    def __init__(
        self,
        database: TaskDatabase,
        view: RegistryView,
        owner: str,
        max_bytes: int,
        is_idle: Callable[[], bool],
    ) -> None:
        self._is_idle = is_idle
        self._database = database
        self._view = view
        self._mine = outbox.c.owner == owner
        self._max_bytes = max_bytes
        self._filled = asyncio.Event()
        self._emptied = asyncio.Event()
        self._failing = False
        self._oldest_id = ""
        self.backlog_bytes = 0

    @property
    def lag_s(self) -> float:
        """A batch's id begins with the time in microseconds."""
        oldest = self._oldest_id
        return max(0.0, time.time() - int(oldest[:14], 16) / 1e6) if oldest else 0.0

    def problem(self) -> str | None:
        if self.full:
            return "the audit outbox is full, so new tasks are refused"
        if self._failing or self.lag_s > BEHIND_S:
            return f"audit records have waited {self.lag_s:.0f} s to be delivered"
        return None

    @property
    def full(self) -> bool:
        return self.backlog_bytes >= self._max_bytes

    def added(self, size: int) -> None:
        self.backlog_bytes += size
        self._filled.set()
        self._emptied.clear()

    async def recount(self) -> None:
        """After an adoption, which brings the peer's rows."""
        total = sa.select(sa.func.coalesce(sa.func.sum(_SIZE), 0)).where(self._mine)
        size = await self._database.read(lambda connection: connection.scalar(total))
        self.backlog_bytes = 0
        self.added(size or 0)

    async def drain(self, timeout_s: float) -> None:
        if self.backlog_bytes and not self._failing:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), timeout_s)

    async def run(self) -> NoReturn:
        await keep_running(self._deliver, self._failed)

    async def _deliver(self) -> NoReturn:
        while True:
            self._filled.clear()
            batches, more = await self._database.read_filed(self._oldest)
            if batches:
                request = audit_pb2.AppendRequest(
                    batches=map(audit_pb2.Batch.FromString, batches.values())
                )
                self._oldest_id = min(batch.batch_id for batch in request.batches)
                audit = AuditServiceStub(self._view.peers.pick("audit"))
                await audit.Append(request, metadata=self._view.metadata, timeout=APPEND_TIMEOUT_S)
                await self._database.write(partial(self._delete, ids=list(batches)))
                self.backlog_bytes = max(0, self.backlog_bytes - sum(map(len, batches.values())))
            self._failing = False
            if not more:
                self._oldest_id = ""
                if not self._filled.is_set():
                    self.backlog_bytes = 0
                    self._emptied.set()
                await self._linger(after_small=sum(map(len, batches.values())) < SMALL_BYTES)

    async def _linger(self, *, after_small: bool) -> None:
        not_before = time.monotonic() + SMALL_EVERY_S * after_small
        await self._filled.wait()
        at_least_until = time.monotonic() + LINGER_S
        while True:
            before = self.backlog_bytes
            await asyncio.sleep(LULL_S)
            now, backlog = time.monotonic(), self.backlog_bytes
            if backlog == before >= BURST_BYTES and self._is_idle():
                return
            if now >= at_least_until and (now >= not_before or backlog >= SMALL_BYTES):
                return

    def _oldest(self, connection: sa.Connection) -> tuple[dict[int, bytes], bool]:
        sizes = sa.select(outbox.c.id, _SIZE).where(self._mine).order_by(outbox.c.id)
        rows = connection.execute(sizes.limit(ROWS_PER_DELIVERY)).all()
        if not rows:
            return {}, False
        totals = accumulate(size for _, size in rows)
        fitting = max(1, sum(total <= BYTES_PER_DELIVERY for total in totals))
        chosen = outbox.c.id.in_([row_id for row_id, _ in rows[:fitting]])
        query = sa.select(outbox.c.id, outbox.c.batch).where(chosen).order_by(outbox.c.id)
        batches = {row.id: row.batch for row in connection.execute(query)}
        return batches, fitting < len(rows) or fitting == ROWS_PER_DELIVERY

    def _failed(self, error: ReachError) -> None:
        if not self._failing:
            logs.warning("audit_lost", message=error.message)
        self._failing = True

    def _delete(self, connection: sa.Connection, ids: list[int]) -> None:
        # Only our own: SQLite reuses the ids of rows that an heir has delivered meanwhile.
        connection.execute(outbox.delete().where(self._mine, outbox.c.id.in_(ids)))
