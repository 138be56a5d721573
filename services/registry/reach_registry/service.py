"""Puts the registry's parts together and runs them."""

import asyncio
from contextlib import aclosing
from typing import NoReturn

from prometheus_client import Gauge

from agentreach.v1 import audit_pb2, executor_pb2, files_pb2, registry_pb2, router_pb2
from agentreach.v1.registry_pb2 import TOPIC_REPLICAS, TOPIC_TRUST
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import is_outage, keep_running
from reach_model.endpoints import AllowList
from reach_registry import keys
from reach_registry.agents import Agents
from reach_registry.api import RegistryApi
from reach_registry.catalog import Catalog
from reach_registry.credentials import Credentials
from reach_registry.feed import Feed
from reach_registry.issuers import Issuers
from reach_registry.library import Library
from reach_registry.mirror import Mirror
from reach_registry.outbox import Outbox
from reach_registry.presence import Presence
from reach_registry.relay import Relay
from reach_registry.replicas import Replicas
from reach_registry.settings import RegistrySettings
from reach_registry.store import Changes, Store
from reach_registry.store.embedded import EmbeddedStore
from reach_registry.sweeper import keep_sweeping
from reach_server import health, logs
from reach_server.auth import Authenticator
from reach_server.peers import Peers
from reach_server.server import Server
from reach_server.tokens import SigningKey

RELAYED = {"router": router_pb2, "executor": executor_pb2, "audit": audit_pb2}
KEY_CHECK_S = 0.5

AGENTS_ONLINE = Gauge("reach_agents_online", "Agent processes that are registered.")
OUTBOX = Gauge("reach_registry_outbox_batches", "Batches of audit records that wait to be shipped.")


def open_store(settings: RegistrySettings) -> Store:
    if settings.etcd_members:
        # Importing the stubs takes time that `reach dev` need not spend.
        from reach_registry.store.etcd import EtcdStore

        prefix = settings.etcd_prefix.removesuffix("/") + "/" + keys.LAYOUT
        return EtcdStore(settings.etcd_members, prefix, settings.etcd_tls)
    assert settings.data_dir is not None
    return EmbeddedStore(settings.data_dir)


class Registry:
    def __init__(self, settings: RegistrySettings) -> None:
        key = SigningKey.load(settings.signing_key_file)
        logs.info("signing_key", key_id=key.public.key_id)
        allowed = AllowList(settings.endpoint_allow.split(","))
        self._feed = Feed()
        self._catalog = catalog = Catalog(self._feed)
        self._mirror = mirror = Mirror(open_store(settings), self._apply, self._feed.mark_stale)
        self._outbox = outbox = Outbox(mirror, catalog)
        self._presence = Presence(mirror, catalog, outbox)
        self._replicas = Replicas(mirror, catalog, self._presence)
        self._credentials = Credentials(mirror, catalog, outbox, key)
        issuers = Issuers(catalog.issuers, settings.jwks_ca_file, settings.jwks_token_file)
        self._authenticator = Authenticator(issuers.verify)
        self._peers = Peers(settings.tls)
        self._relay = Relay(self._peers)
        self._trusting = False
        self._listed = False
        self._server = Server("registry", settings, self._authenticator, self._problem)
        api = RegistryApi(
            mirror,
            catalog,
            self._feed,
            outbox,
            Agents(mirror, catalog, outbox, self._presence, allowed),
            self._replicas,
            Library(mirror, catalog, outbox),
            self._credentials,
            self._authenticator,
        )
        self._server.add(registry_pb2.DESCRIPTOR.services_by_name["RegistryService"], api)
        for service, module in RELAYED.items():
            descriptor = module.DESCRIPTOR.services_by_name[f"{service.title()}Service"]
            self._server.add_handler(descriptor, self._relay.handler(service, descriptor))
        files = files_pb2.DESCRIPTOR.services_by_name["FileService"]
        self._server.add_handler(files, self._relay.handler("executor", files))
        AGENTS_ONLINE.set_function(lambda: len(catalog.agents))
        OUTBOX.set_function(lambda: len(catalog.outbox))
        health.watch("etcd", lambda: mirror.failure if mirror.stale else None)
        self._server.replica_api.peers = self._peers

    async def serve(self) -> None:
        own_key = keys.REPLICAS + self._server.replica.replica_id
        listing = asyncio.create_task(keep_running(self._stay_listed, self._not_listed))
        serving = asyncio.create_task(
            self._server.serve(
                self._mirror.store.run(),
                self._mirror.follow(),
                self._keep_key_published(),
                self._presence.expire(),
                self._outbox.store_refusals(),
                self._outbox.ship(self._peers, self._credentials.own_token, own_key),
                keep_sweeping(self._mirror, self._catalog),
            )
        )
        try:
            done, _ = await asyncio.wait([listing, serving], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            # Withdrawing our own listing needs the store, which stops with the server.
            self._replicas.stopping = True
            self._relay.close_streams()
            for task in (listing, serving):
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)

    def _problem(self) -> str | None:
        """A replica that has lost its store stays ready: it serves its last view, and relays."""
        if self._trusting and self._listed:
            return None
        return f"waiting for the store: {self._mirror.failure}"

    def _apply(self, revision: int, changes: Changes) -> None:
        changed = self._catalog.apply(revision, changes)
        if TOPIC_REPLICAS in changed:
            self._peers.update(self._catalog.replicas.values())
        # Without our own key, a good token would be refused as forged instead of waiting.
        if self._credentials.published and (TOPIC_TRUST in changed or not self._trusting):
            self._trusting = True
            self._authenticator.trust(self._feed.entries(TOPIC_TRUST))
        if self._catalog.outbox:
            self._outbox.woken.set()
        if any(item is None and key.startswith(keys.ALIVE) for key, item in changes.items()):
            self._presence.woken.set()

    async def _keep_key_published(self) -> NoReturn:
        """The key is gone again if etcd was wiped. If it was retired, this ends the process."""
        await self._mirror.loaded.wait()
        while True:
            try:
                if not self._credentials.published:
                    await self._credentials.publish_key()
            except ReachError as error:
                if not is_outage(error):
                    raise
            await asyncio.sleep(KEY_CHECK_S)

    async def _stay_listed(self) -> None:
        await self._mirror.loaded.wait()
        async with aclosing(self._replicas.listing(self._server.replica)) as listing:
            async for _ in listing:
                self._listed = True

    def _not_listed(self, error: ReachError) -> None:
        logs.warning("not_listed", message=error.message)


async def serve(settings: RegistrySettings) -> None:
    await Registry(settings).serve()
