"""What chains, rollbacks and resumptions read from the store, and the record of stopped writes."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from reach_executor.core.chain_steps import key_prefix
from reach_executor.core.task import Task
from reach_executor.store import queries
from reach_executor.store.schema import decode_task, stops, tasks
from reach_server.sql import BulkInsert

_INSERT_STOPS = BulkInsert(stops)


def whole(connection: sa.Connection, task_id: str) -> Task | None:
    stored = queries.by_id(connection, task_id)
    return stored and _filled(connection, stored.task)


def ended_steps(connection: sa.Connection, chain_ids: Collection[str]) -> list[Task]:
    steps = []
    for prefix in map(key_prefix, chain_ids):
        below = tasks.c.call_key.between(prefix, prefix + b"\xff")
        query = sa.select(tasks.c.snapshot).where(below, tasks.c.ended_at_ms > 0)
        steps += [_filled(connection, decode_task(row)) for row in connection.scalars(query).all()]
    return steps


def stopped(connection: sa.Connection, task_ids: Collection[str]) -> dict[str, dict[int, str]]:
    """The attempts of each task that have stopped, each with its late output or ""."""
    found: dict[str, dict[int, str]] = {}
    for row in connection.execute(sa.select(stops).where(stops.c.task_id.in_(task_ids))):
        found.setdefault(row.task_id, {})[row.attempt] = row.output.decode()
    return found


def note_stops(connection: sa.Connection, stopped: Sequence[tuple[str, int, str]]) -> None:
    """Needs no fence: any executor may hear that an attempt has stopped, and it stays true."""
    _INSERT_STOPS.run(connection, [(id_, number, late.encode()) for id_, number, late in stopped])


def _filled(connection: sa.Connection, task: Task) -> Task:
    return queries.with_output(connection, queries.with_payload(connection, task))
