"""Serves the caller's skills as A2A agents. Only this module is loaded when the gateway starts."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable
from functools import cache

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from reach_gateway.mesh import Mesh
from reach_gateway.messages import caller_token
from reach_server.auth import Authenticator

CARD = "/.well-known/agent-card.json"

Serve = Callable[[Request, Mesh, str], Awaitable[Response]]


def a2a_routes(mesh: Mesh, authenticator: Authenticator) -> list[BaseRoute]:
    @cache
    def loading() -> Awaitable[object]:
        # Importing the SDK takes long enough to stall every other request.
        return asyncio.ensure_future(asyncio.to_thread(importlib.import_module, f"{__name__}.http"))

    def serving(name: str) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            token = await caller_token(request, authenticator)
            serve: Serve = getattr(await asyncio.shield(loading()), name)
            return await serve(request, mesh, token)

        return respond

    return [
        route
        for path in ("/a2a", "/a2a/skills/{skill:path}")
        for route in (
            Route(path + CARD, serving("card")),
            Route(path, serving("call"), methods=["POST"]),
        )
    ]
