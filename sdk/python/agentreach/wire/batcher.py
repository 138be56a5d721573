"""The one batching primitive, behind every hot stream and every commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from agentreach.wire.limits import BATCH_BYTES, BATCH_ITEMS

T = TypeVar("T")


class Batcher(Generic[T]):
    """Sends what has queued while the last send was in flight. There is no timer.

    `run` is the only sender, which is what a `grpc.aio` stream requires.
    """

    def __init__(self, *, max_items: int = BATCH_ITEMS, max_bytes: int = BATCH_BYTES) -> None:
        self._max_items = max_items
        self._max_bytes = max_bytes
        self._items: deque[T] = deque()
        self._sizes: deque[int] = deque()
        self._queued_bytes = 0
        self._filled = asyncio.Event()
        self._taken = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, size: int = 0) -> None:
        """Queues an item. Only its large parts need to be counted in `size`."""
        if not self._items:
            self._filled.set()
        self._items.append(item)
        self._sizes.append(size)
        self._queued_bytes += size

    @property
    def full(self) -> bool:
        return len(self._items) > 4 * self._max_items or self._queued_bytes > 4 * self._max_bytes

    async def room(self) -> None:
        """Waits while the queue is full. A producer awaits this to bound memory."""
        while self.full:
            self._taken.clear()
            await self._taken.wait()

    async def run(self, send: Callable[[list[T]], Awaitable[object]]) -> NoReturn:
        """Sends until cancelled or until `send` raises; the failed batch is not kept."""
        while True:
            await self._filled.wait()
            await send(self._take())

    def _take(self) -> list[T]:
        items, sizes = self._items, self._sizes
        if len(items) <= self._max_items and self._queued_bytes <= self._max_bytes:
            batch = list(items)
            items.clear()
            sizes.clear()
            self._queued_bytes = 0
        else:
            batch, taken = [items.popleft()], sizes.popleft()
            while items and len(batch) < self._max_items and taken + sizes[0] <= self._max_bytes:
                batch.append(items.popleft())
                taken += sizes.popleft()
            self._queued_bytes -= taken
        if not items:
            self._filled.clear()
        self._taken.set()
        return batch
