"""One connection to the attached server, over stdio or HTTP."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import methods
from pydantic import ValidationError

from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_MESSAGE_BYTES
from reach_agents.environment import without_mesh

CONNECT_TIMEOUT_S = 10.0
MAX_LIST_PAGES = 1000
# The shell becomes the server, which the SDK starts as a process group of its own. It leaves a
# watcher that kills the group once we or the server have ended, by SIGKILL too.
_WATCHED = (
    "(while kill -0 $PPID && kill -0 $$; do sleep 1; done; kill -s KILL 0) "
    '</dev/null >/dev/null 2>&1 & exec "$@"'
)

Transport = AbstractAsyncContextManager[Any]


def over_stdio(command: Sequence[str]) -> Transport:
    arguments = ["-c", _WATCHED, "sh", *command]
    return stdio_client(
        StdioServerParameters(command="/bin/sh", args=arguments, env=without_mesh())
    )


@asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    async with (
        httpx2.AsyncClient(
            headers=headers,
            # The mesh bounds each call, and how many there are.
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [_check_status]},
        ) as http,
        streamable_http_client(
            url,
            http_client=http,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


async def _check_status(response: httpx2.Response) -> None:
    """The SDK would report these as answers of the tool, and hide the status."""
    if response.status_code in (401, 403):
        raise httpx2.ConnectError(f"it answers {response.status_code}; does it need a --header?")
    if response.status_code in (502, 503, 504):
        raise httpx2.RemoteProtocolError(f"it answers {response.status_code}")


class Upstream:
    """`look` is set when its tools may have changed, or it may be gone."""

    def __init__(self, transport: Transport) -> None:
        self.look = asyncio.Event()
        self.calls = 0  # under way
        self.problems: list[str] = []
        self._tools: list[types.Tool] | None = None
        self.client = Client(
            self._noticing_the_end(transport),
            message_handler=self._heard,
            middleware=[self._without_malformed_tools],
            validate_tool_results=False,
            cache=None,
        )

    async def tools(self) -> list[types.Tool]:
        """A failure ends the connection, unless the server answered and is running calls."""
        self.look.clear()
        self.problems = []
        try:
            self._tools = await self._list()
        except (MCPError, ValidationError) as error:
            gone = isinstance(error, ConnectionClosedError | SessionNotFoundError)
            if gone or self._tools is None or not self.calls:
                raise
            self.problems = [f"the MCP server does not list its tools: {error}"]
        return self._tools

    async def _list(self) -> list[types.Tool]:
        found: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_LIST_PAGES):
            page = await self.client.list_tools(cursor=cursor)
            found += page.tools
            if not (cursor := page.next_cursor):
                return found
        raise ReachError("TOO_LARGE", f"its list of tools has over {MAX_LIST_PAGES} pages")

    async def listen(self) -> None:
        """From 2026-07-28 a server tells only those who ask. Others are left to polling."""
        with suppress(ListenNotSupportedError, SubscriptionLost, MCPError):
            async with self.client.listen(tools_list_changed=True) as changes:
                self.look.set()
                async for _ in changes:
                    self.look.set()
        self.look.set()
        await asyncio.Future()

    async def _heard(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.look.set()

    async def _without_malformed_tools(self, message: Any, send: Callable[[Any], Any]) -> Any:
        """The SDK would refuse the whole list."""
        result = await send(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"] = [tool for tool in result["tools"] if self._is_sound(tool, result)]
        return result

    def _is_sound(self, tool: Any, page: Mapping[str, Any]) -> bool:
        try:
            alone = {**page, "tools": [tool]}
            methods.validate_server_result("tools/list", self.client.protocol_version, alone)
        except ValidationError as error:
            first = error.errors()[0]
            name = tool.get("name") if isinstance(tool, dict) else tool
            where = ".".join(map(str, first["loc"][2:]))
            self.problems.append(f"tool {name!r:.100} is left out: {where}: {first['msg']}")
            return False
        return True

    @asynccontextmanager
    async def _noticing_the_end(self, transport: Transport) -> AsyncIterator[Any]:
        """The SDK tells of a closed connection only those who send on it."""
        sender, receiver = anyio.create_memory_object_stream[Any]()

        async def pass_on(messages: Any) -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await sender.send(message)
            self.look.set()

        with sender, receiver:
            async with transport as (read, write), anyio.create_task_group() as group:
                group.start_soon(pass_on, read)
                yield receiver, write
                group.cancel_scope.cancel()
