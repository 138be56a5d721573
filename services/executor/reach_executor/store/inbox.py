"""Stores a small SQLite commit as one row, and files such rows in the tables later.

A lone task would otherwise write a page of each table and index, twice, before it is answered.
"""

from functools import cache

import msgspec
import sqlalchemy as sa

from agentreach.v1 import audit_pb2
from agentreach.wire.limits import KIB
from reach_executor.core.change import Change
from reach_executor.core.task import AnyEvent
from reach_executor.store.schema import (
    decode_task,
    encode,
    encode_inputs,
    encode_task,
    executors,
    inbox,
    restore_inputs,
    tasks,
)
from reach_executor.store.writer import Commit, Write
from reach_server.sql import Prepared

# Beyond these, writing twice costs more than the pages do.
MAX_WRITES = 16
MAX_ENTRY_BYTES = 32 * KIB
MAX_BYTES = 128 * KIB  # in all, since filing blocks the loop

# Each change's snapshot, events and, of a new task, inputs. Then an audit Batch without an id.
_Entry = tuple[list[tuple[bytes, list[AnyEvent], bytes | None]], bytes]
_decode_entry = msgspec.msgpack.Decoder(_Entry).decode


class Inbox:
    """What this executor has added since it last saw the inbox filed."""

    def __init__(self) -> None:
        self.size = 0
        self._keys: set[bytes] = set()  # which no index keeps unique yet

    def add(self, commit: Commit, connection: sa.Connection) -> bool:
        """One statement. After False nothing is stored, and the commit has to go to the tables."""
        if commit.advance or len(commit.writes) > MAX_WRITES or self.size > MAX_BYTES:
            return False
        changes, keys = [], dict[str, bytes]()
        batch = audit_pb2.Batch(records=commit.records)
        for write in commit.writes:
            change, task = write.change, write.change.task
            key = task.request.key if write.is_new else None
            if write.slots is not None or key in self._keys:
                return False
            if len(task.payload_json) + len(task.output_json) > MAX_ENTRY_BYTES:
                return False
            if key:
                self._keys.add(key)
                keys[f"key{len(keys)}"] = key
            inputs = encode_inputs(task) if write.is_new else None
            changes.append((encode_task(task), change.events, inputs))
            if change.records:
                batch.records.extend(change.records)
        entry = encode((changes, records := batch.SerializeToString()))
        if len(entry) > MAX_ENTRY_BYTES:
            return False
        if not _insert(len(keys)).run(connection, owner=commit.owner, entry=entry, **keys):
            return False
        self.size += len(entry)
        commit.outbox_bytes = len(records)
        return True


@cache
def _insert(key_count: int) -> Prepared:
    """Adds nothing unless the keys are free and the owner is the only executor: its fence."""
    me, anyone = executors.c.id, executors.alias().c.id
    keys = (sa.bindparam(f"key{number}", type_=sa.LargeBinary) for number in range(key_count))
    row = sa.select(me, sa.bindparam("entry", type_=sa.LargeBinary)).where(
        me == sa.bindparam("owner"),
        ~sa.exists().where(anyone != me),
        *(~sa.exists().where(tasks.c.call_key == key) for key in keys),
    )
    return Prepared(inbox.insert().from_select(["owner", "entry"], row))


_ALL, _DELETE_ALL = inbox.select().order_by(inbox.c.id), Prepared(inbox.delete())


def file(connection: sa.Connection) -> None:
    """Moves all that the inbox holds to the tables, as if it had been one commit."""
    rows = connection.execute(_ALL).all()
    if not rows:
        return
    writes, batches, inputs_of = [], [], dict[str, bytes | None]()
    for _, _, entry in rows:
        changes, batch = _decode_entry(entry)
        batches.append(batch)
        for snapshot, events, inputs in changes:
            task = decode_task(snapshot)
            if given := inputs_of.setdefault(task.id, inputs):
                restore_inputs(task, given)
            writes.append(Write(Change(task, 0, 0, events), inputs is not None))
    records = audit_pb2.Batch.FromString(b"".join(batches)).records  # Joined, they parse as one.
    # All rows have one owner, because a new executor files those that it finds.
    commit = Commit(rows[0].owner, 0, writes, list(records))
    commit.write_rows(connection)
    assert not commit.duplicates
    _DELETE_ALL.run(connection)
