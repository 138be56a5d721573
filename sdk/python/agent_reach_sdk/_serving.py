"""The serving half of an agent: into routing, and out of it again without failing a call."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from agent_reach_sdk._attachments import Attachments
from agent_reach_sdk._calls import Calls
from agent_reach_sdk._handlers import Handler
from agent_reach_sdk._lease import Lease
from agent_reach_sdk._link import log
from agent_reach_sdk._worker import Worker
from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError

DEREGISTER_PATIENCE_S = 3.0
ACK_PATIENCE_S = 10.0  # long enough for another executor to adopt a dead one's tasks
# A dispatch that is under way when the streams close could not be refused, and a write would
# end as OUTCOME_UNKNOWN. So they stay open until none has come for this long.
QUIET_S = 0.1
MAX_LINGER_S = 1.0
CHECK_EVERY_S = 0.01


class Serving:
    def __init__(self, calls: Calls, handlers: Mapping[str, Handler], max_concurrency: int) -> None:
        self._link = calls.link
        self._handlers = handlers
        self._worker = Worker(handlers, calls, max_concurrency)
        self._lease = Lease(calls.link)
        self._attachments: Attachments | None = None
        self.hurried = False  # ends a drain at once

    @property
    def registered(self) -> bool:
        return self._lease.held

    @property
    def callable(self) -> bool:
        return self._lease.granted

    async def register(self, agent: common_pb2.Agent) -> None:
        if self._handlers and self._attachments is None:
            heartbeat_s = agent.heartbeat_interval_ms / 1000
            self._attachments = Attachments(
                self._link, self._worker, agent.instance_id, heartbeat_s
            )
        if self._attachments is not None and not agent.not_ready:
            await self._link.patiently(self._attachments.wait_attached)
        # Before Register, because a dispatch may overtake its reply.
        self._worker.accept(not agent.not_ready)
        await self._lease.register(agent)

    async def deregister(self) -> None:
        self._worker.accept(False)
        await self._lease.deregister(DEREGISTER_PATIENCE_S)

    async def close(self, not_ready: common_pb2.Agent, timeout: float) -> None:
        """Takes no new task, keeps the lease while running ones finish, then leaves."""
        worker = self._worker
        worker.accept(False)
        try:
            if worker.held:
                deadline = time.monotonic() + timeout
                self._lease.change_soon(not_ready)
                await self._until(lambda: all(one.ended for one in worker.held.values()), timeout)
                left = min(deadline - time.monotonic(), ACK_PATIENCE_S)
                await self._until(lambda: not worker.held, left)
            if worker.held:
                log.warning("%s leaves %d tasks unfinished", not_ready.agent_id, len(worker.held))
            with suppress(ReachError):
                await self._lease.deregister(0)
            if worker.streams:
                left_at = time.monotonic()
                await self._until(
                    lambda: time.monotonic() - max(left_at, worker.refused_at) > QUIET_S,
                    MAX_LINGER_S,
                )
        finally:
            with suppress(ReachError):
                await self._lease.deregister(0)
            if self._attachments is not None:
                await self._attachments.close()
            worker.abandon()

    async def _until(self, condition: Callable[[], bool], timeout: float) -> None:
        # Polled, so that the path of every task has nothing to signal.
        deadline = time.monotonic() + timeout
        while not (condition() or self.hurried) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(CHECK_EVERY_S)
