"""An agent's outgoing calls."""

import asyncio
from pathlib import Path

from agent_reach_sdk import _blocking
from agent_reach_sdk._link import Link
from agent_reach_sdk._session import Session
from agentreach.v1.executor_pb2 import Command, Reply


class Calls:
    """One session for the agent's own calls, and one for each executor that holds a parent."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._own = Session(link)
        self._nested: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def ask(self, command: Command, size: int = 0) -> asyncio.Future[Reply]:
        reply: asyncio.Future[Reply] = self.link.loop.create_future()
        self._own.send(command, size, reply)
        return reply

    def ask_from_thread(self, command: Command, size: int) -> Reply:
        loop = self.link.loop
        _blocking.check_may_block(loop)
        reply: _blocking.Latch[Reply] = _blocking.Latch()
        loop.call_soon_threadsafe(self._own.send, command, size, reply)
        return reply.result()

    def ask_at(self, executor: str, command: Command, size: int) -> asyncio.Future[Reply]:
        """Prefers that executor, which saves it a hop."""
        listed = self.link.executors
        if executor == self._own.executor or executor not in listed or len(listed) == 1:
            return self.ask(command, size)
        if executor not in self._nested:
            self._retire_unlisted()
            self._nested[executor] = Session(self.link, pinned=executor)
        reply: asyncio.Future[Reply] = self.link.loop.create_future()
        self._nested[executor].send(command, size, reply)
        return reply

    def folder(self) -> Path:
        return Path()

    async def close(self) -> None:
        sessions = [self._own, *self._nested.values()]
        await asyncio.gather(*(session.close() for session in sessions), *self._closing)

    def _retire_unlisted(self) -> None:
        for executor in self._nested.keys() - self.link.executors.keys():
            if self._nested[executor].idle:
                closing = asyncio.create_task(self._nested.pop(executor).close())
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)
