"""Resolves an endpoint's host to the addresses that the mesh may connect to."""

import asyncio
import socket
import time
from contextlib import suppress

from agentreach.wire.errors import ReachError
from reach_model.endpoints import AllowList
from reach_server.peers import Peers

CACHE_S = 5.0
DNS_TIMEOUT_S = 3.0


class NeverSent(Exception):
    """Nothing reached the agent. The text continues "agent X …"."""


class Addresses:
    def __init__(self, allowed: AllowList, peers: Peers, registries: str) -> None:
        self._allowed = allowed
        self._peers = peers
        self._registries = registries.split(",")
        self._cache: dict[tuple[str, int], list[str]] = {}
        self._own: set[tuple[str, int]] | None = None
        self._cached_at = 0.0

    async def resolve(self, host: str, port: int) -> list[str]:
        """Connect to exactly these: a second look-up could give an address that is forbidden."""
        if time.monotonic() - self._cached_at > CACHE_S:
            self._cache, self._own, self._cached_at = {}, None, time.monotonic()
        if ips := self._cache.get((host, port)):
            return ips
        try:
            ips = await _look_up(host, port)
        except (OSError, UnicodeError) as error:
            raise NeverSent(f"has a host name that does not resolve: {error}") from None
        own = self._own = self._own or await self._own_addresses()
        try:
            for ip in ips:
                self._allowed.check(host, ip, port, own)
        except ReachError as error:
            raise NeverSent(f"has a forbidden endpoint: {error.message}") from None
        self._cache[host, port] = ips
        return ips

    async def _own_addresses(self) -> set[tuple[str, int]]:
        addresses = set(self._registries)
        for replica in self._peers.replicas.values():
            addresses.update((replica.address, replica.metrics_address))
        own: set[tuple[str, int]] = set()
        for address in addresses:
            host, _, port = address.strip().rpartition(":")
            with suppress(OSError, ValueError):
                own.update((ip, int(port)) for ip in await _look_up(host.strip("[]"), int(port)))
        return own


async def _look_up(host: str, port: int) -> list[str]:
    async with asyncio.timeout(DNS_TIMEOUT_S):
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))
