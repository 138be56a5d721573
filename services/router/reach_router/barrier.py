"""Waits until the router has seen all that the registry has."""

import asyncio
from contextlib import suppress
from typing import NoReturn

import grpc

from agentreach.v1 import registry_pb2
from agentreach.wire.batcher import Batcher
from reach_server.view import RegistryView

# An answer from a view that is a little behind is better than none.
CATCH_UP_LIMIT_S = 1.0


class Barrier:
    """Those who arrive during one GetRevision share the next: its answer may predate them."""

    def __init__(self, view: RegistryView) -> None:
        self._view = view
        self._waiting: Batcher[asyncio.Event] = Batcher()
        self._moved = asyncio.Event()
        view.listeners.append(lambda _: self._moved.set())

    async def catch_up(self) -> None:
        if not self._view.stale_for_ms:
            passed = asyncio.Event()
            self._waiting.put(passed)
            with suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_LIMIT_S):
                    await passed.wait()

    async def run(self) -> NoReturn:
        await self._waiting.run(self._let_through)

    async def _let_through(self, waiting: list[asyncio.Event]) -> None:
        view = self._view
        with suppress(TimeoutError, grpc.aio.AioRpcError):
            async with asyncio.timeout(CATCH_UP_LIMIT_S):
                request = registry_pb2.GetRevisionRequest(topics=view.topics)
                latest = await view.registry.GetRevision(request, metadata=view.metadata)
                while view.revision < latest.revision and not view.stale_for_ms:
                    self._moved.clear()
                    await self._moved.wait()
        for passed in waiting:
            passed.set()
