"""A task that this executor owns, and those who wait on it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB
from reach_executor.core.task import AnyEvent, Attempt, Task, events_size
from reach_executor.core.transitions import NEVER

if TYPE_CHECKING:
    from reach_executor.scheduler import Lane

# The newest events stay in memory, so that a watcher who keeps up never touches the store. One
# who falls behind reads from there and costs no memory here.
RECENT_BYTES = 2 * KIB
RECENT_BYTES_WHEN_WATCHED = 256 * KIB

# Gets the task, or why it was refused, or None when its key turned out to be taken.
Reply = Callable[[Task | ReachError | None], object]


class Live:
    """`task` runs ahead of the store. Only `committed` may be shown to anyone."""

    __slots__ = (
        "_recent",
        "_recent_bytes",
        "_waiting",
        "children",
        "committed",
        "held",
        "lane",
        "parent",
        "reply",
        "reply_at_ms",
        "task",
        "timer",
        "timer_at_ms",
    )

    def __init__(self, task: Task, committed: Task | None = None) -> None:
        self.task = task
        self.committed = committed
        self.parent: Live | None = None
        self.children: dict[str, Live] | None = None
        # The attempt that it holds slots for, and whether one of them is its agent's.
        self.held: tuple[Attempt, bool] | None = None
        self.lane: Lane | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.timer_at_ms = NEVER
        self.reply: Reply | None = None
        self.reply_at_ms = NEVER
        self._recent: list[AnyEvent] = []
        self._recent_bytes = 0
        # Each future with whether any event wakes it, rather than only the end or a question.
        self._waiting: dict[asyncio.Future[None], bool] | None = None

    def publish(self, task: Task, events: list[AnyEvent]) -> None:
        before, self.committed = self.committed, task
        if not events:
            return
        limit = RECENT_BYTES if self._waiting is None else RECENT_BYTES_WHEN_WATCHED
        if self._recent_bytes > limit:
            del self._recent[: len(self._recent) // 2 + 1]
            self._recent_bytes = events_size(self._recent)
        self._recent += events
        self._recent_bytes += events_size(events)
        if self._waiting:
            asks = task.waits and before and task.question_ids - before.question_ids
            for future, on_any_event in self._waiting.items():
                if (on_any_event or asks or task.ended_at_us) and not future.done():
                    future.set_result(None)

    def answer(self, outcome: Task | ReachError | None) -> None:
        """Replies to the submitter, once."""
        if reply := self.reply:
            self.reply, self.reply_at_ms = None, NEVER
            reply(outcome)

    @property
    def was_awaited(self) -> bool:
        """By a watcher or poller."""
        return self._waiting is not None

    @property
    def memory_bytes(self) -> int:
        task = self.task
        return 1024 + len(task.payload_json) + len(task.request.context_json) + self._recent_bytes

    def events_after(self, sequence: int) -> list[AnyEvent] | None:
        """None if they are no longer in memory."""
        assert self.committed is not None
        missing = self.committed.sequence - sequence
        if missing > len(self._recent):
            return None
        # What the fastest watcher has seen need not be kept.
        seen = len(self._recent) - missing
        if seen and not self.committed.ended_at_us:
            del self._recent[:seen]
            self._recent_bytes, seen = events_size(self._recent), 0
        return self._recent[seen:]

    async def wait(self, timeout_s: float, *, on_any_event: bool) -> None:
        future = asyncio.get_running_loop().create_future()
        waiting = self._waiting = self._waiting or {}
        waiting[future] = on_any_event
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await future
        finally:
            del waiting[future]
