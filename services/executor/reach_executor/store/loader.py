"""Looks up many keys in one read of the store."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

import sqlalchemy as sa

from agentreach.wire.batcher import Batcher
from reach_server.sql import Database

KEYS_PER_READ = 128


class Loader[Key, Value]:
    """When an executor dies, all who waited on it ask at once, and a read costs a millisecond.

    A key never joins a read that has begun, so it sees all that was committed before it was asked.
    """

    def __init__(
        self,
        database: Database,
        query: Callable[[sa.Connection, Collection[Key]], Mapping[Key, Value]],
    ) -> None:
        self._database = database
        self._query = query
        self._asked: Batcher[tuple[Key, asyncio.Future[Value | None]]] = Batcher(
            max_items=KEYS_PER_READ
        )
        self._running: asyncio.Task[NoReturn] | None = None

    async def get(self, key: Key) -> Value | None:
        self._running = self._running or asyncio.create_task(self._asked.run(self._read))
        answer: asyncio.Future[Value | None] = asyncio.get_running_loop().create_future()
        self._asked.put((key, answer))
        return await answer

    async def _read(self, asked: list[tuple[Key, asyncio.Future[Value | None]]]) -> None:
        keys = {key for key, answer in asked if not answer.done()}
        if not keys:
            return
        try:
            found = await self._database.read(lambda connection: self._query(connection, keys))
        except Exception as error:
            for _, answer in asked:
                if not answer.done():
                    answer.set_exception(error)
        else:
            for key, answer in asked:
                if not answer.done():
                    answer.set_result(found.get(key))
