"""A two-way stream to an executor, and its replacement without a gap."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from agent_reach_sdk._link import RPC_TIMEOUT_S, Link, Way, stop
from agentreach.wire.batcher import Batcher
from agentreach.wire.errors import ReachError
from agentreach.wire.streams import exchange


class Stream[Item]:
    """Counts as open from the executor's first response."""

    def __init__(self, link: Link, way: Way) -> None:
        self.way = way
        self.outgoing: Batcher[Item] = Batcher()
        self._link = link
        self._answered: asyncio.Future[None] = link.loop.create_future()

    async def open(
        self,
        call: grpc.aio.StreamStreamCall[Any, Any],
        pack: Callable[[list[Item]], object],
        receive: Callable[[Any], None],
    ) -> None:
        def receive_any(response: object) -> None:
            if not self._answered.done():
                self._answered.set_result(None)
            receive(response)

        self.running = asyncio.create_task(exchange(call, self.outgoing, pack, receive_any))
        try:
            await self.wait(self._answered, RPC_TIMEOUT_S)
        except BaseException:
            await stop(self.running)
            call.cancel()
            raise

    async def wait(self, event: asyncio.Future[None], timeout: float | None = None) -> None:
        """Waits for the event, and raises if the stream ends or the time runs out first."""
        await asyncio.wait(
            [self.running, event], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )
        if event.done() and not self.running.done():
            return
        message = f"the executor at {self.way.executor} does not answer"
        try:
            if self.running.done() and not self.running.cancelled():
                self.running.result()
            raise ReachError("UNAVAILABLE", message, retryable=True)
        except ReachError as error:
            self._link.failed(self.way, error)
            raise


async def stay_connected[Item](
    link: Link,
    connect: Callable[[], Awaitable[Stream[Item]]],
    should_move: Callable[[Way], bool] = lambda way: False,
) -> None:
    """Holds a stream until it breaks. An outdated one is closed only once its successor is open."""
    stream = await connect()
    try:
        while True:
            await stream.wait(link.polled)
            if should_move(stream.way) or link.outdated(stream.way):
                with suppress(ReachError):
                    old, stream = stream, await connect()
                    await stop(old.running)
    finally:
        await stop(stream.running)
