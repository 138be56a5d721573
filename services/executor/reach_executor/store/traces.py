"""Finds the tasks of a trace."""

import sqlalchemy as sa

from reach_executor.core.task import Task
from reach_executor.store.schema import decode_task, tasks
from reach_model.identity import Caller
from reach_server.sql import matching


def in_trace(connection: sa.Connection, viewer: Caller, wanted: str, limit: int) -> list[Task]:
    """The oldest that the viewer may see. `wanted` is the id of the trace or of a task in it."""
    if not wanted.isalnum():  # PostgreSQL fails on some text.
        return []
    visible = sa.select(tasks.c.snapshot)
    if not viewer.has_role("admin", "auditor"):
        own = tasks.c.caller == viewer.subject
        visible = visible.where(own | matching(tasks.c.skill, viewer.owned))
    named = connection.scalar(visible.where(tasks.c.id == wanted))
    trace_id = decode_task(named).request.trace_id if named else wanted
    first = (tasks.c.id == trace_id) & tasks.c.trace_id.is_(None)
    query = visible.where(first | (tasks.c.trace_id == trace_id)).order_by(tasks.c.id)
    return [decode_task(row) for row in connection.scalars(query.limit(limit))]
