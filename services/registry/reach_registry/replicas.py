"""Lists the replicas of the mesh's services, this registry among them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial

from agentreach.v1.registry_pb2 import Replica
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import HEARTBEATS_PER_LEASE, KIB
from reach_registry import keys
from reach_registry.admission import check_id
from reach_registry.catalog import Catalog
from reach_registry.mirror import Mirror
from reach_registry.presence import REPLICA_LEASE_S, Presence
from reach_registry.store import Lease, Write

MAX_REPLICA_BYTES = 2 * KIB
WITHDRAW_LIMIT_S = 1.0


class Replicas:
    def __init__(self, mirror: Mirror, catalog: Catalog, presence: Presence) -> None:
        self._mirror = mirror
        self._catalog = catalog
        self._presence = presence
        # The others live on when this registry stops, and announce themselves to another.
        self.stopping = False

    async def listing(self, replica: Replica) -> AsyncGenerator[None]:
        """Yields once the replica is listed, and keeps it so until it is closed."""
        check_id("replica_id", replica.replica_id)
        if not (replica.service and replica.address) or replica.ByteSize() > MAX_REPLICA_BYTES:
            raise ReachError("INVALID_ARGUMENT", "a replica needs a short service and address")
        key = keys.REPLICAS + replica.replica_id
        enlist = partial(self._presence.enlist, key, REPLICA_LEASE_S)
        lease = await enlist(partial(self._list, key, replica, True))
        try:
            with self._presence.vouching_for(key):
                yield
                while True:
                    await asyncio.sleep(REPLICA_LEASE_S / HEARTBEATS_PER_LEASE)
                    with suppress(ReachError):
                        renewed = await self._presence.renew(lease.id)
                        if not renewed or key not in self._catalog.leases:
                            lease = await enlist(partial(self._list, key, replica, False))
        finally:
            if replica.service == "registry" or not self.stopping:
                with suppress(ReachError, TimeoutError):
                    async with asyncio.timeout(WITHDRAW_LIMIT_S):
                        withdraw = partial(self._withdraw, key, lease)
                        await self._mirror.transact([key, keys.ALIVE + key], withdraw)

    def _list(self, key: str, replica: Replica, is_new: bool, write: Write, _: Lease) -> None:
        write.values[key] = replica.SerializeToString()
        if not is_new:
            return
        # What was killed at this address would linger for a lease. One that does live behind the
        # same address lists itself again, and then replaces nobody.
        for other_key, other in self._catalog.replicas.items():
            same_place = (other.service, other.address) == (replica.service, replica.address)
            if same_place and other_key != key and other.metrics_address == replica.metrics_address:
                self._presence.remove(write, other_key)

    def _withdraw(self, key: str, lease: Lease, write: Write) -> None:
        # Under another lease, the replica has moved to a new stream.
        if self._catalog.leases.get(key, lease.id) == lease.id:
            self._presence.remove(write, key)
