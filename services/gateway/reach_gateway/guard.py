"""Keeps other sites' pages from using a browser to reach the gateway."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from agentreach.wire.credentials import is_loopback
from agentreach.wire.errors import ReachError
from reach_gateway.problems import problem_response
from reach_gateway.settings import GatewaySettings


class HostGuard:
    """On loopback only loopback names are served, which is what stops DNS rebinding."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app = app
        self._hosts = {name.strip().lower() for name in settings.http_hosts.split(",")} - {""}
        self._any_host = not self._hosts and not is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (objection := self._objection(Headers(scope=scope))):
            await problem_response(ReachError("PERMISSION_DENIED", objection))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_name(f"//{host}")
        if not (self._any_host or name in self._hosts or is_loopback(name)):
            return f"this gateway is not {name[:100]!r}; add the name to REACH_HTTP_HOSTS"
        if origin is None or origin.lower().partition("://")[2] == host:
            return None
        # A proxy may have replaced the Host that the browser sent.
        if _host_name(origin) in self._hosts:
            return None
        return f"pages from {origin[:100]!r} may not call this gateway"


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
