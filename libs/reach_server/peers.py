"""Channels to the replicas of the mesh's services."""

import asyncio
import random
from collections.abc import Iterable

import grpc

from agentreach.v1 import registry_pb2
from agentreach.wire.channels import Tls, open_channel
from agentreach.wire.errors import ReachError

# Calls in flight to a replica that is no longer listed get this long to end.
CLOSE_GRACE_S = 60.0


class Peers:
    def __init__(self, tls: Tls | None) -> None:
        self._tls = tls
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._names: dict[str, str] = {}  # address to the name in the certificate there
        self._closing: set[asyncio.Task[None]] = set()
        self.replicas: dict[str, registry_pb2.Replica] = {}

    def update(self, replicas: Iterable[registry_pb2.Replica]) -> None:
        listed = {replica.replica_id: replica for replica in replicas}
        # Listings lapse while the registry is away, though the replicas live on. So a service
        # with none listed keeps its last known ones.
        services = {replica.service for replica in listed.values()}
        kept = {key: old for key, old in self.replicas.items() if old.service not in services}
        self.replicas = kept | listed
        before = self._names
        self._names = {
            each.address: each.server_name for each in (*kept.values(), *listed.values())
        }
        # A pod's address may pass to one of another service, whose certificate has another name.
        wanted = {key for key, name in self._names.items() if before.get(key, "") == name}
        for address in self._channels.keys() - wanted:
            closing = asyncio.create_task(_close_later(self._channels.pop(address)))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    def channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = open_channel(address, self._tls, self._names.get(address, ""))
        return self._channels[address]

    def pick(self, service: str) -> grpc.aio.Channel:
        """Any replica of the service, preferring those that are not failing."""
        channels = [
            self.channel(replica.address)
            for replica in self.replicas.values()
            if replica.service == service
        ]
        if not channels:
            raise ReachError("UNAVAILABLE", f"no {service} is running", retryable=True)
        failing = grpc.ChannelConnectivity.TRANSIENT_FAILURE
        healthy = [channel for channel in channels if channel.get_state(True) != failing]
        return random.choice(healthy or channels)


async def _close_later(channel: grpc.aio.Channel) -> None:
    await asyncio.sleep(CLOSE_GRACE_S)
    await channel.close()
