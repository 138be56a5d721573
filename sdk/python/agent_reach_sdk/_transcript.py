"""The chunks of a handler that still stand, when some come from children that may fail over."""

import asyncio
from collections.abc import Callable
from typing import Any

from agent_reach_sdk._attempt import Attempt
from agent_reach_sdk._events import AttemptStarted, Chunk, Retracted
from agent_reach_sdk._handles import AsyncTask
from agentreach.v1.agent_pb2 import Report


class Transcript:
    """Belongs to the loop. It holds chunks only while somebody may need them again."""

    def __init__(self, attempt: Attempt, send: Callable[[Report, int], None]) -> None:
        self.keep_all = False
        self._attempt = attempt
        self._send = send
        self._chunks: list[tuple[str, bool]] = []  # each with whether a child sent it
        self._one_child = asyncio.Lock()

    def note(self, text: str) -> None:
        """A chunk that the handler itself has sent."""
        if self.keep_all or self._one_child.locked():
            self._chunks.append((text, False))

    async def text(self) -> str:
        return "".join(text for text, _ in self._chunks)

    async def forward(self, child: AsyncTask) -> Any:
        """Children that run at once are shown one after another."""
        async with self._one_child:
            standing = 0
            try:
                async for event in child.events():
                    if isinstance(event, Chunk):
                        self._say(event.text, forwarded=True)
                        standing += 1
                        await self._attempt.drain()
                    elif isinstance(event, AttemptStarted | Retracted):
                        count = event.chunks if isinstance(event, Retracted) else standing
                        self._retract(count := min(count, standing))
                        standing -= count
                return await child.wait_result()
            except BaseException:
                if not (self._attempt.cancelled or self._attempt.ended):
                    self._retract(standing)
                raise
            finally:
                if not self.keep_all:
                    self._chunks.clear()

    def _say(self, text: str, *, forwarded: bool) -> None:
        self._chunks.append((text, forwarded))
        self._send(Report(chunk=text), len(text))

    def _retract(self, count: int) -> None:
        """Takes back the child's newest chunks, and repeats the handler's own among them."""
        if not count:
            return
        own: list[str] = []
        for _ in range(count):
            while not (last := self._chunks.pop())[1]:
                own.append(last[0])
        self._send(Report(retracted=count + len(own)), 0)
        for text in reversed(own):
            self._say(text, forwarded=False)
