"""How a replica opens its ports, and what it tells others of them."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentreach.v1 import registry_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from reach_server.certificates import server_name
from reach_server.probes import serve_probes
from reach_server.settings import ServiceSettings, join_address


def listen(settings: ServiceSettings) -> socket.socket:
    with _binding(settings.host, settings.port, "REACH_PORT"):
        return socket.create_server((settings.host, settings.port), family=settings.address_family)


def start_replica(
    service: str, settings: ServiceSettings, port: int, problem: Callable[[], str | None]
) -> registry_pb2.Replica:
    """Serves the probes of a replica that is bound to `port`, and returns its listing."""
    with _binding(settings.host, settings.metrics_port, "REACH_METRICS_PORT"):
        metrics_port = serve_probes(service, settings, problem)
    host = settings.advertise_host or settings.host
    return registry_pb2.Replica(
        service=service,
        replica_id=new_id(),
        address=join_address(host, settings.advertise_port or port),
        metrics_address=join_address(host, metrics_port),
        server_name=server_name(settings.cert_file, host),
    )


@contextmanager
def _binding(host: str, port: int, variable: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = join_address(host, port)
        message = f"cannot listen on {where} ({variable}): {error.strerror or error}"
        raise ReachError("INVALID_ARGUMENT", message) from None
