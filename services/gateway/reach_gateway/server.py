"""Listens for HTTP, and keeps the gateway listed in the registry."""

import asyncio
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from agentreach.wire.errors import ReachError
from agentreach.wire.tasks import first_to_end
from reach_gateway.app import create_app
from reach_gateway.settings import GatewaySettings
from reach_server import logs
from reach_server.listening import listen, start_replica
from reach_server.server import HEALTH_POLL_S, STOP_GRACE_S
from reach_server.settings import join_address
from reach_server.view import RegistryView


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`run_service` handles the signals."""
        yield


async def serve(settings: GatewaySettings) -> None:
    view = RegistryView(settings)
    http = _HttpServer(_configure(settings, view))

    def problem() -> str | None:
        return "shutting down" if http.should_exit else view.problem()

    listener = listen(settings)
    port = listener.getsockname()[1]
    replica = start_replica("gateway", settings, port, problem)
    where = {
        "address": join_address(settings.host, port),
        "metrics_address": replica.metrics_address,
    }
    logs.info("listening", **where, replica_id=replica.replica_id)
    serving = asyncio.create_task(http.serve([listener]))

    async def report_ready_and_serve() -> None:
        while problem():  # noqa: ASYNC110
            await asyncio.sleep(HEALTH_POLL_S)
        logs.info("ready", **where)
        await asyncio.shield(serving)

    try:
        await first_to_end(report_ready_and_serve(), view.follow(), view.announce(replica))
    finally:
        http.should_exit = True
        await serving


def _configure(settings: GatewaySettings, view: RegistryView) -> uvicorn.Config:
    config = uvicorn.Config(
        create_app(settings, view),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=int(STOP_GRACE_S),
        ssl_certfile=settings.cert_file,
        ssl_keyfile=settings.key_file,
        ssl_ca_certs=settings.ca_file if settings.mutual_tls else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.mutual_tls else ssl.CERT_NONE,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        message = f"cannot use REACH_CERT_FILE, REACH_KEY_FILE and REACH_CA_FILE: {error}"
        raise ReachError("INVALID_ARGUMENT", message) from None
    return config
