"""Which executor owns which tasks."""

from typing import NamedTuple

import sqlalchemy as sa

from reach_executor.core.task import PENDING, SUCCEEDED
from reach_executor.store import inbox
from reach_executor.store.schema import NOT_SUCCEEDED, RESIGNED, executors, outbox, tasks
from reach_executor.store.writer import Fenced
from reach_server.sql import BulkInsert, lock

_UNFINISHED = (tasks.c.state.between(PENDING, SUCCEEDED - 1), NOT_SUCCEEDED)


class Owner(NamedTuple):
    id: str
    address: str
    beat: int


def enlist(connection: sa.Connection, owner: str, address: str) -> None:
    """From now on peers leave nothing in the inbox, where this executor would not see it."""
    inbox.file(connection)
    BulkInsert(executors).run(connection, [(owner, address, 0)])


def resign(connection: sa.Connection, owner: str) -> None:
    connection.execute(executors.update().where(executors.c.id == owner).values(beat=RESIGNED))


def everyone(connection: sa.Connection) -> list[Owner]:
    return [Owner(*row) for row in connection.execute(executors.select())]


class Adoption:
    """Takes a silent peer's tasks. Like a Commit, it is safe to run again."""

    def __init__(self, heir: str, peer: Owner) -> None:
        self._heir = heir
        self._peer = peer
        self.task_ids: list[str] = []

    def run(self, connection: sa.Connection) -> None:
        heir, peer = self._heir, self._peer
        lock(connection, "adoption")
        if not connection.scalar(sa.select(sa.exists().where(executors.c.id == heir))):
            raise Fenced
        still_silent = (executors.c.id == peer.id, executors.c.beat == peer.beat)
        if connection.execute(executors.delete().where(*still_silent)).rowcount:
            take = tasks.update().where(tasks.c.owner == peer.id, *_UNFINISHED).values(owner=heir)
            self.task_ids = list(connection.scalars(take.returning(tasks.c.id)))
            connection.execute(outbox.update().where(outbox.c.owner == peer.id).values(owner=heir))
        elif self.task_ids:
            # An earlier run got this far. Either it committed or another heir was quicker.
            owner = sa.select(tasks.c.owner).where(tasks.c.id == self.task_ids[0])
            if connection.scalar(owner) != heir:
                self.task_ids = []
