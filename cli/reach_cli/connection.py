"""The one channel of a command. The registry relays every RPC of the other services."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from agentreach.v1 import registry_pb2
from agentreach.v1.audit_pb2_grpc import AuditServiceStub
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.v1.replica_pb2_grpc import ReplicaServiceStub
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire.channels import Metadata, bearer, open_channel
from agentreach.wire.credentials import Target, find_target
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import PAYLOAD_TIMEOUT_S
from agentreach.wire.status import reach_errors
from reach_model.identity import Caller

RPC_TIMEOUT_S = 30.0
CONNECT_TIMEOUT_S = 10.0
ACTING_LIFETIME_S = 300
MAX_PAGE_SIZE = 1000


class Mesh:
    """Inside `connect`, a failed call on any of the stubs ends the block with a ReachError."""

    def __init__(self, channel: grpc.aio.Channel, token: Callable[[], str]) -> None:
        self._channel = channel
        self._token = token
        self.registry = RegistryServiceStub(channel)
        self.router = RouterServiceStub(channel)
        self.executor = ExecutorServiceStub(channel)
        self.replica = ReplicaServiceStub(channel)
        self.audit = AuditServiceStub(channel)

    @property
    def metadata(self) -> Metadata:
        return bearer(self._token())

    async def ask[Request, Response](
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[Request, Response],
        request: Request,
        timeout: float = PAYLOAD_TIMEOUT_S,
    ) -> Response:
        with reach_errors():
            return await method(request, metadata=self.metadata, timeout=timeout)

    @asynccontextmanager
    async def dial(self) -> AsyncIterator[tuple[grpc.aio.Channel, Metadata]]:
        """For a transfer of a file."""
        with reach_errors():
            yield self._channel, self.metadata

    async def collect(self, method: Any, request: Any, field: str, limit: int = 0) -> list[Any]:
        """The `field` of page after page, up to `limit` items if that is set."""
        items: list[Any] = []
        if limit:
            request.page_size = min(limit, MAX_PAGE_SIZE)
        while True:
            page = await self.ask(method, request)
            items += getattr(page, field)
            request.page_token = page.next_page_token
            if not page.next_page_token or 0 < limit <= len(items):
                return items[: limit or None]

    async def caller(self) -> Caller:
        request = registry_pb2.DiscoverRequest()
        found = await self.ask(self.registry.Discover, request, CONNECT_TIMEOUT_S)
        return Caller.from_proto(found.caller)

    async def acting_as(self, agent_id: str | None) -> Mesh:
        """The same channel under a short-lived token of that agent, without roles."""
        if agent_id is None:
            return self
        (await self.caller()).require_role("use --as", "admin")
        request = registry_pb2.IssueTokenRequest(subject=agent_id, lifetime_s=ACTING_LIFETIME_S)
        issued = await self.ask(self.registry.IssueToken, request)
        return Mesh(self._channel, lambda: issued.token)


@asynccontextmanager
async def connect(target: Target | None = None) -> AsyncIterator[Mesh]:
    """Fails at once if no mesh answers, so that later failures can be waited out as restarts."""
    target = target or find_target()
    async with open_channel(target.address, target.tls) as channel:
        mesh = Mesh(channel, target.token)
        try:
            await mesh.caller()
        except ReachError as error:
            if error.reason != "UNAVAILABLE":
                raise
            cause = error.message.rpartition(": ")[2]  # gRPC's account ends with the cause.
            message = f"no mesh answers at {target.address} ({cause}); is it running?"
            raise ReachError("UNAVAILABLE", message) from None
        with reach_errors():
            yield mesh
