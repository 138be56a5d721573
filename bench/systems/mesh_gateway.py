"""The mesh `through` its gateway, over "http" or "mcp"."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from bench.systems import Client, Config, Payload, mesh
from bench.web import echo_over_http, echo_over_mcp, http_session

deploy = mesh.deploy
serve = mesh.serve


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    call = echo_over_mcp if config["through"] == "mcp" else echo_over_http
    audited = mesh.Audited(config)

    async def echo(payload: Payload) -> Any:
        audited.due += 1
        return await call(session, mesh.SKILL, payload)

    async with http_session(config["gateway"], config["caller_token"]) as session:
        yield Client(echo, audited.settle)
