"""Records, their series and the batches that brought them."""

import sqlalchemy as sa
from alembic import op

from reach_server.sql import Name, Serial

revision = "audit_0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "audit_records",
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
    op.create_table(
        "audit_series",
        sa.Column("id", sa.LargeBinary, primary_key=True),
        sa.Column("kind", Name, nullable=False, index=True),
        sa.Column("caller", Name, nullable=False, index=True),
        sa.Column("agent_id", Name, nullable=False, index=True),
        sa.Column("skill", Name, nullable=False, index=True),
    )
    op.create_table(
        "audit_batches",
        sa.Column("sequence", Serial, primary_key=True, autoincrement=False),
        sa.Column("hash", Name, nullable=False),
        sa.Column("batch_id", Name, nullable=False, index=True),
        sa.Column("stored_at_ms", sa.BigInteger, nullable=False),
        sa.Column("seal", Name, nullable=False),
    )
