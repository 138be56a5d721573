"""A server on the official MCP SDK, called directly, with no authentication and nothing stored."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import uvicorn
from mcp.server.mcpserver import MCPServer

from bench.systems import Client, Config, Payload, Site
from bench.web import echo_over_mcp, http_session
from reach_cli.local.ports import free_block
from tools.daemons import accepts


def deploy(site: Site) -> None:
    site.config["port"] = port = free_block(1)
    site.start_worker().wait_until(lambda: accepts(port))


async def serve(config: Config) -> None:
    server = MCPServer("bench", log_level="WARNING")

    # Async, because the SDK would give a plain function a thread.
    @server.tool()
    async def echo(number: int, region: str, weeks: list[int], text: str) -> Payload:
        return {"number": number, "region": region, "weeks": weeks, "text": text}

    app = server.streamable_http_app(stateless_http=True, json_response=True)
    settings = uvicorn.Config(app, port=config["port"], access_log=False, log_level="warning")
    await uvicorn.Server(settings).serve()


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    async with http_session(f"http://127.0.0.1:{config['port']}") as session:
        yield Client(partial(echo_over_mcp, session, "echo"))
