"""Carries commands to an executor and replies back, through reconnects."""

import asyncio
import time
from typing import Protocol

from agent_reach_sdk._link import Link, Way, stop
from agent_reach_sdk._streams import Stream, stay_connected
from agentreach.v1.executor_pb2 import (
    Command,
    GetTaskRequest,
    Reply,
    SessionRequest,
    SessionResponse,
)
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB
from agentreach.wire.retry import DICE, is_outage, keep_running

RESEND_AFTER_S = 0.25  # when the executor itself answers that the mesh is away
STEADY_AFTER_S = 5.0  # a stream that lasted this long ends an outage
# But not for a command this large: on too slow a link, it is what breaks each stream.
LARGE_BYTES = 256 * KIB

# Its refusal proves that the stream works before any call is entrusted to it.
_PROBE = Command(id=0, get=GetTaskRequest())


class Waiter(Protocol):
    def done(self) -> bool: ...
    def set_result(self, reply: Reply, /) -> None: ...


class Session:
    """Gives every command one reply. The mesh's absence becomes an error reply in the end."""

    def __init__(self, link: Link, pinned: str = "") -> None:
        self.executor = ""
        self._link = link
        self._pinned = self._preferred = pinned
        self._known = set(link.executors)
        self._stream: Stream[Command] | None = None
        self._trying: Way | None = None
        self._opened_at = 0.0
        self._pending: dict[int, tuple[Command, int, Waiter]] = {}
        self._troubled_since: dict[int, float] = {}
        self._maybe_arrived: set[int] = set()
        self._running: asyncio.Task[object] | None = None
        self._closed = False

    @property
    def idle(self) -> bool:
        return not self._pending

    def send(self, command: Command, size: int, waiter: Waiter) -> None:
        self._pending[command.id] = (command, size, waiter)
        if self._stream is not None:
            self._stream.outgoing.put(command, size)
        elif self._closed:
            self._give_up(command.id, _closed())
        elif self._running is None:
            self._running = asyncio.create_task(keep_running(self._connection, self._broke))

    async def close(self) -> None:
        self._closed = True
        await stop(self._running)
        for number in list(self._pending):
            self._give_up(number, _closed())

    async def _connection(self) -> None:
        self._trying = None
        try:
            await stay_connected(self._link, self._connect, self._should_move)
        finally:
            if self._stream is not None:
                self._stream, self._trying, self.executor = None, None, ""
                self._maybe_arrived = set(self._pending)
                if time.monotonic() - self._opened_at > STEADY_AFTER_S:
                    self._troubled_since = {
                        number: since
                        for number, since in self._troubled_since.items()
                        if self._pending[number][1] >= LARGE_BYTES
                    }

    async def _connect(self) -> Stream[Command]:
        self._trying = way = await self._link.way(self._link.pick(self._preferred))
        stream: Stream[Command] = Stream(self._link, way)
        stream.outgoing.put(_PROBE)
        call = ExecutorServiceStub(way.channel).Session(metadata=way.metadata)
        await stream.open(call, lambda commands: SessionRequest(commands=commands), self._receive)
        self._stream, self.executor, self._opened_at = stream, way.executor, time.monotonic()
        for number in list(self._pending):
            self._resend(number, stream)
        return stream

    def _should_move(self, way: Way) -> bool:
        listed = self._link.executors
        new, self._known = list(listed.keys() - self._known), set(listed)
        # Each client moves with the chance that gives new executors their fair share.
        if new and not self._pinned and DICE.random() < len(new) / len(listed):
            self._preferred = DICE.choice(new)
            return True
        return way.executor not in listed

    def _receive(self, response: SessionResponse) -> None:
        pending = self._pending
        for reply in response.replies:
            number = reply.id
            if reply.HasField("error") and number in pending:
                error = ReachError.from_proto(reply.error)
                if is_outage(error):
                    self._maybe_arrived.add(number)
                    if not self._give_up_if_overdue(number, error):
                        self._link.loop.call_later(
                            RESEND_AFTER_S, self._resend, number, self._stream
                        )
                    continue
            entry = pending.pop(number, None)
            if entry is not None and not entry[2].done():
                entry[2].set_result(reply)
        if self._troubled_since:
            for number in [number for number in self._troubled_since if number not in pending]:
                self._forget(number)

    def _resend(self, number: int, stream: Stream[Command] | None) -> None:
        if number in self._pending and stream is not None and stream is self._stream:
            command, size, waiter = self._pending[number]
            if waiter.done():  # Its caller was cancelled, and must not start a task later.
                self._forget(number)
            else:
                stream.outgoing.put(command, size)

    def _broke(self, error: ReachError) -> None:
        way = self._trying
        # A refusal stands only once a new stream meets it, through the relay, with the last token.
        final = not is_outage(error) and way and not way.direct and not self._link.outdated(way)
        for number in list(self._pending):
            if final:
                self._give_up(number, error)
            else:
                self._give_up_if_overdue(number, error)

    def _give_up_if_overdue(self, number: int, error: ReachError) -> bool:
        now = time.monotonic()
        overdue = now - self._troubled_since.setdefault(number, now) >= self._link.patience_s
        if overdue:
            self._give_up(number, error)
        return overdue

    def _give_up(self, number: int, error: ReachError) -> None:
        command, _, waiter = self._pending[number]
        reply = Reply(id=number, error=error.to_proto())
        if command.HasField("submit"):
            if number in self._maybe_arrived:
                reply.error.retryable = False
                reply.error.details["accepted"] = "unknown"
                reply.error.message += "; the call may have been accepted"
                if key := command.submit.idempotency_key:
                    reply.error.details["idempotency_key"] = key
                    reply.error.message += f", so repeat it only with idempotency_key={key!r}"
            else:
                reply.error.details["accepted"] = "no"
                reply.error.message += "; the call was not sent"
        self._forget(number)
        if not waiter.done():
            waiter.set_result(reply)

    def _forget(self, number: int) -> None:
        self._pending.pop(number, None)
        self._troubled_since.pop(number, None)
        self._maybe_arrived.discard(number)


def _closed() -> ReachError:
    return ReachError("UNAVAILABLE", "this agent was closed")
