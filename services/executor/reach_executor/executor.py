"""Builds the executor from its parts, runs them, and stops them in order."""

import asyncio
from contextlib import suppress
from functools import partial
from math import inf
from typing import NoReturn

from prometheus_client import REGISTRY

from agentreach.v1 import executor_pb2, files_pb2, registry_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.retry import through_outages
from reach_executor import metrics
from reach_executor.api.lookup import Lookup
from reach_executor.api.reading import Reading
from reach_executor.api.service import ExecutorService
from reach_executor.api.steering import Steering
from reach_executor.api.submitting import Submitting
from reach_executor.chains import Chains
from reach_executor.core import notices
from reach_executor.core.fleet import Fleet
from reach_executor.engine import Engine
from reach_executor.files.access import FileAccess
from reach_executor.files.service import FileService
from reach_executor.files.vault import Vault
from reach_executor.gate import Gate
from reach_executor.holdings import ChainMemory, Quota
from reach_executor.journal import Journal
from reach_executor.outbox import Outbox
from reach_executor.ownership import Ownership
from reach_executor.plans import Plans
from reach_executor.presence import Presence
from reach_executor.scheduler import Scheduler
from reach_executor.settings import ExecutorSettings
from reach_executor.store import owners, schema, upkeep
from reach_executor.store.database import TaskDatabase
from reach_executor.telemetry import Telemetry
from reach_executor.transports.addresses import Addresses
from reach_executor.transports.attached import Attached
from reach_executor.transports.endpoints import Endpoints
from reach_model.endpoints import AllowList
from reach_server import health
from reach_server.server import Server
from reach_server.view import RegistryView

# Together these stay below the time after which the process is ended regardless.
DRAIN_S = 4.0
FLUSH_S = 2.0
OUTBOX_S = 1.0
DATABASE_WAIT_S = 20.0  # at start
PRUNE_EVERY_S = 60.0
DAY_MS = 24 * 3600 * 1000


