"""Serves the other services' RPCs on the registry's port, by passing their bytes through.

It decides nothing: the replica at the far end authenticates the caller.
"""

import asyncio
import random
import time
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from agentreach.wire.channels import REPLICA_HEADER
from agentreach.wire.errors import ReachError
from agentreach.wire.status import abort
from agentreach.wire.streams import ACCEPTED, accepted
from agentreach.wire.tasks import first_to_end
from reach_server.peers import Peers
from reach_server.rpc import Context

# A channel to a restarted replica keeps failing until its next try, which is up to 1 s away.
FAILING_WAIT_S = 1.5
CONNECT_WAIT_S = 10.0
CONNECT_POLL_S = 0.01


class Relay:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._closing = asyncio.Event()

    def close_streams(self) -> None:
        self._closing.set()

    def handler(self, service: str, descriptor: ServiceDescriptor) -> grpc.GenericRpcHandler:
        handlers = {method.name: self._method(service, method) for method in descriptor.methods}
        return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)

    def _method(self, service: str, method: MethodDescriptor) -> grpc.RpcMethodHandler[Any, Any]:
        path = f"/{method.containing_service.full_name}/{method.name}"

        async def relay(request: Any, context: Context) -> bytes | None:
            metadata = grpc.aio.Metadata(*context.invocation_metadata() or ())
            try:
                channel = await self._connect(service, metadata.get(REPLICA_HEADER))
                options: Any = {"metadata": metadata, "timeout": context.time_remaining()}
                if not method.server_streaming:
                    # Cancelling this handler cancels the call that it awaits.
                    response: bytes = await channel.unary_unary(path)(request, **options)
                    return response
                if method.client_streaming:
                    call: Any = channel.stream_stream(path)(**options)
                    await self._pump(call, context, both_ways=True)
                else:
                    await self._pump(channel.unary_stream(path)(request, **options), context)
            except grpc.aio.AioRpcError as failure:
                trailers = tuple(failure.trailing_metadata() or ())
                await context.abort(failure.code(), failure.details() or "", trailers)
            except ReachError as error:
                await abort(context, error)
            return None

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(relay)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(relay)
        return grpc.unary_unary_rpc_method_handler(relay)

    async def _connect(self, service: str, replica_id: object) -> grpc.aio.Channel:
        """Chooses before anything is sent, because a call that was sent cannot safely move."""
        started = time.monotonic()
        while True:
            channels = [
                self._peers.channel(replica.address)
                for replica in self._peers.replicas.values()
                if replica.service == service and replica_id in (None, replica.replica_id)
            ]
            states = {channel: channel.get_state(True) for channel in channels}
            ready = [c for c, state in states.items() if state == grpc.ChannelConnectivity.READY]
            if ready:
                return random.choice(ready)
            failing = set(states.values()) <= {grpc.ChannelConnectivity.TRANSIENT_FAILURE}
            if time.monotonic() - started > (FAILING_WAIT_S if failing else CONNECT_WAIT_S):
                which = f"that {service} replica is not" if replica_id else f"no {service} is"
                state = "reachable from the registry" if channels else "running"
                raise ReachError("UNAVAILABLE", f"{which} {state}", retryable=True)
            await asyncio.sleep(CONNECT_POLL_S)

    async def _pump(self, call: Any, context: Context, *, both_ways: bool = False) -> None:
        try:
            jobs = []
            if both_ways:
                await accepted(call)
                await context.send_initial_metadata((ACCEPTED,))
                jobs.append(_send_up(call, context))
            await first_to_end(_send_down(call, context), self._until_closing(), *jobs)
        finally:
            call.cancel()

    async def _until_closing(self) -> None:
        await self._closing.wait()
        raise ReachError("UNAVAILABLE", "this registry is shutting down", retryable=True)


async def _send_down(call: Any, context: Context) -> None:
    # InternalError: a write to a client that has gone away.
    with suppress(grpc.aio.InternalError):
        async for response in call:
            await context.write(response)


async def _send_up(call: Any, context: Any) -> None:
    # Only the other direction learns the true status, and it is the one that ends the relay.
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        while (request := await context.read()) is not grpc.aio.EOF:
            await call.write(request)
        await call.done_writing()
    await asyncio.Event().wait()
