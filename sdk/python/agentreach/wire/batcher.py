"""The one batching primitive, behind every hot stream and every commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn

from agentreach.wire.limits import BATCH_BYTES, BATCH_ITEMS

FULL_BATCHES = 4
FULL_BYTES = FULL_BATCHES * BATCH_BYTES


class Batcher[T]:
    """Sends what has queued while the last send was in flight. There is no timer.

    `run` is the only sender, which is what a `grpc.aio` stream requires.
    """

    def __init__(self, *, max_items: int = BATCH_ITEMS) -> None:
        self._max_items = max_items
        self._items: deque[T] = deque()
        self._sizes: deque[int] = deque()
        self._queued_bytes = 0
        # Not an Event, whose calls would show in the latency of a lone item.
        self._wake: asyncio.Future[None] | None = None
        self._taken = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def has_whole_batch(self) -> bool:
        """Whether waiting would make the next batch no larger."""
        return self._queued_bytes >= BATCH_BYTES or len(self._items) >= self._max_items

    def put(self, item: T, size: int = 0) -> None:
        """Queues an item. Only its large parts need to be counted in `size`."""
        self._items.append(item)
        self._sizes.append(size)
        self._queued_bytes += size
        if (wake := self._wake) is not None:
            self._wake = None
            if not wake.cancelled():
                wake.set_result(None)

    @property
    def full(self) -> bool:
        return len(self._items) > FULL_BATCHES * self._max_items or self._queued_bytes > FULL_BYTES

    async def room(self) -> None:
        """Waits while the queue is full. A producer awaits this to bound memory."""
        while self.full:
            self._taken.clear()
            await self._taken.wait()

    async def run(self, send: Callable[[list[T]], Awaitable[object]]) -> NoReturn:
        """Sends until cancelled or until `send` raises; the failed batch is not kept."""
        create_future = asyncio.get_running_loop().create_future
        while True:
            if not self._items:
                self._wake = create_future()
                await self._wake
            await send(self._take())

    def _take(self) -> list[T]:
        items, sizes = self._items, self._sizes
        if len(items) <= self._max_items and self._queued_bytes <= BATCH_BYTES:
            batch = list(items)
            items.clear()
            sizes.clear()
            self._queued_bytes = 0
        else:
            batch, taken = [items.popleft()], sizes.popleft()
            while items and len(batch) < self._max_items and taken + sizes[0] <= BATCH_BYTES:
                batch.append(items.popleft())
                taken += sizes.popleft()
            self._queued_bytes -= taken
        self._taken.set()
        return batch
