"""The HTTP port of a service: /metrics, /healthz (alive) and /readyz (fit for traffic)."""

import ssl
import threading
from collections.abc import Callable, Iterable
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import Gauge, disable_created_metrics, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from reach_server.settings import ServiceSettings

# Not "service": Kubernetes monitors give every series a label of that name.
_READY = Gauge("reach_ready", "1 while the replica is fit for traffic.", ["component"])


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(ThreadingWSGIServer):
    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up or fails the handshake is no event for the log."""


def serve_probes(service: str, settings: ServiceSettings, problem: Callable[[], str | None]) -> int:
    """Serves from a thread until the process ends. Returns the port."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    _READY.labels(service).set_function(lambda: problem() is None)
    metrics = make_wsgi_app()

    def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return metrics(environ, start_response)  # type: ignore[no-any-return]
        if path not in ("/healthz", "/readyz"):
            status, text = "404 Not Found", "try /metrics, /healthz or /readyz"
        elif path == "/readyz" and (why := problem()):
            status, text = "503 Service Unavailable", why
        else:
            status, text = "200 OK", "ok"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]

    _Server.address_family = settings.address_family
    server = _Server((settings.host, settings.metrics_port), _QuietHandler)
    server.set_app(app)
    if settings.cert_file:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(settings.cert_file, settings.key_file)
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
    return server.server_port
