"""Writes that need no fence, because they touch only what has ended."""

import sqlalchemy as sa

from reach_executor.store.schema import stops, task_log, tasks

PRUNE_BATCH = 200


def release_key(connection: sa.Connection, task_id: str) -> None:
    connection.execute(tasks.update().where(tasks.c.id == task_id).values(call_key=None))


def prunable(connection: sa.Connection, ended_before_ms: int, after_id: str) -> list[str]:
    """A task below an unfinished root stays, because a replay may ask for its result."""
    root = tasks.alias("root")
    root_runs = sa.exists().where(root.c.id == tasks.c.root_id, root.c.ended_at_ms == 0)
    created_before = f"{ended_before_ms * 1000:014x}"  # ids begin with the time
    query = sa.select(tasks.c.id).where(
        tasks.c.id > after_id,
        tasks.c.id < created_before,
        tasks.c.ended_at_ms.between(1, ended_before_ms),
        ~root_runs,
    )
    return list(connection.scalars(query.order_by(tasks.c.id).limit(PRUNE_BATCH)))


def prune(connection: sa.Connection, ids: list[str]) -> None:
    connection.execute(tasks.delete().where(tasks.c.id.in_(ids)))
    connection.execute(stops.delete().where(stops.c.task_id.in_(ids)))
    connection.execute(task_log.delete().where(task_log.c.task_id.in_(ids)))
