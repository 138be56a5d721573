"""Stands between one agent and the mesh, and notes what passes."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc

from agentreach.v1 import common_pb2, executor_pb2, files_pb2, registry_pb2, router_pb2
from agentreach.wire.channels import SERVER_OPTIONS
from agentreach.wire.limits import DEFAULT_HEARTBEAT_MS, HEARTBEATS_PER_LEASE
from reach_registry.admission import MAX_HEARTBEAT_MS
from reach_registry.relay import Relay
from reach_server.peers import Peers
from reach_server.rpc import Context

SERVICES = {
    "registry": [registry_pb2],
    "router": [router_pb2],
    "executor": [executor_pb2, files_pb2],
}
# What the agent is asked for, so that nobody waits out its real interval.
QUICK_HEARTBEAT_MS = 500

_Unary = Callable[[bytes, Context], Awaitable[bytes]]


@dataclass
class Seen:
    """What one process has done. Times are monotonic."""

    registrations: list[common_pb2.Agent] = field(default_factory=list)
    # The id and the mesh's answer in the last Register that failed.
    refused_id: str = ""
    refusal: str = ""
    # The lease that its own heartbeat interval would have got.
    lease_s: float = 0
    heartbeats: int = 0
    heartbeat_refusal: str = ""
    deregistered: bool = False
    attached_as: set[str] = field(default_factory=set)
    cancelled_at: dict[str, float] = field(default_factory=dict)
    worked_at: dict[str, float] = field(default_factory=dict)
    stopped: set[str] = field(default_factory=set)


class Tap(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self.address = ""
        self.seen = Seen()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        method = handler_call_details.method.rpartition("/")[2]
        if handler and method == "Attach":
            return grpc.stream_stream_rpc_method_handler(
                handler.stream_stream, self._from_agent, self._to_agent
            )
        if handler and method == "KeepAlive":
            return grpc.stream_stream_rpc_method_handler(handler.stream_stream, None, self._kept)
        watchers = {
            "Discover": self._discover,
            "Register": self._register,
            "Heartbeat": self._heartbeat,
            "Deregister": self._deregister,
        }
        if not (handler and method in watchers):
            return handler

        async def watched(request: bytes, context: Context) -> bytes:
            return await watchers[method](handler.unary_unary, request, context)

        return grpc.unary_unary_rpc_method_handler(watched)

    async def _discover(self, relay: _Unary, request: bytes, context: Context) -> bytes:
        found = registry_pb2.DiscoverResponse.FromString(await relay(request, context))
        self._stand_in(found)
        return found.SerializeToString()

    def _stand_in(self, found: registry_pb2.DiscoverResponse) -> None:
        for replica in found.replicas:
            replica.address = self.address

    def _kept(self, message: bytes) -> bytes:
        response = registry_pb2.KeepAliveResponse.FromString(message)
        self._stand_in(response.discovered)
        self.seen.heartbeats += response.HasField("renewed")
        if response.HasField("error"):
            self.seen.heartbeat_refusal = response.error.message
        return response.SerializeToString()

    async def _register(self, relay: _Unary, request: bytes, context: Context) -> bytes:
        seen, parsed = self.seen, registry_pb2.RegisterRequest.FromString(request)
        agent = parsed.agent
        interval_ms = agent.heartbeat_interval_ms or DEFAULT_HEARTBEAT_MS
        # The real lease outlasts the checks, so that a fault in heartbeats spoils no other.
        agent.heartbeat_interval_ms = max(interval_ms, MAX_HEARTBEAT_MS)
        try:
            answer = await relay(parsed.SerializeToString(), context)
        except grpc.aio.AbortError:
            seen.refused_id, seen.refusal = agent.agent_id, str(context.details())
            raise
        granted = registry_pb2.RegisterResponse.FromString(answer)
        granted.heartbeat_interval_ms = min(interval_ms, QUICK_HEARTBEAT_MS)
        granted.lease_ms = HEARTBEATS_PER_LEASE * interval_ms
        agent.instance_id = granted.instance_id
        seen.lease_s = granted.lease_ms / 1000
        seen.registrations.append(agent)
        return granted.SerializeToString()

    async def _heartbeat(self, relay: _Unary, request: bytes, context: Context) -> bytes:
        seen = self.seen
        try:
            answer = await relay(request, context)
        except grpc.aio.AbortError:
            seen.heartbeat_refusal = str(context.details())
            raise
        seen.heartbeats += 1
        return answer

    async def _deregister(self, relay: _Unary, request: bytes, context: Context) -> bytes:
        seen, answer = self.seen, await relay(request, context)
        instance_id = registry_pb2.DeregisterRequest.FromString(request).instance_id
        seen.deregistered |= any(agent.instance_id == instance_id for agent in seen.registrations)
        return answer

    def _from_agent(self, message: bytes) -> bytes:
        request = executor_pb2.AttachRequest.FromString(message)
        if request.instance_id:
            self.seen.attached_as.add(request.instance_id)
        for report in request.reports:
            if report.WhichOneof("body") in ("progress", "chunk", "checkpoint_json"):
                self.seen.worked_at[report.task_id] = time.monotonic()
            elif report.stopped:
                self.seen.stopped.add(report.task_id)
        return message

    def _to_agent(self, message: bytes) -> bytes:
        for cancel in executor_pb2.AttachResponse.FromString(message).cancels:
            self.seen.cancelled_at.setdefault(cancel.task_id, time.monotonic())
        return message


@asynccontextmanager
async def tapping(replicas: Iterable[registry_pb2.Replica]) -> AsyncIterator[Tap]:
    tap, peers = Tap(), Peers(None)
    peers.update(replicas)
    relay = Relay(peers)
    handlers = [
        relay.handler(service, descriptor)
        for service, modules in SERVICES.items()
        for module in modules
        for descriptor in module.DESCRIPTOR.services_by_name.values()
    ]
    server = grpc.aio.server(handlers=handlers, interceptors=[tap], options=SERVER_OPTIONS)
    tap.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        yield tap
    finally:
        relay.close_streams()
        await server.stop(1)
        for replica in peers.replicas.values():
            await peers.channel(replica.address).close()
