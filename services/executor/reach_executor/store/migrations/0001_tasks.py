"""The first tables."""

import sqlalchemy as sa
from alembic import op

from reach_server.sql import Name, Serial

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tasks",
        sa.Column("id", Name, primary_key=True),
        sa.Column("call_key", sa.LargeBinary),
        sa.Column("caller", Name, nullable=False),
        sa.Column("skill", Name, nullable=False),
        sa.Column("root_id", Name),
        sa.Column("trace_id", Name),
        sa.Column("conversation", sa.LargeBinary),
        sa.Column("owner", Name, nullable=False),
        sa.Column("state", sa.SmallInteger, nullable=False),
        sa.Column("ended_at_ms", sa.BigInteger, nullable=False),
        sa.Column("snapshot", sa.LargeBinary, nullable=False),
    )
    op.create_index("tasks_by_key", "tasks", ["call_key"], unique=True)
    where = sa.text("state >= 5")
    for columns in (["caller", "id", "skill"], ["skill", "id", "caller"]):
        name = f"tasks_by_{columns[0]}"
        op.create_index(name, "tasks", columns, sqlite_where=where, postgresql_where=where)
    where = sa.text("conversation IS NOT NULL")
    op.create_index(
        "tasks_by_conversation",
        "tasks",
        ["conversation", "id"],
        sqlite_where=where,
        postgresql_where=where,
    )
    where = sa.text("trace_id IS NOT NULL")
    op.create_index(
        "tasks_by_trace", "tasks", ["trace_id", "id"], sqlite_where=where, postgresql_where=where
    )
    where = sa.text("state <> 5")
    columns = ["state", "id", "caller", "skill"]
    op.create_index("tasks_by_state", "tasks", columns, sqlite_where=where, postgresql_where=where)
    op.create_table(
        "task_log",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("last_sequence", sa.Integer, primary_key=True),
        sa.Column("events", sa.LargeBinary, nullable=False),
        sa.Column("inputs", sa.LargeBinary),
    )
    op.create_table(
        "slots",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("name", Name, primary_key=True),
    )
    op.create_index("slots_by_name", "slots", ["name"])
    op.create_table(
        "stops",
        sa.Column("task_id", Name, primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True),
        sa.Column("output", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "executors",
        sa.Column("id", Name, primary_key=True),
        sa.Column("address", Name, nullable=False),
        sa.Column("beat", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "audit_outbox",
        sa.Column("id", Serial, sa.Identity(), primary_key=True),
        sa.Column("owner", Name, nullable=False),
        sa.Column("batch", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "inbox",
        sa.Column("id", Serial, sa.Identity(), primary_key=True),
        sa.Column("owner", Name, nullable=False),
        sa.Column("entry", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "files",
        sa.Column("id", Name, primary_key=True),
        sa.Column("uploader", Name, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("sha256", Name, nullable=False),
        sa.Column("state", sa.SmallInteger, nullable=False),
        sa.Column("keep_until_ms", sa.BigInteger, nullable=False),
    )
    op.create_index("files_by_uploader", "files", ["uploader", "state"])
    op.create_table(
        "file_holds",
        sa.Column("file_id", Name, primary_key=True),
        sa.Column("task_id", Name, primary_key=True),
    )
