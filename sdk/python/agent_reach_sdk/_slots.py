"""Keeps the handlers that run at once within max_concurrency."""

import math

from agent_reach_sdk._attempt import AttachStream, Attempt
from agentreach.v1.executor_pb2 import AttachRequest

_HAS_ROOM = AttachRequest(has_room=True)


class Slots:
    """A handler gives up its slot while it waits for a child, and is first in line afterwards."""

    def __init__(self, limit: int) -> None:
        self.free = limit or math.inf
        self.refused: set[AttachStream] = set()
        self._returning: dict[Attempt, None] = {}

    def release(self, attempt: Attempt) -> None:
        if self._returning:
            self._returning.pop(attempt, None)
        if not attempt.has_slot:
            return
        attempt.has_slot = False
        self.free += 1
        if self._returning and self.free > 0:
            self.seize(next(iter(self._returning)))
        elif self.refused:
            self.announce_room()

    def announce_room(self) -> None:
        if self.free > 0:
            for stream in self.refused:
                stream.outgoing.put(_HAS_ROOM)
            self.refused.clear()

    def seize(self, attempt: Attempt) -> None:
        """Takes a slot even if none is free, for a handler that runs whatever we do."""
        self._returning.pop(attempt, None)
        if not (attempt.has_slot or attempt.ended or attempt.nested_waits):
            attempt.has_slot = True
            self.free -= 1
            attempt.wake()

    async def reclaim(self, attempt: Attempt) -> None:
        # While another of its nested calls is open, holding a slot could deadlock that one.
        while not (attempt.has_slot or attempt.ended or attempt.nested_waits):
            if self.free > 0 or attempt.cancelled:
                self.seize(attempt)
            else:
                self._returning[attempt] = None
                await attempt.changed()
