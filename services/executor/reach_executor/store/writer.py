"""Writes many changes in one fenced transaction."""

from collections.abc import Iterator, Sequence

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
        self._owner = owner
        self._beat = beat
        self._writes = writes
        self._records = records
        # The results. They are kept from an earlier run that turns out to have committed.
        self.duplicates: set[str] = set()  # new tasks whose key was taken; they were not stored
        self.denied: dict[str, Slot] = {}  # tasks that did not get a slot
        self.outbox_bytes = 0
        self.reached_commit = False

    def run(self, connection: sa.Connection) -> None:
        if not _FENCE.run(connection, owner=self._owner, last=self._last_beat, next=self._beat):
            mine = sa.select(executors.c.beat).where(executors.c.id == self._owner)
            if connection.scalar(mine) == self._beat:
                return
            raise Fenced
        self.reached_commit = False
        self.duplicates, self.denied, self.outbox_bytes = set(), {}, 0
        if self._writes or self._records:
            self._write(connection)
        self.reached_commit = True

    def _write(self, connection: sa.Connection) -> None:
        latest: dict[str, Task] = {}
        events: dict[str, list[AnyEvent]] = {}
        new: set[str] = set()
        holding: dict[str, Write] = {}
        for write in self._writes:
            task = write.change.task
            task_id = task.id
            latest[task_id] = task
            if task_id in events:
                events[task_id] += write.change.events
            else:
                events[task_id] = write.change.events[:]
            if write.is_new:
                new.add(task_id)
            if write.slots is not None:
                holding[task_id] = write
        self._insert_tasks(connection, [latest[task_id] for task_id in new])
        changed = [self._row(task) for task_id, task in latest.items() if task_id not in new]
        _UPDATE_TASKS.run(connection, changed)
        for task_id in self.duplicates:
            del events[task_id]
            holding.pop(task_id, None)
        pages = [
            (
                task_id,
                page[-1].sequence,
                encode(page),
                encode_inputs(latest[task_id]) if task_id in new else None,
            )
            for task_id, page in events.items()
            if page
        ]
        _INSERT_LOG.run(connection, pages)
        if holding:
            self._move_slots(connection, holding)
        self._fill_outbox(connection)

    def _row(self, task: Task) -> tuple[object, ...]:
        request = task.request
        return (
            task.id,
            request.key,
            request.caller.subject,
            task.skill,
            request.origin and request.origin.root_id,
            request.trace_id if request.parent_span_id else None,
            conversation_key(task) if request.session_id else None,
            self._owner,
            task.state,
            task.ended_at_us // 1000,
            encode_task(task),
        )

    def _insert_tasks(self, connection: sa.Connection, new: list[Task]) -> None:
        # In one order everywhere, or two replicas that race on the same keys deadlock.
        new.sort(key=lambda task: task.request.key or b"")
        if _INSERT_TASKS.run(connection, [self._row(task) for task in new]) < len(new):
            ids = {task.id for task in new}
            stored = connection.scalars(sa.select(tasks.c.id).where(tasks.c.id.in_(ids)))
            self.duplicates = ids.difference(stored)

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

    def _fill_outbox(self, connection: sa.Connection) -> None:
        records = self._records + [
            record
            for write in self._writes
            if write.change.records and write.change.task.id not in self.duplicates
            for record in write.change.records
        ]
        rows = [(self._owner, batch) for batch in _batches(records)]
        self.outbox_bytes = sum(len(batch) for _, batch in rows)
        _INSERT_OUTBOX.run(connection, rows)


def _batches(records: list[audit_pb2.Record]) -> Iterator[bytes]:
    if not records:
        return
    batch = audit_pb2.Batch(batch_id=new_id(), records=records).SerializeToString()
    if len(batch) <= MAX_OUTBOX_ROW_BYTES or len(records) == 1:
        yield batch
    else:
        for record in records:
            yield from _batches([record])
