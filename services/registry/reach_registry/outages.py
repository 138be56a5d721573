"""Tells a silent agent from one that could not have been heard."""

import math

from agentreach.wire.limits import HEARTBEATS_PER_LEASE

CONTACT_INTERVAL_S = 0.5
# No lease is longer.
REMEMBERED_S = 24 * 3600


class Outages:
    """Any gap in this replica's contact with the store is an outage, whichever of them stopped.

    The time before the first contact is one too.
    """

    def __init__(self) -> None:
        self._last_contact = -math.inf
        self._past: list[tuple[float, float]] = []  # when each ended, and its length

    def note_contact(self, now: float) -> None:
        length = self._silence(now)
        self._last_contact = now
        if length > CONTACT_INTERVAL_S:
            # One that is both older and shorter than this one can no longer matter.
            self._past = [
                (ended, old)
                for ended, old in self._past
                if old > length and now - ended < REMEMBERED_S
            ]
            self._past.append((now, length))

    def excuse(self, lease_s: float, now: float) -> bool:
        """Whether an outage that could have cost a heartbeat ended under one lease ago."""
        return any(
            length > lease_s / HEARTBEATS_PER_LEASE and now - ended < lease_s
            for ended, length in (*self._past, (now, self._silence(now)))
        )

    def _silence(self, now: float) -> float:
        return now - self._last_contact - CONTACT_INTERVAL_S
