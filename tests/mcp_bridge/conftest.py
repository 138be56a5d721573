import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.cli.programs import REACH, Program

SHOP = [sys.executable, "-S", str(Path(__file__).with_name("shop_server.py"))]


@pytest.fixture(scope="session")
def mesh(new_mesh):
    """One of its own, so that a caller's list holds only what a test puts there."""
    with new_mesh() as own:
        yield own


@pytest.fixture(params=["legacy", "2026-07-28"])
def revision(request):
    return request.param


@asynccontextmanager
async def connected(mesh, token, revision="auto", **options):
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http:
        transport = streamable_http_client(f"{mesh.http_url}/mcp", http_client=http)
        async with Client(transport, mode=revision, cache=None, **options) as client:
            yield client


def attach(mesh, log, *arguments, env=None):
    return Program([REACH, "attach", "mcp", *map(str, arguments)], log, mesh.env | (env or {}))


async def tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def text_of(result):
    return result.content[0].text
