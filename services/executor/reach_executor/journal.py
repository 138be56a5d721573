"""Group commit: everything that queued during the last commit goes into the next."""

import asyncio
import time
from collections.abc import Callable, Sized
from typing import NoReturn, Protocol

from agentreach.v1 import audit_pb2
from agentreach.wire.batcher import Batcher
from agentreach.wire.errors import ReachError
from reach_executor.pacing import STEP_S, Pacing
from reach_executor.store.database import TaskDatabase
from reach_executor.store.writer import Commit, Fenced, Write
from reach_server import logs

RETRY_S = 0.2
STUCK_AFTER_S = 5.0
MAX_COMMIT_ITEMS = 512

# The writes of one list are committed together. A callback runs once all before it is durable.
_Item = list[Write] | audit_pb2.Record | Callable[[], object]


class Owner(Protocol):
    @property
    def live(self) -> Sized: ...
    def still_wanted(self, writes: list[Write]) -> list[Write]: ...
    def committed(self, writes: list[Write], commit: Commit) -> None: ...
    def store_failed(self, error: ReachError, in_doubt: list[Write]) -> None: ...


class Journal:
    def __init__(self, database: TaskDatabase, owner_id: str) -> None:
        self._database = database
        self._owner_id = owner_id
        self._queue: Batcher[_Item] = Batcher(max_items=MAX_COMMIT_ITEMS)
        self._beat = 0
        self._beat_due = False
        self._closed = False
        self._failure: ReachError | None = None
        self._committing_since: float | None = None
        self.put = self._queue.put
        self.room = self._queue.room
        self.on_outbox: Callable[[int], object] = lambda size: None

    @property
    def problem(self) -> ReachError | None:
        """Why new work cannot be taken now."""
        since = self._committing_since
        if self._failure is None and since and time.monotonic() - since > STUCK_AFTER_S:
            return ReachError("STORE_UNAVAILABLE", "the database does not answer", retryable=True)
        return self._failure

    def beat(self) -> None:
        """Commits even if nothing changed, which shows peers that this executor is alive."""
        if not self._beat_due:
            self._beat_due = True
            self.put([])

    async def flush(self) -> None:
        flushed = asyncio.Event()
        self.put(flushed.set)
        await flushed.wait()

    async def close(self) -> None:
        """Commits what is queued, and nothing after it."""
        self.put(lambda: setattr(self, "_closed", True))
        await self.flush()

    async def run(self, owner: Owner) -> NoReturn:
        pacing = Pacing() if self._database.is_sqlite else None

        async def commit_batch(items: list[_Item]) -> None:
            writes: list[Write] = []
            records, callbacks = [], []
            for item in items:
                if type(item) is list:
                    writes += item
                elif callable(item):
                    callbacks.append(item)
                elif isinstance(item, audit_pb2.Record):
                    records.append(item)
            began = time.monotonic()
            if (writes or records or self._beat_due) and not self._closed:
                await self._commit(owner, writes, records)
            for callback in callbacks:
                callback()
            ended = time.monotonic()
            if pacing and pacing.should_hold(len(items), len(owner.live), began, ended):
                await self._hold(pacing)
            elif self._queue:  # Lets the replies leave before the next commit blocks the loop.
                await asyncio.sleep(0)

        await self._queue.run(commit_batch)

    async def _hold(self, pacing: Pacing) -> None:
        await asyncio.sleep(0)
        while not self._queue.has_whole_batch:
            before_s = time.thread_time()
            await asyncio.sleep(STEP_S)
            busy_s = time.thread_time() - before_s
            if not pacing.should_hold_on(len(self._queue), busy_s, time.monotonic()):
                return

    async def _commit(
        self, owner: Owner, writes: list[Write], records: list[audit_pb2.Record]
    ) -> None:
        """Tries until it succeeds: what is in memory is already ahead of the store."""
        # A SQLite commit is never in doubt, so it need not spend a page write on being counted.
        advance = self._beat_due or not self._database.is_sqlite
        self._beat, self._beat_due = self._beat + advance, False
        self._committing_since = time.monotonic()
        in_doubt = False
        while True:
            if not in_doubt:
                writes = owner.still_wanted(writes)
                commit = Commit(self._owner_id, self._beat, writes, records, advance=advance)
            try:
                await self._database.commit(commit)
                break
            except Fenced:
                raise
            except ReachError as error:
                # SQLite knows that a commit failed; a server's answer may have been lost.
                in_doubt = commit.reached_commit and not self._database.is_sqlite
                if self._failure is None:
                    logs.warning("store_lost", message=error.message)
                self._failure = error
                owner.store_failed(error, writes if in_doubt else [])
                await asyncio.sleep(RETRY_S)
        if self._failure is not None:
            logs.info("store_back")
        self._failure = self._committing_since = None
        if commit.outbox_bytes:
            self.on_outbox(commit.outbox_bytes)
        owner.committed(writes, commit)
