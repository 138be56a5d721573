"""Audit records, written with the change that they describe and shipped later."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NoReturn

from prometheus_client import Counter

from agentreach.v1.audit_pb2 import AppendRequest, Batch, Record
from agentreach.v1.audit_pb2_grpc import AuditServiceStub
from agentreach.wire.batcher import Batcher
from agentreach.wire.channels import bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import BATCH_BYTES, MAX_TEXT_CHARS, MIB
from agentreach.wire.retry import keep_running
from reach_registry import keys
from reach_registry.catalog import Catalog
from reach_registry.mirror import Mirror
from reach_registry.store import MAX_OPERATIONS, Write
from reach_server import logs
from reach_server.peers import Peers

MAX_BATCHES = 100_000
MAX_BYTES = 128 * MIB
# Anyone with a token can cause refusals, so they get only this share of the outbox.
REFUSAL_SHARE = 0.25
APPEND_TIMEOUT_S = 30.0
POLL_S = 1.0

DROPPED = Counter("reach_registry_refusals_unrecorded", "Refusals that the outbox had no room for.")


class Outbox:
    def __init__(self, mirror: Mirror, catalog: Catalog) -> None:
        self._mirror = mirror
        self._catalog = catalog
        self._refusals = Batcher[Record](max_items=256)
        self._failure = ""
        self.woken = asyncio.Event()

    def record(self, write: Write, *records: Record, batch_id: str | None = None) -> None:
        """For a change that takes something away, which a full outbox must not hold up."""
        batch = Batch(batch_id=batch_id or new_id(), records=records)
        for record in batch.records:
            record.happened_at_ms = record.happened_at_ms or now_ms()
        write.values[keys.OUTBOX + batch.batch_id] = batch.SerializeToString()

    def record_or_refuse(self, write: Write, *records: Record) -> None:
        if self._fullness >= 1:
            message = "too many audit records are waiting; is the audit service running?"
            raise ReachError("OVERLOADED", message, retryable=True, retry_after_ms=1000)
        self.record(write, *records)

    def refusal(self, record: Record, error: ReachError) -> None:
        if self._refusals.full or self._fullness >= REFUSAL_SHARE:
            DROPPED.inc()
            return
        record.outcome, record.happened_at_ms = "refused", now_ms()
        record.error_reason, record.detail = error.reason, error.message[:MAX_TEXT_CHARS]
        self._refusals.put(record, record.ByteSize())

    async def store_refusals(self) -> NoReturn:
        async def store(records: list[Record]) -> None:
            try:
                await self._mirror.transact([], lambda write: self.record(write, *records))
            except ReachError:
                DROPPED.inc(len(records))

        await self._refusals.run(store)

    async def ship(self, peers: Peers, token: Callable[[], str], own_key: str) -> NoReturn:
        async def ship_all() -> NoReturn:
            while True:
                self.woken.clear()
                if self._catalog.outbox and self._shipper() in (own_key, None):
                    await self._ship_oldest(peers, token())
                    self._failure = ""
                    continue
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.woken.wait(), POLL_S)

        await keep_running(ship_all, self._failed)

    @property
    def _fullness(self) -> float:
        return max(len(self._catalog.outbox) / MAX_BATCHES, self._catalog.outbox_bytes / MAX_BYTES)

    def _shipper(self) -> str | None:
        """One replica is enough. Two would do no harm, since audit skips a batch that it has."""
        live = self._catalog.replicas.keys() - self._catalog.lapsed
        return min(
            (k for k in live if self._catalog.replicas[k].service == "registry"), default=None
        )

    async def _ship_oldest(self, peers: Peers, token: str) -> None:
        audit = AuditServiceStub(peers.pick("audit"))
        request, size = AppendRequest(), 0
        shipped: list[str] = []
        for key, batch in islice(self._catalog.outbox.items(), MAX_OPERATIONS):
            size += len(batch)
            if shipped and size > BATCH_BYTES:
                break
            request.batches.add().ParseFromString(batch)
            shipped.append(key)
        await audit.Append(request, metadata=bearer(token), timeout=APPEND_TIMEOUT_S)
        await self._mirror.transact([], lambda write: write.values.update(dict.fromkeys(shipped)))

    def _failed(self, error: ReachError) -> None:
        if error.reason != self._failure:
            self._failure = error.reason
            logs.info("audit_waiting", reason=error.reason, message=error.message)
