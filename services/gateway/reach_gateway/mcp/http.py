"""Sends each request to the transport of its revision."""

import asyncio

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from reach_gateway.mcp.handshake import HandshakeTransport
from reach_gateway.mcp.server import MeshServer
from reach_gateway.mcp.siblings import Siblings
from reach_gateway.mesh import Mesh
from reach_gateway.messages import MAX_BODY_BYTES
from reach_gateway.settings import GatewaySettings

UNSTATED_VERSION = "2025-03-26"  # the last one whose clients send no version header


class McpOverHttp:
    """Takes requests whose scope has the caller's token as `auth`, and its subject as `user`."""

    def __init__(self, settings: GatewaySettings, mesh: Mesh) -> None:
        server = MeshServer(mesh, lambda http: http.auth)
        self._handshake = HandshakeTransport(server, Siblings(settings, mesh.peers))
        self._manager = StreamableHTTPSessionManager(
            server, stateless=True, max_request_body_size=MAX_BODY_BYTES
        )
        self._started = asyncio.Event()
        self._running = asyncio.create_task(self._run())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        version = request.headers.get("mcp-protocol-version", UNSTATED_VERSION)
        if version in HANDSHAKE_PROTOCOL_VERSIONS:
            await self._handshake.serve(request, version, send)
        else:
            await self._started.wait()
            await self._manager.handle_request(scope, receive, send)

    async def _run(self) -> None:
        async with self._manager.run():
            self._started.set()
            await asyncio.Future()
