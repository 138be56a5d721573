"""Calls over HTTP and MCP. The SDK's client would cost more than the servers that are compared."""

from functools import cache
from typing import Any

import aiohttp

from agent_reach_sdk._tools import tool_name
from bench.systems import Payload

MCP_REVISION = "2026-07-28"
_ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": MCP_REVISION,
    "io.modelcontextprotocol/clientCapabilities": {},
}


def http_session(url: str, token: str = "") -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {token}"} if token else None,
        connector=aiohttp.TCPConnector(limit=0),
        raise_for_status=True,
    )


async def echo_over_http(session: aiohttp.ClientSession, skill: str, payload: Payload) -> Any:
    async with session.post("/v1/tasks", json={"skill": skill, "payload": payload}) as response:
        return (await response.json())["output"]


async def echo_over_mcp(session: aiohttp.ClientSession, skill: str, payload: Payload) -> Any:
    headers = _mcp_headers(skill)
    params = {"name": headers["Mcp-Name"], "arguments": payload, "_meta": _ENVELOPE}
    request = {"jsonrpc": "2.0", "id": payload["number"], "method": "tools/call", "params": params}
    async with session.post("/mcp", json=request, headers=headers) as response:
        return (await response.json())["result"]["structuredContent"]


@cache
def _mcp_headers(skill: str) -> dict[str, str]:
    return {
        "Accept": "application/json, text/event-stream",
        "Mcp-Protocol-Version": MCP_REVISION,
        "Mcp-Method": "tools/call",
        "Mcp-Name": tool_name(skill),
    }
