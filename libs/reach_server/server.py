"""A service's gRPC server: its port, health, reflection and probes."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from agentreach.v1 import replica_pb2
from agentreach.wire.channels import SERVER_OPTIONS
from agentreach.wire.errors import ReachError
from agentreach.wire.tasks import first_to_end
from reach_server import logs
from reach_server.auth import Authenticator
from reach_server.health import ReplicaApi
from reach_server.listening import listen, start_replica
from reach_server.rpc import Endpoints
from reach_server.settings import ServiceSettings, join_address

STOP_GRACE_S = 2.0
HEALTH_POLL_S = 0.1


class Server:
    """Binds when it is made, so that `replica` holds the real ports.

    `problem` says why the service is not ready, or returns None. It is called from any thread.
    """

    def __init__(
        self,
        service: str,
        settings: ServiceSettings,
        authenticator: Authenticator,
        problem: Callable[[], str | None],
    ) -> None:
        self._own_problem = problem
        # Probes are answered at once, while the service that `problem` asks is still being built.
        self._not_serving: str | None = "starting"
        self._grpc = grpc.aio.server(options=SERVER_OPTIONS)
        self._endpoints = Endpoints(authenticator)
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []
        port = self._bind(settings)
        self.replica = start_replica(service, settings, port, self._problem)
        self._listening = join_address(settings.host, port)
        self.replica_api = ReplicaApi(self.replica.replica_id, self._problem)
        self.add(replica_pb2.DESCRIPTOR.services_by_name["ReplicaService"], self.replica_api)

    def add(self, service: ServiceDescriptor, methods: object) -> None:
        """See `reach_server.rpc` for the shape of `methods`."""
        self.add_handler(service, self._endpoints.handler(service, methods))

    def add_handler(self, service: ServiceDescriptor, handler: grpc.GenericRpcHandler) -> None:
        self._grpc.add_generic_rpc_handlers([handler])
        self._services.append(service.full_name)

    async def serve(self, *jobs: Coroutine[Any, Any, object]) -> None:
        """Serves until cancelled or until a job ends. The jobs outlive the last RPC."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)
        await self._set_health(serving=False)
        await self._grpc.start()
        self._not_serving = None
        background = asyncio.create_task(first_to_end(self._report_health(), *jobs))
        try:
            await asyncio.shield(background)
        finally:
            self._not_serving = "shutting down"
            self._endpoints.close_streams()
            await self._grpc.stop(STOP_GRACE_S)
            background.cancel()
            await asyncio.gather(background, return_exceptions=True)

    def _bind(self, settings: ServiceSettings) -> int:
        # gRPC only says that binding failed; a plain socket says why.
        listen(settings).close()
        address = join_address(settings.host, settings.port)
        ca, key, certificate = settings.tls.read() if settings.tls else (None, None, None)
        try:
            if key is None or certificate is None:
                return self._grpc.add_insecure_port(address)
            credentials = grpc.ssl_server_credentials(
                [(key, certificate)], ca if settings.mutual_tls else None, settings.mutual_tls
            )
            return self._grpc.add_secure_port(address, credentials)
        except RuntimeError:
            cause = "REACH_CERT_FILE and REACH_KEY_FILE are not a pair" if key else "it is in use"
            raise ReachError("INVALID_ARGUMENT", f"cannot listen on {address}: {cause}") from None

    def _problem(self) -> str | None:
        return self._not_serving or self._own_problem()

    async def _report_health(self) -> NoReturn:
        where = {"address": self._listening, "metrics_address": self.replica.metrics_address}
        logs.info("listening", **where, replica_id=self.replica.replica_id)
        was_ready = False
        while True:
            problem = self._problem()
            if was_ready != (problem is None):
                was_ready = problem is None
                await self._set_health(serving=was_ready)
                if was_ready:
                    logs.info("ready", **where)
                else:
                    logs.warning("not_ready", problem=problem)
            await asyncio.sleep(1.0 if was_ready else HEALTH_POLL_S)

    async def _set_health(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
