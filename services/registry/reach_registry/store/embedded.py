"""A single-node stand-in for etcd: keys in memory, made durable in SQLite.

Leases, and the keys under them, end with the process, as etcd's do in a long outage.
"""

import asyncio
import itertools
import sqlite3
import time
from collections import ChainMap, deque
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, NoReturn

from agentreach.wire.batcher import Batcher
from agentreach.wire.errors import ReachError
from agentreach.wire.tasks import first_to_end
from reach_registry.store import (
    MAX_OPERATIONS,
    MAX_WRITE_BYTES,
    Changes,
    Item,
    Lease,
    OnChanges,
    Write,
    lease_lost,
    unavailable,
)

MIN_TTL_S = 2  # as in etcd
EXPIRY_SCAN_S = 0.25
HISTORY_REVISIONS = 256

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, value BLOB, revision INTEGER);
CREATE TABLE IF NOT EXISTS head (id INTEGER PRIMARY KEY, revision INTEGER);
INSERT OR IGNORE INTO head VALUES (0, 1);
COMMIT;
"""


class _Commit(NamedTuple):
    guards: Mapping[str, int]
    write: Write
    outcome: asyncio.Future[int | ReachError | None]


class EmbeddedStore:
    def __init__(self, directory: Path) -> None:
        path = directory / "registry.db"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with ExitStack() as undo:
                self._database = db = sqlite3.connect(path, timeout=0, check_same_thread=False)
                undo.callback(db.close)
                db.executescript(_SCHEMA)
                rows = db.execute("SELECT key, value, revision FROM items").fetchall()
                self._revision: int = db.execute("SELECT revision FROM head").fetchone()[0]
                undo.pop_all()
        except (OSError, sqlite3.Error) as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            why = "another registry has it open; replicas need REACH_ETCD" if busy else error
            raise ReachError("INVALID_ARGUMENT", f"cannot use {path}: {why}") from None
        self._items = {key: Item(value, revision) for key, value, revision in rows}
        self._history: deque[tuple[int, Changes]] = deque(maxlen=HISTORY_REVISIONS)
        self._advanced = asyncio.Event()
        self._commits = Batcher[_Commit](max_items=HISTORY_REVISIONS // 2)
        self._lease_ids = itertools.count(1)
        self._ttls: dict[int, int] = {}
        self._deadlines: dict[int, float] = {}
        self._leased: dict[str, int] = {}

    async def run(self) -> NoReturn:
        await first_to_end(self._commits.run(self._commit_group), self._expire())
        raise AssertionError("both jobs run for ever")

    async def close(self) -> None:
        self._database.close()

    async def ping(self) -> None:
        pass

    async def snapshot(self) -> tuple[int, dict[str, Item]]:
        return self._revision, dict(self._items)

    async def watch(self, after: int, on_changes: OnChanges) -> NoReturn:
        while True:
            behind = self._revision - after
            if behind > len(self._history):
                raise unavailable("the watch fell behind a compaction")
            for index in range(-behind, 0):
                after, changes = self._history[index]
                on_changes(after, changes)
            await self._advanced.wait()

    async def commit(self, guards: Mapping[str, int], write: Write) -> int | None:
        if max(len(guards), len(write.values)) > MAX_OPERATIONS or write.size > MAX_WRITE_BYTES:
            raise ReachError("TOO_LARGE", "the write is too large for one transaction")
        commit = _Commit(guards, write, asyncio.get_running_loop().create_future())
        self._commits.put(commit, write.size)
        outcome = await commit.outcome
        if isinstance(outcome, ReachError):
            raise outcome
        return outcome

    async def grant(self, ttl_s: int) -> Lease:
        lease = Lease(next(self._lease_ids), max(ttl_s, MIN_TTL_S))
        self._ttls[lease.id] = lease.ttl_s
        await self.renew(lease.id)
        return lease

    async def renew(self, lease: int) -> bool:
        if lease in self._ttls:
            self._deadlines[lease] = time.monotonic() + self._ttls[lease]
        return lease in self._ttls

    async def _expire(self) -> NoReturn:
        unswept = False
        while True:
            await asyncio.sleep(EXPIRY_SCAN_S)
            now = time.monotonic()
            expired = [lease for lease, deadline in self._deadlines.items() if deadline < now]
            for lease in expired:
                del self._deadlines[lease], self._ttls[lease]
            if expired or unswept:
                unswept = await self._drop_orphans()

    async def _drop_orphans(self) -> bool:
        """Says whether some may be left, such as one from a commit that was under way."""
        await self.commit({}, Write())
        orphans = [key for key, lease in self._leased.items() if lease not in self._ttls]
        drops = (
            self.commit({key: self._items[key].revision}, Write({key: None})) for key in orphans
        )
        await asyncio.gather(*drops, return_exceptions=True)
        return bool(orphans)

    async def _commit_group(self, commits: list[_Commit]) -> None:
        revisions: list[tuple[int, Changes]] = []
        state: ChainMap[str, Item | None] = ChainMap({}, self._items)  # type: ignore[arg-type]
        outcomes = [self._decide(commit, state, revisions) for commit in commits]
        if revisions:
            try:
                await asyncio.to_thread(self._persist, state.maps[0], revisions[-1][0])
            except sqlite3.Error as error:
                outcomes = [unavailable(str(error))] * len(commits)
            else:
                self._publish(revisions)
        for commit, outcome in zip(commits, outcomes, strict=True):
            if not commit.outcome.done():
                commit.outcome.set_result(outcome)

    def _decide(
        self,
        commit: _Commit,
        state: ChainMap[str, Item | None],
        revisions: list[tuple[int, Changes]],
    ) -> int | ReachError | None:
        for key, expected in commit.guards.items():
            if (item.revision if (item := state.get(key)) else 0) != expected:
                return None
        leases = commit.write.leases
        if any(lease not in self._ttls for lease in leases.values()):
            return lease_lost()
        revision = self._revision + len(revisions) + 1
        changes = {
            key: None if value is None else Item(value, revision, leases.get(key, 0))
            for key, value in commit.write.values.items()
            if value is not None or state.get(key)
        }
        if changes:
            state.update(changes)
            revisions.append((revision, changes))
        return self._revision + len(revisions)

    def _persist(self, changes: Mapping[str, Item | None], revision: int) -> None:
        with self._database as database:
            for key, item in changes.items():
                if item is None or item.lease:
                    database.execute("DELETE FROM items WHERE key = ?", [key])
                else:
                    row = (key, item.value, item.revision)
                    database.execute("REPLACE INTO items VALUES (?, ?, ?)", row)
            database.execute("UPDATE head SET revision = ?", [revision])

    def _publish(self, revisions: list[tuple[int, Changes]]) -> None:
        for _, changes in revisions:
            for key, item in changes.items():
                self._leased.pop(key, None)
                if item is None:
                    del self._items[key]
                    continue
                self._items[key] = item
                if item.lease:
                    self._leased[key] = item.lease
        self._history.extend(revisions)
        self._revision = revisions[-1][0]
        self._advanced.set()
        self._advanced.clear()
