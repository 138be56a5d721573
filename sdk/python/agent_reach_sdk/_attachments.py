"""Keeps a worker attached to every executor."""

import asyncio
import time
from functools import partial
from typing import NoReturn

from agent_reach_sdk._attempt import AttachStream
from agent_reach_sdk._link import Link, pause, stop
from agent_reach_sdk._streams import Stream, stay_connected
from agent_reach_sdk._worker import Worker
from agentreach.v1.agent_pb2 import Report
from agentreach.v1.executor_pb2 import AttachRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import DICE, keep_running

# In heartbeats, how often a stream gets an empty message. Whatever the pings, a load balancer, as
# may stand before the relay, commonly closes a silent one after a minute, and a sidecar after five.
RELAYED_EVERY = 3
DIRECT_EVERY = 15


class Attachments:
    def __init__(self, link: Link, worker: Worker, instance_id: str, heartbeat_s: float) -> None:
        self._link = link
        self._worker = worker
        self._instance_id = instance_id
        self._keepers: dict[str, asyncio.Task[NoReturn]] = {}
        # How the last try at each executor went: None while it is attached.
        self._errors: dict[str, ReachError | None] = {}
        self._tried = asyncio.Event()
        self._jobs = [
            asyncio.create_task(self._follow_listings()),
            asyncio.create_task(self._beat(heartbeat_s)),
        ]

    async def wait_attached(self) -> None:
        """Returns once every listed executor has been tried; raises if none took the stream."""
        await self._link.refresh()
        self._attach_to_new()
        while self._keepers.keys() - self._errors.keys():
            await pause(self._tried, 1.0)
        if None not in self._errors.values():
            none = ReachError("UNAVAILABLE", "no executor is running", retryable=True)
            raise next(filter(None, self._errors.values()), none)

    async def close(self) -> None:
        await stop(*self._jobs, *self._keepers.values())

    async def _follow_listings(self) -> NoReturn:
        while True:
            await asyncio.wait([self._link.polled])
            self._attach_to_new()

    def _attach_to_new(self) -> None:
        for executor in self._link.executors.keys() - self._keepers.keys():
            connection = partial(stay_connected, self._link, partial(self._connect, executor))
            keeper = keep_running(connection, partial(self._broke, executor))
            self._keepers[executor] = asyncio.create_task(keeper)

    async def _connect(self, executor: str) -> AttachStream:
        way = await self._link.way(executor)
        stream: AttachStream = Stream(self._link, way)
        stream.outgoing.put(AttachRequest(instance_id=self._instance_id))
        call = ExecutorServiceStub(way.channel).Attach(metadata=way.metadata)
        try:
            await stream.open(call, _pack, partial(self._worker.receive, stream))
        except BaseException:
            self._worker.stream_ended(stream)
            raise
        self._worker.streams.append(stream)
        stream.running.add_done_callback(lambda _: self._worker.stream_ended(stream))
        self._errors[executor] = None
        self._tried.set()
        return stream

    def _broke(self, executor: str, error: ReachError) -> None:
        self._errors[executor] = error
        self._tried.set()
        # A working stream is kept even when its executor is not listed, as listings can lapse.
        if executor not in self._link.executors:
            del self._errors[executor]
            # It may fail again before it next waits, which is when a cancel takes effect.
            if keeper := self._keepers.pop(executor, None):
                keeper.cancel()

    async def _beat(self, interval_s: float) -> NoReturn:
        turn = DICE.randrange(DIRECT_EVERY)
        while True:
            # At a round time, so that an executor wakes once for many agents.
            await asyncio.sleep(interval_s - time.time() % (interval_s / DIRECT_EVERY))
            turn += 1
            streams = self._worker.streams
            for stream in streams:
                if turn % (DIRECT_EVERY if stream.way.direct else RELAYED_EVERY) == 0:
                    stream.outgoing.put(AttachRequest())
            if streams and (orphans := self._worker.orphans()):
                DICE.choice(streams).outgoing.put(AttachRequest(orphans=orphans))


def _pack(items: list[Report | AttachRequest]) -> AttachRequest:
    reports = [item for item in items if type(item) is Report]
    request = AttachRequest(reports=reports)
    if len(reports) < len(items):
        for item in items:
            if isinstance(item, AttachRequest):
                request.MergeFrom(item)
    return request
