"""Starts the audit service."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from pydantic import Field, SecretStr

from agentreach.v1 import audit_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.retry import through_outages
from reach_audit.anchors import Anchors, RegistryShelf
from reach_audit.api import AuditApi
from reach_audit.seals import Seals
from reach_audit.store import ChainStore
from reach_audit.trail import Trail
from reach_server import health, logs
from reach_server.process import run_service
from reach_server.server import Server
from reach_server.settings import ServiceSettings
from reach_server.sql import Database
from reach_server.tokens import SigningKey
from reach_server.view import RegistryView

ANCHOR_INTERVAL_S = 2.0
LAST_ANCHOR_TIMEOUT_S = 1.0
# An export must be able to get ahead of pruning, so pruning comes in steps.
MAX_PRUNE_INTERVAL_S = 600.0
DATABASE_WAIT_S = 10.0
DAY_S = 24 * 3600


class AuditSettings(ServiceSettings):
    database: SecretStr
    audit_key_file: Path
    # Unset: records are kept for ever.
    audit_retention_days: float | None = Field(default=None, gt=0, le=365_000)


async def serve(settings: AuditSettings) -> None:
    key = SigningKey.load(settings.audit_key_file)
    view = RegistryView(settings)
    server = Server("audit", settings, view.authenticator, view.problem)
    store = ChainStore(Database(settings.database.get_secret_value()), Seals(key))
    await through_outages(DATABASE_WAIT_S)(store.migrate)
    anchors = Anchors(store, key, RegistryShelf(view))
    trail = Trail(store, anchors)
    server.add(audit_pb2.DESCRIPTOR.services_by_name["AuditService"], AuditApi(store, trail))
    jobs = [_repeat("anchoring", ANCHOR_INTERVAL_S, anchors.advance)]
    if settings.audit_retention_days:
        retention_s = settings.audit_retention_days * DAY_S

        async def prune() -> None:
            await trail.prune(await anchors.advance(), now_ms() - int(retention_s * 1000))

        interval_s = min(max(retention_s / 10, ANCHOR_INTERVAL_S), MAX_PRUNE_INTERVAL_S)
        jobs.append(_repeat("pruning", interval_s, prune))
    try:
        await server.serve(view.follow(), view.announce(server.replica), *jobs)
    finally:
        with suppress(ReachError, TimeoutError):
            await asyncio.wait_for(anchors.advance(), LAST_ANCHOR_TIMEOUT_S)


async def _repeat(name: str, interval_s: float, job: Callable[[], Awaitable[object]]) -> NoReturn:
    failing = ""
    health.watch(name, lambda: failing)
    while True:
        await asyncio.sleep(interval_s)
        try:
            await job()
            failing = ""
        except ReachError as error:
            if not failing:
                logs.warning(f"{name}_failed", reason=error.reason, message=error.message)
            failing = f"{name} fails: {error.message}"


if __name__ == "__main__":
    run_service("audit", AuditSettings, serve)
