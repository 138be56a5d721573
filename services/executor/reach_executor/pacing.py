"""When to hold back the next SQLite commit, so that more tasks share it.

Nothing can queue while SQLite blocks the loop, and `grpc.aio` takes in only one new call in each
turn of it. So many callers can end up with a commit each, which costs more than all their work.
"""

STEP_S = 0.002
MAX_HOLD_S = 0.04
ENOUGH_ITEMS = 48
BUSY_SHARE = 0.3  # of a step, spent on other work
WORTHWHILE_ITEMS = 4
MAX_REST_S = 0.5


class Pacing:
    """A hold only slows a lone caller, so each one that gathers little makes the next one rarer."""

    def __init__(self) -> None:
        self._idle_since = 0.0
        self._rest_s = self._rest_until = 0.0
        self._steps = 0  # of the last hold

    def should_hold(self, items: int, open_tasks: int, began: float, ended: float) -> bool:
        """After a commit of so many items."""
        back_to_back = began - self._idle_since < 3 * (ended - began)
        trickling, self._steps = items < ENOUGH_ITEMS or self._steps > 1, 0
        self._idle_since = ended
        return open_tasks > 1 and trickling and back_to_back and ended > self._rest_until

    def should_hold_on(self, queued: int, busy_s: float, now: float) -> bool:
        """After each step of a hold, during which the loop worked for `busy_s`."""
        self._steps += 1
        in_time = now - self._idle_since < MAX_HOLD_S
        if busy_s > BUSY_SHARE * STEP_S and queued < ENOUGH_ITEMS and in_time:
            return True
        paid_off = queued >= WORTHWHILE_ITEMS
        self._rest_s = 0 if paid_off else min(2 * self._rest_s or STEP_S, MAX_REST_S)
        self._idle_since, self._rest_until = now, now + self._rest_s
        return False
