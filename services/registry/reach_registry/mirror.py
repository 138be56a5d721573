"""This replica's copy of the store, and the one way to change the store."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack
from typing import NoReturn
from weakref import WeakValueDictionary

from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.retry import is_outage, keep_running, through_outages
from reach_registry import blobs
from reach_registry.store import Changes, Item, OnChanges, Store, Write, unavailable
from reach_server import logs

# Long enough for etcd to elect a leader. After this long without the store, writes fail at once.
PATIENCE_S = 4.0
# Outlasts a call to a frozen member, so that the next member gets a turn.
RETRY_S = 10.0
WRITE_LIMIT_S = 60.0


class Mirror:
    def __init__(
        self, store: Store, on_changes: OnChanges, on_stale: Callable[[bool], object]
    ) -> None:
        self.store = store
        self.blobs = blobs.Blobs()
        self.loaded = asyncio.Event()
        self.failure = "no answer yet"
        self._on_changes = on_changes
        self._on_stale = on_stale
        self._items: dict[str, Item] = {}
        self._position = 0
        self._stale_since: float | None = time.monotonic()
        self._advanced = asyncio.Event()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def stale(self) -> bool:
        return self._stale_since is not None

    def revision_of(self, key: str) -> int:
        return item.revision if (item := self._items.get(key)) else 0

    async def follow(self) -> NoReturn:
        await keep_running(self._list_and_watch, self._lost)

    async def patiently[T](self, call: Callable[[], Awaitable[T]]) -> T:
        """Retries through a change of leader or member, but not through an outage."""
        async for attempt in through_outages(RETRY_S):
            if self._stale_since and time.monotonic() - self._stale_since > PATIENCE_S:
                break
            with attempt:
                return await call()
        raise ReachError("STORE_UNAVAILABLE", self.failure, retryable=True)

    async def transact[T](
        self, guarded: Collection[str], decide: Callable[[Write], T], reads: Collection[str] = ()
    ) -> T:
        """Commits what `decide` adds to the write, and returns once the mirror shows it.

        `decide` reads the mirror, and runs again if a key in `guarded` or `reads` had changed in
        the store. So a refusal, or a decision to write nothing, is as current as a write is.
        """
        try:
            async with asyncio.timeout(WRITE_LIMIT_S), AsyncExitStack() as held:
                # The guards alone would be correct, but this replica's writers would collide.
                for key in sorted(set(guarded)):
                    await held.enter_async_context(self._locks.setdefault(key, asyncio.Lock()))
                while True:
                    guards = {key: self.revision_of(key) for key in (*guarded, *reads)}
                    write = Write()
                    try:
                        result = decide(write)
                    except ReachError:
                        if await self._commit(guards, Write()):
                            raise
                    else:
                        if await self._commit(guards, write):
                            return result
        except TimeoutError:
            raise _outcome_unknown() from None

    async def _commit(self, guards: dict[str, int], write: Write) -> bool:
        chunks, write = blobs.split(write, f"{now_ms()}-{new_id()}")
        for key, chunk in chunks.items():
            await self._commit_small({}, Write({key: chunk}))
        if first_chunk := next(iter(chunks), None):
            guards = {**guards, first_chunk: self.revision_of(first_chunk) or -1}
        return await self._commit_small(guards, write)

    async def _commit_small(self, guards: dict[str, int], write: Write) -> bool:
        """If a guard fails, returns False once the mirror shows why."""
        tries = 0

        def send() -> Awaitable[int | None]:
            nonlocal tries
            tries += 1
            return self.store.commit(guards, write)

        try:
            revision = await self.patiently(send)
        except ReachError as error:
            if tries and write.values and is_outage(error):
                raise _outcome_unknown(error.message) from None
            raise
        if revision is None:
            await self._until(lambda: any(self.revision_of(k) != r for k, r in guards.items()))
            if tries == 1 or not write.values:
                return False
            # What failed the guard may be our own earlier try, whose reply was lost.
            if not self._shows(guards, write):
                raise _outcome_unknown()
        elif any(value is not None for value in write.values.values()):
            await self._until(lambda: self._position >= revision)
        else:
            # Deleting what is absent makes no revision to wait for.
            await self._until(
                lambda: not any(0 < self.revision_of(key) <= revision for key in write.values)
            )
        return True

    def _shows(self, guards: Mapping[str, int], write: Write) -> bool:
        return all(
            (item.value if (item := self._items.get(key)) else None) == write.values[key]
            for key in guards.keys() & write.values.keys()
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(RETRY_S):
            while not condition():
                await self._advanced.wait()

    async def _list_and_watch(self) -> None:
        """Listing after every break covers a compaction and a restored backup alike."""
        revision, items = await self.store.snapshot()
        changes: Changes = dict.fromkeys(self._items.keys() - items.keys())
        changes.update((key, item) for key, item in items.items() if self._items.get(key) != item)
        # Others may share etcd. A revision of theirs is one that no other replica would reach.
        newest = max((item.revision for item in items.values()), default=0)
        self._apply(max(newest, min(self._position, revision)), changes)
        if self.loaded.is_set():
            logs.info("store_found")
        self._stale_since = None
        self._on_stale(False)
        self.loaded.set()
        await self.store.watch(revision, self._apply)

    def _apply(self, revision: int, changes: Changes) -> None:
        for key, item in changes.items():
            if item is None:
                del self._items[key]
            else:
                self._items[key] = item
        self._position = revision
        self._on_changes(revision, self.blobs.resolve(changes))
        self._advanced.set()
        self._advanced.clear()

    def _lost(self, error: ReachError) -> None:
        if not self.stale or self.failure == "no answer yet":
            logs.warning("store_lost", message=error.message)
        self.failure = error.message
        if not self.stale:
            self._stale_since = time.monotonic()
            self._on_stale(True)


def _outcome_unknown(why: str = unavailable("it did not answer in time").message) -> ReachError:
    message = f"{why}; the change may or may not have been stored, and is safe to repeat"
    return ReachError("STORE_UNAVAILABLE", message, retryable=True)
