"""Work on the chain as a whole: verifying, exporting and pruning it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from agentreach.v1.audit_pb2 import ExportResponse, Record, VerifyResponse
from agentreach.v1.registry_pb2 import Anchor
from agentreach.wire.errors import ReachError
from reach_audit.anchors import Anchors
from reach_audit.schema import indexable, read_body, series_names, series_row
from reach_audit.seals import forged
from reach_audit.store import BEFORE_ALL, ChainStore
from reach_model.audit_chain import BrokenChain, ChainCheck, check_signature

PRUNE_RECORDS = 5000  # in one transaction, during which appends wait


class Trail:
    def __init__(self, store: ChainStore, anchors: Anchors) -> None:
        self._store = store
        self._anchors = anchors

    async def verify(self) -> VerifyResponse:
        while True:
            anchor, end = await self._extent()
            check = ChainCheck(anchor)
            try:
                check_signature(anchor, self._anchors.key.public)
                await self._check_records(check, end)
            except BrokenChain as broken:
                if not (broken.sequence and await self._pruned_past(anchor, broken.sequence)):
                    return check.verdict(broken)
            else:
                return check.verdict()

    async def export(self) -> AsyncIterator[ExportResponse]:
        anchor, end = await self._extent()
        yield ExportResponse(anchor=anchor, key=self._anchors.key.public)
        due, complete = anchor.pruned_sequence + 1, True
        async for rows in self._pages(end):
            complete = complete and rows[-1].sequence == due + len(rows) - 1
            due = rows[-1].sequence + 1
            yield ExportResponse(records=[read_body(row.sequence, row.body) for row in rows])
        if (not complete or due <= end) and await self._pruned_past(anchor, 0):
            message = "retention pruned records while they were being exported; export again"
            raise ReachError("UNAVAILABLE", message, retryable=True)

    async def prune(self, anchor: Anchor, before_ms: int) -> None:
        """Removes the anchored batches that were stored before `before_ms`."""
        while True:
            last = floor = await self._store.floor()
            # A batch's age counts only if its seal holds, or an edit could have it pruned early.
            with suppress(BrokenChain):
                for batch in await self._store.batches_after(floor.sequence):
                    due = batch.stored_at_ms < before_ms and batch.sequence <= anchor.sequence
                    if not due or last.sequence - floor.sequence >= PRUNE_RECORDS:
                        break
                    last = self._store.seals.follow(last, batch)
            if last == floor:
                return
            await self._store.prune(last)

    async def _extent(self) -> tuple[Anchor, int]:
        """A fresh anchor, and the last record to read. In an intact chain it is the anchor's."""
        head = await self._store.head()
        anchor = await self._anchors.advance()
        return anchor, max(head.sequence, anchor.sequence)

    async def _pages(self, end: int) -> AsyncIterator[Sequence[sa.Row[Any]]]:
        # Not from the floor: a record that was planted below it would show in queries.
        after = BEFORE_ALL
        while rows := await self._store.rows_between(after, end):
            yield rows
            after = rows[-1].sequence

    async def _check_records(self, check: ChainCheck, end: int) -> None:
        sealed = check.last
        async for rows in self._pages(end):
            batches = await self._store.batches_after(check.last.sequence, len(rows))
            batch_ending_at = {batch.sequence: batch for batch in batches}
            for row in rows:
                record = read_body(row.sequence, row.body)
                check.add(record)
                _check_columns(record, row)
                if batch := batch_ending_at.get(record.sequence):
                    sealed = self._store.seals.follow(sealed, batch._replace(hash=record.hash))
                check.match_anchor()
        check.require_end(end)
        if sealed != check.last:
            raise forged(sealed, end)

    async def _pruned_past(self, anchor: Anchor, sequence: int) -> bool:
        """Whether pruning has moved on since `anchor` was made, and has reached `sequence`."""
        floor = await self._store.floor()
        return floor.sequence > anchor.pruned_sequence and floor.sequence >= sequence


def _check_columns(record: Record, row: sa.Row[Any]) -> None:
    ids = (indexable(record.task_id), indexable(record.trace_id))
    indexed = (record.happened_at_ms, *ids, *series_row(series_names(record)))
    if row.sequence != record.sequence or row[2:] != indexed:
        problem = f"record {record.sequence} was edited: the columns that queries use do not match"
        raise BrokenChain(record.sequence, problem)
