"""The same server on standard input and output, for one caller."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import grpc
from mcp import types
from mcp.server import NotificationOptions
from mcp.server.stdio import stdio_server

from agentreach.wire.errors import ReachError
from reach_gateway.mcp.server import Context, MeshServer
from reach_gateway.mesh import Mesh
from reach_server.peers import Peers


class _Relayed(Peers):
    """The registry relays every RPC of the other services."""

    def __init__(self, registry: grpc.aio.Channel) -> None:
        self._relay = registry

    def pick(self, service: str) -> grpc.aio.Channel:
        return self._relay


async def serve_stdio(registry: grpc.aio.Channel, token: Callable[[], str]) -> None:
    """Returns once the input is closed, and its open calls without a key are cancelled."""
    server = MeshServer(Mesh(_Relayed(registry)), lambda _: token())

    async def announce_changes(ctx: Context, _: types.NotificationParams) -> None:
        with suppress(ReachError):
            await server.watch_tools(ctx, ctx.session.send_tool_list_changed)

    server.add_notification_handler(
        "notifications/initialized", types.NotificationParams, announce_changes
    )
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as (read, write):
        await server.run(read, write, options)
    await asyncio.gather(*server.cancelling)
