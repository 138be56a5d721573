"""Carries a busy caller's submits in batches, over the executor's Session stream.

Unary calls reach an executor one by one, and each then pays for commits of its own.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from agentreach.v1.executor_pb2 import (
    Command,
    Reply,
    SessionRequest,
    SessionResponse,
    SubmitRequest,
    SubmitResponse,
)
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.batcher import Batcher
from agentreach.wire.channels import bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB
from agentreach.wire.streams import exchange

BUSY_FROM = 4  # open submits of one token; fewer gain nothing from a stream
MAX_BATCHED_BYTES = 64 * KIB  # a larger one would hold up those behind it
IDLE_S = 1.0


class Sessions:
    def __init__(self) -> None:
        self._open_submits: Counter[str] = Counter()
        self._sessions: dict[tuple[str, grpc.aio.Channel], Session] = {}

    @contextmanager
    def for_submit(
        self, request: SubmitRequest, token: str, channel: grpc.aio.Channel
    ) -> Iterator[Session | None]:
        """Gives None where a unary call is better."""
        key = token, channel
        self._open_submits[token] += 1
        try:
            if key not in self._sessions and self._open_submits[token] >= BUSY_FROM:
                self._sessions[key] = Session(channel, token, lambda: self._sessions.pop(key))
            yield self._sessions.get(key) if request.ByteSize() <= MAX_BATCHED_BYTES else None
        finally:
            self._open_submits[token] -= 1
            if not self._open_submits[token]:
                del self._open_submits[token]


class Session:
    """Lasts until it breaks or is idle, and never sends a command twice."""

    def __init__(self, channel: grpc.aio.Channel, token: str, on_end: Callable[[], object]) -> None:
        self._outgoing: Batcher[Command] = Batcher()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._ids = itertools.count(1)
        self._used = True
        self._running = asyncio.create_task(self._run(channel, token, on_end))

    async def submit(self, request: SubmitRequest, timeout_s: float) -> SubmitResponse:
        number, self._used = next(self._ids), True
        self._waiting[number] = answer = asyncio.get_running_loop().create_future()
        self._outgoing.put(Command(id=number, submit=request), request.ByteSize())
        try:
            async with asyncio.timeout(timeout_s):
                reply = await answer
        except TimeoutError:
            raise _unavailable("the executor does not answer") from None
        finally:
            del self._waiting[number]
        if reply.HasField("error"):
            raise ReachError.from_proto(reply.error)
        return SubmitResponse(task=reply.task)

    async def _run(
        self, channel: grpc.aio.Channel, token: str, on_end: Callable[[], object]
    ) -> None:
        streaming = asyncio.create_task(self._stream(channel, token))
        ending = _unavailable("the stream to the executor ended")
        try:
            while (self._used or self._waiting) and not streaming.done():
                self._used = False
                await asyncio.wait([streaming], timeout=IDLE_S)
            if streaming.done() and not streaming.cancelled():
                streaming.result()
        except ReachError as error:
            ending = error  # Such as a token that expired after some calls had been taken.
        finally:
            on_end()
            streaming.cancel()
            ending.details["accepted"] = "unknown"
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_result(Reply(error=ending.to_proto()))

    async def _stream(self, channel: grpc.aio.Channel, token: str) -> None:
        call = ExecutorServiceStub(channel).Session(metadata=bearer(token))
        await exchange(
            call, self._outgoing, lambda commands: SessionRequest(commands=commands), self._receive
        )

    def _receive(self, response: SessionResponse) -> None:
        for reply in response.replies:
            if (answer := self._waiting.get(reply.id)) and not answer.done():
                answer.set_result(reply)


def _unavailable(message: str) -> ReachError:
    return ReachError("UNAVAILABLE", message, retryable=True)
