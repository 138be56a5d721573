"""A KeepAlive stream, which spares the registry a call for each Discover and Heartbeat."""

import asyncio
from collections import deque
from contextlib import suppress

import grpc

from agentreach.v1 import registry_pb2 as pb
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.batcher import Batcher
from agentreach.wire.channels import bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.streams import exchange


class Line:
    """Ends at its first fault and keeps quiet about it: the plain calls then find the cause."""

    def __init__(self, address: str, channel: grpc.aio.Channel, token: str) -> None:
        self.address = address
        self.token = token
        # The registry's latest word, while the stream is open.
        self.discovered: pb.DiscoverResponse | None = None
        self._outgoing: Batcher[pb.HeartbeatRequest] = Batcher(max_items=1)
        self._answers: deque[asyncio.Future[pb.KeepAliveResponse]] = deque()
        self.running = asyncio.create_task(self._run(channel))

    async def heartbeat(self, request: pb.HeartbeatRequest, timeout: float) -> float:
        answer = asyncio.get_running_loop().create_future()
        self._answers.append(answer)
        self._outgoing.put(request)
        await asyncio.wait(
            [answer, self.running], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )
        if not answer.done():
            self.discovered = None
            self.running.cancel()
            message = f"the registry at {self.address} does not answer"
            raise ReachError("UNAVAILABLE", message, retryable=True)
        response: pb.KeepAliveResponse = answer.result()
        if response.HasField("error"):
            raise ReachError.from_proto(response.error)
        return response.renewed.next_in_ms / 1000

    async def _run(self, channel: grpc.aio.Channel) -> None:
        try:
            with suppress(ReachError):
                call = RegistryServiceStub(channel).KeepAlive(metadata=bearer(self.token))
                await exchange(call, self._outgoing, _pack, self._receive)
        finally:
            self.discovered = None

    def _receive(self, response: pb.KeepAliveResponse) -> None:
        if response.HasField("discovered"):
            self.discovered = response.discovered
        elif response.WhichOneof("body"):
            self._answers.popleft().set_result(response)


def _pack(heartbeats: list[pb.HeartbeatRequest]) -> pb.KeepAliveRequest:
    return pb.KeepAliveRequest(heartbeat=heartbeats[0])
