"""The tables, and how a record's fields become their indexed columns."""

from hashlib import blake2b, sha256

import sqlalchemy as sa
from google.protobuf.message import DecodeError

from agentreach.v1.audit_pb2 import Record
from reach_model.audit_chain import pack
from reach_server.sql import Name, Serial

MAX_INDEXED_CHARS = 256  # PostgreSQL refuses an index entry over about 2,700 bytes

metadata = sa.MetaData()

records = sa.Table(
    "audit_records",
    metadata,
    sa.Column("sequence", Serial, primary_key=True, autoincrement=False),
    sa.Column("at_ms", sa.BigInteger, nullable=False),
    sa.Column("series", sa.LargeBinary, nullable=False),
    sa.Column("task_id", Name, nullable=False),
    sa.Column("trace_id", Name, nullable=False),
    sa.Column("body", sa.LargeBinary, nullable=False),
    sa.Index("audit_records_by_time", "at_ms", "sequence"),
    sa.Index("audit_records_by_series", "series", "at_ms", "sequence"),
    sa.Index("audit_records_by_task", "task_id", "at_ms", "sequence"),
    sa.Index("audit_records_by_trace", "trace_id", "at_ms", "sequence"),
)

# Records that share kind, caller, agent and skill form a series. One index on it costs a write
# less than four would, and serves any combination of those filters with any caller's visibility.
series = sa.Table(
    "audit_series",
    metadata,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("kind", Name, nullable=False, index=True),
    sa.Column("caller", Name, nullable=False, index=True),
    sa.Column("agent_id", Name, nullable=False, index=True),
    sa.Column("skill", Name, nullable=False, index=True),
)

# Each batch that was stored, with the last record that it added. See `seals`.
batches = sa.Table(
    "audit_batches",
    metadata,
    sa.Column("sequence", Serial, primary_key=True, autoincrement=False),
    sa.Column("hash", Name, nullable=False),
    sa.Column("batch_id", Name, nullable=False, index=True),
    sa.Column("stored_at_ms", sa.BigInteger, nullable=False),
    sa.Column("seal", Name, nullable=False),
)


def indexable(text: str) -> str:
    """The text, or a stand-in with the same start if a database could not index it."""
    if len(text) <= MAX_INDEXED_CHARS and "\0" not in text:
        return text
    return text[:MAX_INDEXED_CHARS].replace("\0", "\ufffd") + sha256(text.encode()).hexdigest()


def series_row(names: tuple[str, ...]) -> tuple[bytes | str, ...]:
    return (blake2b(pack(names), digest_size=16).digest(), *map(indexable, names))


def series_names(record: Record) -> tuple[str, ...]:
    return (record.kind, record.caller, record.agent_id, record.skill)


def read_body(sequence: int, body: bytes) -> Record:
    """A damaged body becomes a record that fails verification, and hides no other."""
    try:
        return Record.FromString(body)
    except DecodeError:
        return Record(sequence=max(sequence, 0), kind="unreadable")
