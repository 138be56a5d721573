"""The task store's database, which hides the inbox from all who read or write it."""

from collections.abc import Callable
from functools import partial

import sqlalchemy as sa

from agentreach.wire.errors import ReachError
from reach_executor.store import inbox
from reach_executor.store.writer import Commit
from reach_server.sql import Database


class TaskDatabase(Database):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._inbox = inbox.Inbox()

    async def commit(self, commit: Commit) -> None:
        if not (self.is_sqlite and self._transact(partial(self._inbox.add, commit), begin=False)):
            await self.write(commit.run)

    async def read[T](self, query: Callable[[sa.Connection], T]) -> T:
        try:
            await self._file()
        except ReachError:
            return await super().write(partial(self._read_without_disk, query))
        return await super().read(query)

    async def read_filed[T](self, query: Callable[[sa.Connection], T]) -> T:
        """Fails on a full disk. The outbox needs this: its ids differ from filing to filing."""
        await self._file()
        return await super().read(query)

    async def write[T](self, change: Callable[[sa.Connection], T]) -> T:
        def after_filing(connection: sa.Connection) -> T:
            if self._inbox.size:
                inbox.file(connection)
            return change(connection)

        result = await super().write(after_filing)
        self._inbox = inbox.Inbox()
        return result

    async def _file(self) -> None:
        if self._inbox.size:
            await self.write(lambda connection: None)

    @staticmethod
    def _read_without_disk[T](query: Callable[[sa.Connection], T], connection: sa.Connection) -> T:
        """A full disk must not stop reads, so this one sees a filing that is then undone."""
        inbox.file(connection)
        result = query(connection)
        connection.exec_driver_sql("ROLLBACK")
        return result
