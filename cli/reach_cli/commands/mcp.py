"""`reach mcp`."""

from agentreach.wire.credentials import find_target
from reach_cli.connection import connect


async def mcp() -> None:
    """Put this command in an MCP client's configuration. Calls are made with your token, so give
    it a narrower one than an admin's: `reach token NAME`, then set REACH_TOKEN."""
    from reach_gateway.mcp.stdio import serve_stdio  # The SDK is slow to import.

    target = find_target()
    async with connect(target) as mesh, mesh.dial() as (channel, _):
        await serve_stdio(channel, target.token)
