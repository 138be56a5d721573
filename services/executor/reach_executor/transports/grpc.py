"""Agents that serve AgentService."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

import grpc

from agentreach.v1 import agent_pb2
from agentreach.v1.agent_pb2_grpc import AgentServiceStub
from agentreach.wire.channels import Tls
from agentreach.wire.limits import MAX_MESSAGE_BYTES
from reach_executor.core.messages import Fields
from reach_executor.transports.addresses import Addresses, NeverSent
from reach_model.endpoints import parse
from reach_server.settings import join_address

if TYPE_CHECKING:
    from agentreach.v1.agent_pb2_grpc import AgentServiceAsyncStub

CONNECT_TIMEOUT_S = 3.0
# No keepalive pings: a server with default settings hangs up on them. The lease shows liveness.
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_READY = grpc.ChannelConnectivity.READY


class GrpcCalls:
    def __init__(self, addresses: Addresses, tls: Tls | None) -> None:
        self._addresses = addresses
        self._tls = tls or Tls()
        self._connected: dict[str, tuple[grpc.aio.Channel, AgentServiceAsyncStub]] = {}
        self._connecting: dict[str, asyncio.Task[None]] = {}

    async def call(
        self, endpoint: str, dispatch: Fields, repeatable: bool
    ) -> AsyncGenerator[agent_pb2.Report]:
        # Connecting is a step of its own, because only its failure proves that nothing ran.
        connected = self._connected.get(endpoint)
        if connected is None or connected[0].get_state() != _READY:
            if endpoint not in self._connecting:
                self._connecting[endpoint] = asyncio.create_task(self._connect(endpoint))
            await asyncio.shield(self._connecting[endpoint])
            connected = self._connected[endpoint]
        call = connected[1].Execute(agent_pb2.ExecuteRequest(dispatch=dispatch))  # type: ignore[arg-type]
        try:
            async for response in call:
                yield response.report
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"{error.code().name}: {error.details()}") from None
        finally:
            call.cancel()

    def keep_only(self, endpoints: Collection[str]) -> None:
        """A channel closes when the last call on it lets go."""
        self._connected = {key: kept for key, kept in self._connected.items() if key in endpoints}

    async def _connect(self, endpoint: str) -> None:
        try:
            target = parse(endpoint)
            options = [
                *_OPTIONS,
                ("grpc.default_authority", join_address(target.host, target.port)),
            ]
            for ip in await self._addresses.resolve(target.host, target.port):
                address = f"{'ipv6' if ':' in ip else 'ipv4'}:{join_address(ip, target.port)}"
                if target.scheme == "grpcs":
                    credentials = grpc.ssl_channel_credentials(*self._tls.read())
                    named = [*options, ("grpc.ssl_target_name_override", target.host)]
                    channel = grpc.aio.secure_channel(address, credentials, named)
                else:
                    channel = grpc.aio.insecure_channel(address, options)
                if await _becomes_ready(channel):
                    self._connected[endpoint] = (channel, AgentServiceStub(channel))
                    return
                await channel.close()
            untrusted = ", or a certificate was refused" if target.scheme == "grpcs" else ""
            raise NeverSent(f"does not accept connections{untrusted}")
        finally:
            del self._connecting[endpoint]


async def _becomes_ready(channel: grpc.aio.Channel) -> bool:
    settled = (_READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE)
    with suppress(TimeoutError):
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            while (state := channel.get_state(try_to_connect=True)) not in settled:
                await channel.wait_for_state_change(state)
    return channel.get_state() == _READY
