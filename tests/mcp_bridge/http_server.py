"""A server on the official SDK, at the given loopback port."""

import os
import sys
from typing import Any

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("remote")


@server.tool()
def whoami(ctx: Context) -> dict[str, Any]:
    return {"key": ctx.request_context.request.headers["x-key"], "pid": os.getpid()}


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
