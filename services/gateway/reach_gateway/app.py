"""Puts the gateway's faces together."""

from collections.abc import Awaitable, Callable
from functools import cache

from jwt.utils import base64url_encode
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from agentreach.wire.errors import ReachError
from reach_gateway.a2a import a2a_routes
from reach_gateway.console import console_routes
from reach_gateway.guard import HostGuard
from reach_gateway.mcp import mcp_route
from reach_gateway.mesh import Mesh
from reach_gateway.messages import caller_token, json_response
from reach_gateway.problems import answer_error
from reach_gateway.rest.endpoint import Endpoint, Exchange
from reach_gateway.rest.openapi import describe
from reach_gateway.rest.table import ENDPOINTS
from reach_gateway.settings import GatewaySettings
from reach_server.auth import Authenticator
from reach_server.view import RegistryView


def create_app(settings: GatewaySettings, view: RegistryView) -> ASGIApp:
    mesh = Mesh(view.peers)
    routes = [*_rest_routes(mesh, view.authenticator), *_public_routes(settings, mesh)]
    routes.append(mcp_route(settings, mesh, view.authenticator))
    routes += a2a_routes(mesh, view.authenticator)
    routes += console_routes()
    errors = dict.fromkeys((ReachError, HTTPException, Exception), answer_error)
    app = Starlette(routes=routes, exception_handlers=errors)
    app.router.redirect_slashes = False
    return HostGuard(app, settings)


def _rest_routes(mesh: Mesh, authenticator: Authenticator) -> list[BaseRoute]:
    def serving(by_verb: dict[str, Endpoint]) -> Callable[[Request], Awaitable[Response]]:
        async def serve(request: Request) -> Response:
            endpoint = by_verb.get(request.method) or by_verb["GET"]  # for HEAD
            token = await caller_token(request, authenticator)
            return await endpoint.serve(Exchange(request, token, mesh, endpoint))

        return serve

    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoints in ENDPOINTS.values():
        for endpoint in endpoints:
            paths.setdefault(endpoint.path, {})[endpoint.verb] = endpoint
    return [Route(path, serving(by_verb), methods=list(by_verb)) for path, by_verb in paths.items()]


def _public_routes(settings: GatewaySettings, mesh: Mesh) -> list[BaseRoute]:
    description = cache(lambda: describe(ENDPOINTS))

    async def discovery(request: Request) -> Response:
        address = settings.public_address or settings.address
        return json_response({"address": address, "tls": settings.tls is not None})

    async def dispatch_keys(request: Request) -> Response:
        keys = [
            {
                "kty": "OKP",
                "crv": "Ed25519",
                "alg": "EdDSA",
                "use": "sig",
                "kid": replica.dispatch_key.key_id,
                "x": base64url_encode(replica.dispatch_key.ed25519).decode(),
            }
            for replica in mesh.peers.replicas.values()
            if replica.HasField("dispatch_key")
        ]
        return json_response({"keys": keys})

    async def openapi(request: Request) -> Response:
        return json_response(description())

    return [
        Route("/v1/discovery", discovery),
        Route("/v1/dispatch-keys", dispatch_keys),
        Route("/openapi.json", openapi),
    ]
