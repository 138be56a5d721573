"""Writes many changes in one fenced transaction."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from agentreach.v1 import audit_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.limits import MIB
from reach_executor.core.change import Change
from reach_executor.core.placement import Slot
from reach_executor.core.task import AnyEvent, Task
from reach_executor.store import queries
from reach_executor.store.schema import (
    conversation_key,
    encode,
    encode_inputs,
    encode_task,
    executors,
    outbox,
    slots,
    task_log,
    tasks,
)
from reach_server.sql import BulkInsert, Prepared, lock

MAX_OUTBOX_ROW_BYTES = 4 * MIB  # a larger record gets a row of its own

_FENCE = Prepared(
    executors.update()
    .where(executors.c.id == sa.bindparam("owner"), executors.c.beat == sa.bindparam("last"))
    .values(beat=sa.bindparam("next"))
)
_INSERT_TASKS = BulkInsert(tasks)
_UPDATE_TASKS = BulkInsert(tasks, update=("state", "ended_at_ms", "snapshot"))
_INSERT_LOG = BulkInsert(task_log)
_INSERT_SLOTS = BulkInsert(slots)
_INSERT_OUTBOX = BulkInsert(outbox)


class Write(Struct, gc=False):
    change: Change
    is_new: bool
    # The shared slots that the task holds from now on; None if they are unchanged. They are
    # checked against their limits only for a change that dispatches.
    slots: tuple[Slot, ...] | None = None


class Fenced(ReachError):
    def __init__(self) -> None:
        message = "this executor was silent for too long and a peer has adopted its tasks"
        super().__init__("INTERNAL", message)


class Commit:
    """One transaction, which is safe to run again when its outcome is unknown."""

    def __init__(
        self,
        owner: str,
        beat: int,
        writes: Sequence[Write],
        records: list[audit_pb2.Record],
        *,
        advance: bool = True,
    ) -> None:
        """Without `advance` the beat is only checked, and an unknown outcome stays unknown."""
        self._last_beat = beat - advance
        self.advance = advance
        self.owner = owner
        self._beat = beat
        self.writes = writes
        self.records = records
        # The results. They are kept from an earlier run that turns out to have committed.
        self.duplicates: set[str] = set()  # new tasks whose key was taken; they were not stored
        self.denied: dict[str, Slot] = {}  # tasks that did not get a slot
        self.outbox_bytes = 0
        self.reached_commit = False

    def run(self, connection: sa.Connection) -> None:
        if not _FENCE.run(connection, owner=self.owner, last=self._last_beat, next=self._beat):
            mine = sa.select(executors.c.beat).where(executors.c.id == self.owner)
            if connection.scalar(mine) == self._beat:
                return
            raise Fenced
        self.reached_commit = False
        self.duplicates, self.denied, self.outbox_bytes = set(), {}, 0
        if self.writes or self.records:
            self.write_rows(connection)
        self.reached_commit = True

    def write_rows(self, connection: sa.Connection) -> None:
        """Without the fence."""
        new: dict[str, Task] = {}
        changed: dict[str, Task] = {}
        events: dict[str, list[AnyEvent]] = {}
        holding: dict[str, Write] = {}
        for write in self.writes:
            task = write.change.task
            task_id = task.id
            (new if write.is_new or task_id in new else changed)[task_id] = task
            if task_id in events:
                events[task_id] += write.change.events
            else:
                events[task_id] = write.change.events[:]
            if write.slots is not None:
                holding[task_id] = write
        if new:
            self._insert_tasks(connection, new)
        if changed:
            _UPDATE_TASKS.run(connection, list(map(self._row, changed.values())))
        for task_id in self.duplicates:
            del events[task_id]
            holding.pop(task_id, None)
        pages = []
        for task_id, page in events.items():
            if page:
                inputs = encode_inputs(new[task_id]) if task_id in new else None
                pages.append((task_id, page[-1].sequence, encode(page), inputs))
        _INSERT_LOG.run(connection, pages)
        if holding:
            self._move_slots(connection, holding)
        records = self.records[:]
        for write in self.writes:
            if write.change.records and write.change.task.id not in self.duplicates:
                records += write.change.records
        if records:
            self._fill_outbox(connection, records)

    def _row(self, task: Task) -> tuple[Any, ...]:
        request = task.request
        return (
            task.id,
            request.key,
            request.caller.subject,
            task.skill,
            request.origin and request.origin.root_id,
            request.trace_id if request.parent_span_id else None,
            conversation_key(task) if request.session_id else None,
            self.owner,
            task.state,
            task.ended_at_us // 1000,
            encode_task(task),
        )

    def _insert_tasks(self, connection: sa.Connection, new: dict[str, Task]) -> None:
        rows = list(map(self._row, new.values()))
        if len(rows) > 1:
            # In one order everywhere, or two replicas that race on the same keys deadlock.
            rows.sort(key=lambda row: row[1] or b"")
        if _INSERT_TASKS.run(connection, rows) < len(rows):
            stored = connection.scalars(sa.select(tasks.c.id).where(tasks.c.id.in_(new)))
            self.duplicates = set(new).difference(stored)

    def _move_slots(self, connection: sa.Connection, holding: dict[str, Write]) -> None:
        names = sorted({name for write in holding.values() for name, _ in write.slots or ()})
        for name in names:
            lock(connection, name)
        connection.execute(slots.delete().where(slots.c.task_id.in_(holding)))
        held = queries.count_slots(connection, names)
        rows = []
        # Tasks that are already running come first, so that no new one takes what they hold.
        for task_id, write in sorted(
            holding.items(), key=lambda item: bool(item[1].change.dispatch)
        ):
            wanted = write.slots or ()
            full = [(name, limit) for name, limit in wanted if held[name] >= limit]
            if full and write.change.dispatch:
                self.denied[task_id] = full[0]
                continue
            for name, _ in wanted:
                held[name] += 1
                rows.append((task_id, name))
        _INSERT_SLOTS.run(connection, rows)

    def _fill_outbox(self, connection: sa.Connection, records: list[audit_pb2.Record]) -> None:
        rows = []
        for batch in _batches(records):
            rows.append((self.owner, batch))
            self.outbox_bytes += len(batch)
        _INSERT_OUTBOX.run(connection, rows)


def _batches(records: list[audit_pb2.Record]) -> list[bytes]:
    batch = audit_pb2.Batch(batch_id=new_id(), records=records).SerializeToString()
    if len(batch) <= MAX_OUTBOX_ROW_BYTES or len(records) == 1:
        return [batch]
    return [batch for record in records for batch in _batches([record])]
