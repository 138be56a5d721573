"""A KeepAlive stream, which spares the registry a call for each Discover and Heartbeat."""

import asyncio
import time
from typing import Any

import grpc

from agentreach.v1 import registry_pb2 as pb
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.batcher import Batcher
from agentreach.wire.channels import bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import is_outage
from agentreach.wire.streams import exchange


class Line:
    """Ends at its first fault, or when a question has been open for `patience_s`.

    Until then a late answer is waited for again: asking anew would only add to a registry's load.
    """

    def __init__(
        self, address: str, channel: grpc.aio.Channel, token: str, patience_s: float
    ) -> None:
        self.address = address
        self.token = token
        # Ended by something other than an outage, whose cause the plain calls can tell.
        self.refused = False
        self.has_news = False  # since the last `discover`
        self._patience_s = patience_s
        self._failure = f"the registry at {address} does not answer"
        self._asked_at = time.monotonic()
        self._new_future = asyncio.get_running_loop().create_future
        self._discovered: asyncio.Future[pb.DiscoverResponse] = self._new_future()
        self._answer: asyncio.Future[pb.KeepAliveResponse] | None = None
        self._outgoing: Batcher[pb.HeartbeatRequest] = Batcher(max_items=1)
        self.running = asyncio.create_task(self._run(channel))

    async def discover(self, timeout: float) -> pb.DiscoverResponse:
        """The registry's latest word."""
        await self._wait(self._discovered, timeout)
        self.has_news = False
        return self._discovered.result()

    async def heartbeat(self, request: pb.HeartbeatRequest, timeout: float) -> float:
        if self._answer is None:
            self._answer, self._asked_at = self._new_future(), time.monotonic()
            self._outgoing.put(request)
        response = await self._wait(self._answer, timeout)
        if response.HasField("error"):
            raise ReachError.from_proto(response.error)
        return response.renewed.next_in_ms / 1000

    async def _wait[T](self, answer: asyncio.Future[T], timeout: float) -> T:
        if not answer.done():
            either: list[asyncio.Future[Any]] = [answer, self.running]
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        if time.monotonic() - self._asked_at >= self._patience_s:
            self.running.cancel()
        raise ReachError("UNAVAILABLE", self._failure, retryable=True)

    async def _run(self, channel: grpc.aio.Channel) -> None:
        call = RegistryServiceStub(channel).KeepAlive(metadata=bearer(self.token))
        try:
            await exchange(call, self._outgoing, _pack, self._receive)
        except ReachError as error:
            self.refused = not is_outage(error)
            self._failure = f"the registry at {self.address}: {error.message}"

    def _receive(self, response: pb.KeepAliveResponse) -> None:
        if response.HasField("discovered"):
            if self._discovered.done():
                self._discovered = self._new_future()
            self._discovered.set_result(response.discovered)
            self.has_news = True
        elif response.WhichOneof("body") and self._answer:
            self._answer.set_result(response)
            self._answer = None

    @property
    def open(self) -> bool:
        return not (self.running.done() or self.running.cancelling())


def _pack(heartbeats: list[pb.HeartbeatRequest]) -> pb.KeepAliveRequest:
    return pb.KeepAliveRequest(heartbeat=heartbeats[0])
