"""Wakes each unfinished task when its time has come."""

import asyncio
from collections.abc import Callable

from agentreach.wire.ids import now_ms
from reach_executor.core.transitions import NEVER
from reach_executor.live import Live

# Most tasks end within this time, so a later alarm gets a timer only once it has passed.
DEFER_MS = 200


class Alarms:
    def __init__(self, wake: Callable[[Live], None]) -> None:
        self._wake = wake
        self._call_later = asyncio.get_running_loop().call_later
        self._deferred: set[Live] = set()
        self._deferred_until_ms = 0

    def set(self, live: Live, at_ms: int) -> None:
        """An alarm that is too early is left alone, since moving it costs more than one wake."""
        if at_ms >= live.timer_at_ms:
            return
        if live.timer_at_ms != NEVER:
            self.clear(live)
        live.timer_at_ms = at_ms
        if not self._deferred_until_ms:
            self._deferred_until_ms = now_ms() + DEFER_MS
            self._call_later(DEFER_MS / 1000, self._start_deferred)
        if at_ms > self._deferred_until_ms:
            self._deferred.add(live)
        else:
            self._start(live)

    def clear(self, live: Live) -> None:
        self._deferred.discard(live)
        if live.timer:
            live.timer.cancel()
        live.timer, live.timer_at_ms = None, NEVER

    def _start_deferred(self) -> None:
        for live in self._deferred:
            self._start(live)
        self._deferred.clear()
        self._deferred_until_ms = 0

    def _start(self, live: Live) -> None:
        live.timer = self._call_later((live.timer_at_ms - now_ms() + 1) / 1000, self._ring, live)

    def _ring(self, live: Live) -> None:
        live.timer, live.timer_at_ms = None, NEVER
        self._wake(live)
