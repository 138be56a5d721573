"""The mesh as an MCP server. The SDK takes a second to import, so the first request loads it."""

import asyncio
import importlib

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from reach_gateway.mesh import Mesh
from reach_gateway.messages import caller_token
from reach_gateway.settings import GatewaySettings
from reach_server.auth import Authenticator


def mcp_route(settings: GatewaySettings, mesh: Mesh, authenticator: Authenticator) -> Route:
    return Route("/mcp", _Door(settings, mesh, authenticator))


class _Door:
    def __init__(self, settings: GatewaySettings, mesh: Mesh, authenticator: Authenticator) -> None:
        self._settings = settings
        self._mesh = mesh
        self._authenticator = authenticator
        self._app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = await caller_token(Request(scope), self._authenticator)
        scope["auth"], scope["user"] = token, (await self._authenticator.identify(token)).subject
        if self._app is None:
            http = await asyncio.to_thread(importlib.import_module, f"{__name__}.http")
            self._app = self._app or http.McpOverHttp(self._settings, self._mesh)
        await self._app(scope, receive, send)
