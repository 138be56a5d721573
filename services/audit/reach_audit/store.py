"""Writes the chain, reads it in order and prunes it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from agentreach.v1.audit_pb2 import Batch
from agentreach.wire.ids import now_ms
from agentreach.wire.limits import MIB
from reach_audit.schema import batches, indexable, records, series, series_names, series_row
from reach_audit.seals import Seals, StoredBatch
from reach_model.audit_chain import Link, record_hash
from reach_server.sql import BulkInsert, Database, lock

PAGE_ROWS = 1000
PAGE_BYTES = 3 * MIB  # a reply stays under gRPC's default limit unless one record is larger
BEFORE_ALL = -(2**63)
_CHAIN_LOCK = "audit_chain"

_insert_records = BulkInsert(records)
_insert_series = BulkInsert(series)
_insert_batches = BulkInsert(batches)
_known_batches = sa.select(batches.c.batch_id).where(
    batches.c.batch_id.in_(sa.bindparam("ids", expanding=True))
)
_last_batch = sa.select(batches).order_by(batches.c.sequence.desc()).limit(1).subquery()
_head = sa.select(
    sa.select(sa.func.max(records.c.sequence)).scalar_subquery(),
    sa.select(_last_batch.c.sequence).scalar_subquery(),
    sa.select(_last_batch.c.hash).scalar_subquery(),
)
# SQLite lets an edit leave text in a column of bytes.
body = sa.cast(records.c.body, sa.LargeBinary).label("body")
body_size = sa.func.length(records.c.body)


class ChainStore:
    def __init__(self, database: Database, seals: Seals) -> None:
        self.database = database
        self.seals = seals

    async def migrate(self) -> None:
        await self.database.migrate(Path(__file__).parent / "migrations", "audit_version")

    async def append(self, incoming: Sequence[Batch]) -> int:
        """Numbers and hashes the records in place. Returns how many were new."""
        by_id = {indexable(batch.batch_id): batch for batch in incoming if batch.records}

        def write(connection: sa.Connection) -> int:
            lock(connection, _CHAIN_LOCK)
            known = set(connection.scalars(_known_batches, {"ids": list(by_id)}))
            start = head = _read_head(connection)
            rows, sealed = _Rows(connection), []
            for batch_id, batch in by_id.items():
                if batch_id not in known:
                    before, head = head, rows.add(head, batch)
                    sealed.append(self.seals.batch(before, head, batch_id, now_ms()))
            rows.flush()
            _insert_batches.run(connection, sealed)
            return head.sequence - start.sequence

        return await self.database.write(write)

    async def head(self) -> Link:
        return await self.database.read(_read_head)

    async def floor(self) -> Link:
        """The last record that was pruned."""
        for first in await self.batches_after(BEFORE_ALL, limit=1):
            if first.seal == self.seals.pruned(first.link):
                return first.link
        return Link()

    async def batches_after(self, sequence: int, limit: int = PAGE_ROWS) -> list[StoredBatch]:
        query = sa.select(batches).where(batches.c.sequence > sequence)
        query = query.order_by(batches.c.sequence).limit(limit)
        return await self.database.read(
            lambda connection: [StoredBatch(*row) for row in connection.execute(query)]
        )

    async def rows_between(self, after: int, last: int) -> Sequence[sa.Row[Any]]:
        """The first page of them. A row ends with its indexed columns and its series' names."""
        sequence = records.c.sequence

        def read(connection: sa.Connection) -> Sequence[sa.Row[Any]]:
            sizes = sa.select(sequence, body_size).where(sequence > after, sequence <= last)
            found = connection.execute(sizes.order_by(sequence).limit(PAGE_ROWS))
            page = list(fitting_a_page(found.all()))
            if not page:
                return []
            indexed = (records.c.at_ms, records.c.task_id, records.c.trace_id, *series.c)
            return connection.execute(
                sa.select(sequence, body, *indexed)
                .outerjoin(series, series.c.id == records.c.series)
                .where(sequence.between(page[0], page[-1]))
                .order_by(sequence)
            ).all()

        return await self.database.read(read)

    async def prune(self, last: Link) -> None:
        """`last` is the end of a batch."""
        old = records.c.sequence <= last.sequence
        of_old = series.c.id.in_(sa.select(records.c.series).where(old))
        goes_on = sa.exists().where(records.c.series == series.c.id, ~old)
        marker = batches.update().where(batches.c.sequence == last.sequence)

        def write(connection: sa.Connection) -> None:
            lock(connection, _CHAIN_LOCK)
            connection.execute(series.delete().where(of_old, ~goes_on))
            connection.execute(records.delete().where(old))
            connection.execute(batches.delete().where(batches.c.sequence < last.sequence))
            connection.execute(marker.values(seal=self.seals.pruned(last)))

        await self.database.write(write)


def fitting_a_page(sizes: Iterable[tuple[int, int]]) -> Iterator[int]:
    """The leading sequences whose bodies fit in a page; the first always does."""
    total = 0
    for sequence, size in sizes:
        if total and total + size > PAGE_BYTES:
            return
        total += size
        yield sequence


def _read_head(connection: sa.Connection) -> Link:
    """The chain goes on past removed records, so that their gap stays, and past planted ones."""
    last_record, last_sealed, sealed_hash = connection.execute(_head).one()
    return Link(max(last_record or 0, last_sealed or 0), sealed_hash or "")


class _Rows:
    """The rows of one transaction. This is the work that every task costs."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._records: list[tuple[object, ...]] = []
        self._series: dict[tuple[str, ...], tuple[bytes | str, ...]] = {}

    def add(self, head: Link, batch: Batch) -> Link:
        sequence, digest = head
        for record in batch.records:
            record.sequence = sequence = sequence + 1
            record.hash = digest = record_hash(digest, record)
            names = series_names(record)
            if names not in self._series:
                self._series[names] = series_row(names)
            self._records.append(
                (
                    sequence,
                    record.happened_at_ms,
                    self._series[names][0],
                    indexable(record.task_id),
                    indexable(record.trace_id),
                    record.SerializeToString(),
                )
            )
            # PostgreSQL ends a transaction that is silent for long.
            if len(self._records) >= PAGE_ROWS:
                self.flush()
        return Link(sequence, digest)

    def flush(self) -> None:
        _insert_series.run(self._connection, list(self._series.values()))
        _insert_records.run(self._connection, self._records)
        self._records, self._series = [], {}
