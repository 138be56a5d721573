"""The executor's tables, and how tasks and events are encoded in them."""

import hashlib
from pathlib import Path

import msgspec
import sqlalchemy as sa

from reach_executor.core.chain_state import Effect
from reach_executor.core.task import SUCCEEDED, AnyEvent, Task, Turn
from reach_server.sql import Name, Serial

MIGRATIONS = Path(__file__).parent / "migrations"
VERSION_TABLE = "executor_schema"

metadata = sa.MetaData()

# A literal, because a database only uses a partial index for a query that repeats its condition.
NOT_SUCCEEDED = sa.text(f"state <> {SUCCEEDED}")
ENDED = sa.text(f"state >= {SUCCEEDED}")
IN_CONVERSATION = sa.text("conversation IS NOT NULL")
JOINS_TRACE = sa.text("trace_id IS NOT NULL")

tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("id", Name, primary_key=True),
    sa.Column("call_key", sa.LargeBinary),
    sa.Column("caller", Name, nullable=False),
    sa.Column("skill", Name, nullable=False),
    sa.Column("root_id", Name),
    sa.Column("trace_id", Name),  # unset where it is the task's own id, which spares the index
    sa.Column("conversation", sa.LargeBinary),
    sa.Column("owner", Name, nullable=False),
    sa.Column("state", sa.SmallInteger, nullable=False),
    sa.Column("ended_at_ms", sa.BigInteger, nullable=False),
    # Rewritten at every change, so the inputs and the output are in the log instead.
    sa.Column("snapshot", sa.LargeBinary, nullable=False),
    sa.Index("tasks_by_key", "call_key", unique=True),
    sa.Index(
        "tasks_by_conversation",
        "conversation",
        "id",
        sqlite_where=IN_CONVERSATION,
        postgresql_where=IN_CONVERSATION,
    ),
    sa.Index(
        "tasks_by_trace", "trace_id", "id", sqlite_where=JOINS_TRACE, postgresql_where=JOINS_TRACE
    ),
    # The columns after the id let a second filter be checked without reading the rows.
    sa.Index(
        "tasks_by_caller", "caller", "id", "skill", sqlite_where=ENDED, postgresql_where=ENDED
    ),
    sa.Index("tasks_by_skill", "skill", "id", "caller", sqlite_where=ENDED, postgresql_where=ENDED),
    sa.Index(
        "tasks_by_state",
        *("state", "id", "caller", "skill"),
        sqlite_where=NOT_SUCCEEDED,
        postgresql_where=NOT_SUCCEEDED,
    ),
)

# One row for the events that a commit added to a task. Its first row also holds the inputs.
task_log = sa.Table(
    "task_log",
    metadata,
    sa.Column("task_id", Name, primary_key=True),
    sa.Column("last_sequence", sa.Integer, primary_key=True),
    sa.Column("events", sa.LargeBinary, nullable=False),
    sa.Column("inputs", sa.LargeBinary),
)

slots = sa.Table(
    "slots",
    metadata,
    sa.Column("task_id", Name, primary_key=True),
    sa.Column("name", Name, primary_key=True),
    sa.Index("slots_by_name", "name"),
)

# Abandoned writes that their agents have since reported as stopped, with any late output.
stops = sa.Table(
    "stops",
    metadata,
    sa.Column("task_id", Name, primary_key=True),
    sa.Column("attempt", sa.Integer, primary_key=True),
    sa.Column("output", sa.LargeBinary, nullable=False),
)

# One row for each executor process that owns tasks. A process without its row cannot write.
executors = sa.Table(
    "executors",
    metadata,
    sa.Column("id", Name, primary_key=True),
    sa.Column("address", Name, nullable=False),
    sa.Column("beat", sa.BigInteger, nullable=False),  # rises for as long as it lives
)
RESIGNED = -1  # the beat of one that has stopped and may be adopted at once

outbox = sa.Table(
    "audit_outbox",
    metadata,
    sa.Column("id", Serial, sa.Identity(), primary_key=True),
    sa.Column("owner", Name, nullable=False),
    sa.Column("batch", sa.LargeBinary, nullable=False),
)

# Small SQLite commits that are durable, but not yet filed in the tables above.
inbox = sa.Table(
    "inbox",
    metadata,
    sa.Column("id", Serial, sa.Identity(), primary_key=True),
    sa.Column("owner", Name, nullable=False),
    sa.Column("entry", sa.LargeBinary, nullable=False),
)

files = sa.Table(
    "files",
    metadata,
    sa.Column("id", Name, primary_key=True),
    sa.Column("uploader", Name, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("sha256", Name, nullable=False),
    sa.Column("state", sa.SmallInteger, nullable=False),
    sa.Column("keep_until_ms", sa.BigInteger, nullable=False),
    sa.Index("files_by_uploader", "uploader", "state"),
)

file_holds = sa.Table(
    "file_holds",
    metadata,
    sa.Column("file_id", Name, primary_key=True),
    sa.Column("task_id", Name, primary_key=True),
)


class _Inputs(msgspec.Struct, array_like=True, gc=False):
    """What is large in a task and never changes."""

    payload_json: str
    history: tuple[Turn, ...] = ()
    carried: tuple[Effect, ...] = ()


_decode_inputs = msgspec.msgpack.Decoder(_Inputs).decode
encode = msgspec.msgpack.Encoder().encode
decode_task = msgspec.msgpack.Decoder(Task).decode
decode_events = msgspec.msgpack.Decoder(list[AnyEvent]).decode


def encode_task(task: Task) -> bytes:
    if task.part:
        task = msgspec.structs.replace(task, carried=(), ending=None)
    return encode(msgspec.structs.replace(task, payload_json="", output_json="", history=()))


def encode_inputs(task: Task) -> bytes:
    return encode(_Inputs(task.payload_json, task.history, task.carried))


def restore_inputs(task: Task, stored: bytes) -> Task:
    inputs = _decode_inputs(stored)
    task.payload_json, task.history = inputs.payload_json, inputs.history
    task.carried = inputs.carried
    return task


def conversation_key(task: Task) -> bytes:
    """Apart for each caller and skill, so that neither can read another's turns.

    Also for each origin, since an agent may pass on the name that two of its callers chose.
    """
    caller, origin = task.request.caller.subject, task.origin_caller.subject
    names = [caller, task.skill, task.request.session_id, *[origin] * (origin != caller)]
    return hashlib.sha256(encode(names)).digest()
