"""A service's copy of the registry, which stays usable while the registry is away."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, NoReturn

from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import Metadata, bearer, open_channel
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import keep_running
from agentreach.wire.status import reach_errors
from reach_model.identity import Caller
from reach_server import health, logs
from reach_server.auth import Authenticator
from reach_server.peers import Peers
from reach_server.settings import ServiceSettings

if TYPE_CHECKING:
    from agentreach.v1.registry_pb2_grpc import RegistryServiceAsyncStub

VERIFY_TIMEOUT_S = 10.0
_TRUST_KINDS = ("signing_key", "revocation")


@dataclass(frozen=True, slots=True)
class EntryChange:
    before: registry_pb2.Entry | None
    after: registry_pb2.Entry | None
    # An agent's lease ran out; it did not deregister.
    expired: bool = False


class RegistryView:
    """Follows trust and replicas for every service, and any further `topics`.

    Listeners get each batch of changes, or an empty one when only the revision or the staleness
    changed. A new snapshot reaches them as its difference from the old view.
    """

    def __init__(
        self, settings: ServiceSettings, topics: Iterable[registry_pb2.Topic.ValueType] = ()
    ) -> None:
        self._settings = settings
        settings.read_token()
        self.topics = [registry_pb2.TOPIC_TRUST, registry_pb2.TOPIC_REPLICAS, *topics]
        self._registries = cycle(
            RegistryServiceStub(open_channel(address.strip(), settings.tls))
            for address in settings.address.split(",")
        )
        self.registry: RegistryServiceAsyncStub = next(self._registries)
        self.authenticator = Authenticator(self._verify_foreign)
        self.peers = Peers(settings.tls)
        self.listeners: list[Callable[[list[EntryChange]], object]] = []
        self.revision = 0
        self._entries: dict[str, registry_pb2.Entry] = {}
        self._trust: dict[str, registry_pb2.Entry] = {}
        self._replicas: dict[str, registry_pb2.Replica] = {}
        self._loaded = False
        self._announced = False
        self._failure = "no answer yet"
        self._stale_since: float | None = time.monotonic()
        health.watch("registry", self._staleness)

    @property
    def metadata(self) -> Metadata:
        """This service's own credentials."""
        return bearer(self._settings.read_token())

    @property
    def stale_for_ms(self) -> int:
        """0 while the view is current."""
        since = self._stale_since
        return 0 if since is None else max(1, int((time.monotonic() - since) * 1000))

    def problem(self) -> str | None:
        """A replica with no view is not ready; one with an old view is."""
        if self._loaded and self._announced:
            return None
        return f"waiting for the registry at {self._settings.address}: {self._failure}"

    def _staleness(self) -> str | None:
        stale_ms = self.stale_for_ms
        return f"its view of the registry is {stale_ms / 1000:.0f} s old" if stale_ms else None

    async def follow(self) -> NoReturn:
        await keep_running(self._watch, self._lost)

    async def announce(self, replica: registry_pb2.Replica) -> NoReturn:
        async def stay_listed() -> None:
            request = registry_pb2.AnnounceRequest(replica=replica)
            async for _ in self.registry.Announce(request, metadata=self.metadata):
                self._announced = True

        await keep_running(stay_listed, lambda error: None)

    async def _watch(self) -> None:
        request = registry_pb2.WatchRequest(topics=self.topics)
        parts: list[registry_pb2.WatchResponse] = []
        async for part in self.registry.Watch(request, metadata=self.metadata):
            parts.append(part)
            if not part.partial:
                self._apply(parts)
                parts = []

    def _apply(self, parts: list[registry_pb2.WatchResponse]) -> None:
        present = {entry.key: entry for part in parts for entry in part.entries}
        gone = {removal.key: removal.expired for part in parts for removal in part.removals}
        if parts[0].snapshot:
            gone = dict.fromkeys(self._entries.keys() - present.keys(), False)
        changes = [
            EntryChange(self._entries.pop(key), None, expired)
            for key, expired in gone.items()
            if key in self._entries
        ]
        for key, received in present.items():
            # A copy, because a part of a message keeps the whole message in memory.
            entry = registry_pb2.Entry.FromString(received.SerializeToString())
            before, self._entries[key] = self._entries.get(key), entry
            if before != entry:
                changes.append(EntryChange(before, entry))
        self.revision = parts[-1].revision
        self._follow_trust_and_replicas(changes)
        self._loaded = True
        self._mark_stale(parts[-1].stale)
        for listener in self.listeners:
            listener(changes)

    def _follow_trust_and_replicas(self, changes: list[EntryChange]) -> None:
        trust_changed, replicas_changed = not self._loaded, False
        for change in changes:
            entry = change.after or change.before
            assert entry is not None
            if entry.HasField("replica"):
                replicas_changed = True
                self._replicas[entry.key] = entry.replica
                if change.after is None:
                    del self._replicas[entry.key]
            elif entry.WhichOneof("value") in _TRUST_KINDS or entry.document.kind == "issuer":
                trust_changed = True
                self._trust[entry.key] = entry
                if change.after is None:
                    del self._trust[entry.key]
        if replicas_changed:
            self.peers.update(self._replicas.values())
        if trust_changed:
            self.authenticator.trust(self._trust.values())

    def _mark_stale(self, stale: bool) -> None:
        if not stale:
            self._stale_since = None
        elif self._stale_since is None:
            self._stale_since = time.monotonic()

    def _lost(self, error: ReachError) -> None:
        self.registry = next(self._registries)
        newly_stale = self._stale_since is None
        if newly_stale or (error.reason != "UNAVAILABLE" and error.message != self._failure):
            logs.warning("registry_lost", reason=error.reason, message=error.message)
        self._failure = error.message
        if newly_stale:
            self._mark_stale(True)
            for listener in self.listeners:
                listener([])

    async def _verify_foreign(self, token: str) -> Caller:
        with reach_errors("the registry"):
            response = await self.registry.VerifyToken(
                registry_pb2.VerifyTokenRequest(token=token),
                metadata=self.metadata,
                timeout=VERIFY_TIMEOUT_S,
            )
        return Caller.from_proto(response.identity)
