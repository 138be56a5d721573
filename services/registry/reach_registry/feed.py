"""Turns the entries of each topic into Watch streams: a snapshot, then changes."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from agentreach.v1.registry_pb2 import TOPIC_AGENTS, TOPIC_PRESENCE, Entry, Removal, WatchResponse
from agentreach.wire.limits import BATCH_BYTES

# A watcher that falls this many keys behind gets a new snapshot instead.
MAX_BACKLOG = 20_000
# How soon a watcher hears of a revision that changed none of its topics.
PROGRESS_S = 1.0


@dataclass(eq=False)
class _Watcher:
    topics: Collection[int]
    # The latest news of each key. None: it needs a snapshot.
    backlog: dict[str, Entry | Removal] | None = None
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Feed:
    """All of one revision must be published without yielding, so that watchers see it whole."""

    def __init__(self) -> None:
        self.revision = 0
        self.just_changed: set[int] = set()
        self._stale = True
        self._entries: defaultdict[int, dict[str, Entry]] = defaultdict(dict)
        self._changed_at: dict[int, int] = {}
        self._watchers: set[_Watcher] = set()
        self._next_changes: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    def next_change(self, topic: int) -> asyncio.Event:
        """Set by the topic's next change, and not cleared again."""
        return self._next_changes[topic]

    def entries(self, topic: int) -> Iterable[Entry]:
        return self._entries[topic].values()

    def revision_of(self, topics: Iterable[int]) -> int:
        changed_at = max((self._changed_at.get(topic, 0) for topic in topics), default=0)
        return min(changed_at, self.revision)

    def advance(self, revision: int) -> None:
        self.revision, self.just_changed = revision, set()

    def publish(self, topic: int, news: Entry | Removal) -> None:
        entries = self._entries[topic]
        if isinstance(news, Removal):
            if entries.pop(news.key, None) is None:
                return
        elif entries.get(news.key) == news:
            return
        else:
            entries[news.key] = news
        self._changed_at[topic] = self.revision
        self.just_changed.add(topic)
        if awaited := self._next_changes.pop(topic, None):
            awaited.set()
        for watcher in self._watchers:
            if topic in watcher.topics and watcher.backlog is not None:
                watcher.backlog[news.key] = news
                if len(watcher.backlog) > MAX_BACKLOG:
                    watcher.backlog = None
                watcher.woken.set()

    def mark_stale(self, stale: bool) -> None:
        self._stale = stale
        for watcher in self._watchers:
            watcher.woken.set()

    async def watch(self, topics: Collection[int]) -> AsyncGenerator[WatchResponse]:
        watcher = _Watcher(set(topics) - ({TOPIC_PRESENCE} if TOPIC_AGENTS in topics else set()))
        self._watchers.add(watcher)
        told = None
        try:
            while True:
                watcher.woken.clear()
                news, watcher.backlog = watcher.backlog, {}
                snapshot = news is None
                if news is None:
                    news = {e.key: e for topic in watcher.topics for e in self.entries(topic)}
                if snapshot or news or told != (self.revision, self._stale):
                    told = (self.revision, self._stale)
                    for message in _messages(news.values(), snapshot, *told):
                        yield message
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROGRESS_S):
                        await watcher.woken.wait()
        finally:
            self._watchers.discard(watcher)


def _messages(
    news: Iterable[Entry | Removal], snapshot: bool, revision: int, stale: bool
) -> Iterator[WatchResponse]:
    message, size = WatchResponse(revision=revision, stale=stale, snapshot=snapshot), 0
    for item in news:
        if size > BATCH_BYTES:
            message.partial = True
            yield message
            message, size = WatchResponse(revision=revision, stale=stale), 0
        if isinstance(item, Removal):
            message.removals.append(item)
        else:
            message.entries.append(item)
        size += item.ByteSize()
    yield message