class Executor:
    def __init__(self, settings: ExecutorSettings) -> None:
        self._settings = settings
        self._database = database = TaskDatabase(settings.database.get_secret_value())
        self._view = view = RegistryView(settings, [registry_pb2.TOPIC_PRESENCE])
        self._server = Server("executor", settings, view.authenticator, self._problem)
        replica = self._server.replica
        self._me = me = owners.Owner(replica.replica_id, replica.address, 0)

        self._fleet = fleet = Fleet()
        self._plans = plans = Plans(view)
        self._journal = journal = Journal(database, me.id)
        quota = Quota(settings)
        telemetry = Telemetry(me.id)
        self._engine = engine = Engine(journal, fleet, quota, telemetry)
        self._outbox = outbox = Outbox(
            database, view, me.id, settings.max_outbox_bytes, lambda: not engine.live
        )
        self._scheduler = scheduler = Scheduler(
            engine, fleet, plans, view.authenticator, settings.offline_grace_ms
        )
        attached = Attached(engine, fleet, scheduler, journal, database)
        allowed = AllowList(settings.endpoint_allow.split(","))
        addresses = Addresses(allowed, view.peers, settings.address)
        self._endpoints = Endpoints(engine, fleet, journal, addresses, settings.tls)
        self._presence = Presence(engine, attached)
        self._gate = gate = Gate(plans, quota, journal, outbox, settings.max_stale_ms, telemetry)
        self._ownership = Ownership(
            me, database, engine, attached, outbox, settings.owner_timeout_ms
        )
        lookup = Lookup(engine, database, view.peers, me.address)
        self._submitting = Submitting(engine, scheduler, plans, gate, lookup, database)
        steering = Steering(engine, journal, lookup)

        engine.scheduler, engine.attached, engine.endpoints = scheduler, attached, self._endpoints
        memory = ChainMemory(settings.max_open_bytes)
        self._chains = Chains(engine, scheduler, plans, gate, view.authenticator, database, memory)
        engine.chains = self._chains
        engine.on_breaker = lambda: plans.report_ejected(fleet.ejected())
        journal.on_outbox = outbox.added
        plans.on_change = scheduler.plans_changed
        view.listeners.append(self._presence.follow)
        view.authenticator.on_change.append(scheduler.trust_changed)
        self._ownership.on_replicas = partial(setattr, gate.rates, "replicas")
        replica.dispatch_key.CopyFrom(self._endpoints.key.public)
        self._server.add(
            executor_pb2.DESCRIPTOR.services_by_name["ExecutorService"],
            ExecutorService(
                self._submitting, Reading(lookup), steering, attached, journal, database
            ),
        )
        self._vault = vault = Vault(database, settings.file_location, settings.max_file_bytes)
        self._server.add(
            files_pb2.DESCRIPTOR.services_by_name["FileService"],
            FileService(vault, FileAccess(lookup, database), lookup, engine, journal, outbox),
        )
        health.watch("database", lambda: error.message if (error := journal.problem) else None)
        health.watch("rules", plans.problem)
        health.watch("audit", outbox.problem)
        REGISTRY.register(metrics.Tasks(engine.live))
        metrics.AUDIT_LAG.set_function(lambda: outbox.lag_s)
        metrics.OUTBOX_BYTES.set_function(lambda: outbox.backlog_bytes)

    async def run(self) -> None:
        database, me = self._database, self._me
        patiently = through_outages(0 if database.is_sqlite else DATABASE_WAIT_S)
        await patiently(database.migrate, schema.MIGRATIONS, schema.VERSION_TABLE)
        await patiently(database.write, partial(owners.enlist, owner=me.id, address=me.address))
        serving = asyncio.create_task(
            self._server.serve(
                self._journal.run(self._engine),
                self._view.follow(),
                self._view.announce(self._server.replica),
                self._plans.run(),
                self._scheduler.run(database),
                self._outbox.run(),
                self._ownership.beat(self._journal),
                self._ownership.watch_peers(),
                self._tidy(),
                self._prune(),
                self._vault.keep_swept(),
            )
        )
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            await self._hand_over()
            serving.cancel()
            await asyncio.gather(asyncio.wait([serving]), self._engine.telemetry.flush())

    def _problem(self) -> str | None:
        if self._submitting.draining:
            return "shutting down"
        if problem := self._view.problem():
            return problem
        return None if self._plans.has_connected else "waiting for a router"

    async def _hand_over(self) -> None:
        """Leaves the tasks in the store for a peer, or the next start, to adopt at once."""
        self._submitting.draining = self._chains.draining = True
        await self._endpoints.drain(DRAIN_S)
        self._engine.stopped = True
        with suppress(TimeoutError, ReachError):
            async with asyncio.timeout(FLUSH_S + OUTBOX_S):
                await self._journal.flush()
                await self._outbox.drain(OUTBOX_S)
                await self._journal.close()
                await self._database.write(partial(owners.resign, owner=self._me.id))

    async def _tidy(self) -> NoReturn:
        seconds = 0
        while True:
            self._plans.sweep()
            self._plans.get(notices.MESH, notices.APPROVAL_SKILL)  # needed without waiting
            self._gate.rates.forget_idle(now_ms())
            if (seconds := seconds + 1) % 60 == 0:
                self._fleet.forget_all_but(self._presence.registered)
                self._engine.on_breaker()
                self._endpoints.close_unused()
            await asyncio.sleep(1)

    async def _prune(self) -> NoReturn:
        persist, database = through_outages(inf), self._database
        while True:
            cutoff_ms = now_ms() - int(self._settings.task_retention_days * DAY_MS)
            find = partial(upkeep.prunable, ended_before_ms=cutoff_ms)
            ids = [""]
            while ids := await persist(database.read, partial(find, after_id=ids[-1])):
                await persist(database.write, partial(upkeep.prune, ids=ids))
            await asyncio.sleep(PRUNE_EVERY_S)
