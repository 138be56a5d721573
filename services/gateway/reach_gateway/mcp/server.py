"""The MCP server, for any transport. Everything is asked of the mesh with the caller's token."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

import msgspec
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.context import ServerRequestContext
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from agentreach.v1 import router_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import is_outage
from agentreach.wire.tasks import first_to_end
from reach_gateway.mcp import results, tools
from reach_gateway.mcp.call import Call, Result
from reach_gateway.mcp.catalogue import Catalogue, remember
from reach_gateway.mesh import Mesh
from reach_model.plain import plain
from reach_model.schemas import compile_schema

LIST_POLL_S = 5.0
_VERBOSE = ("debug", "info")

Context = ServerRequestContext[Any, Any]


class MeshServer(Server[Any]):
    """`token_of` is given the HTTP request, or None on stdio."""

    def __init__(self, mesh: Mesh, token_of: Callable[[Any], str]) -> None:
        super().__init__(
            "agent-reach",
            version=version("agent-reach-mesh"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self._listen,
            # Otherwise the SDK lists the tools before every call, to check headers that mirror
            # its arguments. No tool here asks for any.
            get_tool_input_schema=lambda name: None,
        )
        self.add_request_handler("logging/setLevel", types.SetLevelRequestParams, self._set_level)
        self.middleware.clear()  # The executor traces each task.
        self.cancelling: set[asyncio.Task[None]] = set()
        self._mesh = mesh
        self._token_of = token_of
        self._catalogue = Catalogue(mesh)
        self._levels: dict[tuple[str, str], str] = {}

    async def watch_tools(self, ctx: Context, changed: Callable[[], Awaitable[None]]) -> NoReturn:
        """Raises once the token is no longer valid."""
        listed = self._catalogue.listed
        last = await listed(self._token_of(ctx.request))
        while True:
            await asyncio.sleep(LIST_POLL_S)
            try:
                now = await listed(self._token_of(ctx.request))
            except ReachError as error:
                if not is_outage(error):
                    raise
            else:
                if now != last:
                    await changed()
                last = now

    async def _listen(
        self, ctx: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        bus = InMemorySubscriptionBus()

        async def listen() -> None:
            await ListenHandler(bus)(ctx, params)

        with suppress(ReachError):
            await first_to_end(
                listen(), self.watch_tools(ctx, partial(bus.publish, ToolsListChanged()))
            )
        return types.SubscriptionsListenResult(
            _meta={"io.modelcontextprotocol/subscriptionId": ctx.request_id}
        )

    async def _set_level(
        self, ctx: Context, params: types.SetLevelRequestParams
    ) -> types.EmptyResult:
        remember(self._levels, _session_of(ctx), params.level)
        return types.EmptyResult()

    async def _list_tools(self, ctx: Context, _: object) -> types.ListToolsResult:
        try:
            skills = await self._catalogue.listed(self._token_of(ctx.request))
        except ReachError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        offered = tools.OWN_TOOLS.values() if skills is None else map(tools.tool_of, skills)
        return types.ListToolsResult(tools=list(offered))

    async def _call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> Result:
        token = partial(self._token_of, ctx.request)
        meta: dict[str, Any] = dict(ctx.meta or {})
        level = meta.get(types.LOG_LEVEL_META_KEY) or self._levels.get(_session_of(ctx))
        call = Call(self._mesh, self._catalogue, ctx, token, level in _VERBOSE, self.cancelling)
        arguments = params.arguments or {}
        try:
            if params.request_state:
                return await call.resume(params.request_state, params.input_responses or {})
            if params.name in tools.OWN_TOOLS:
                return await self._own_tool(call, tools.OWN_TOOLS[params.name], arguments)
            if (skill := await self._catalogue.skill_of(params.name, token())) is None:
                raise MCPError(types.INVALID_PARAMS, f"there is no tool {params.name[:200]!r}")
            return await call.start(skill, tools.payload_of(skill, arguments))
        except ReachError as error:
            return results.failure(error)

    async def _own_tool(self, call: Call, tool: types.Tool, arguments: dict[str, Any]) -> Result:
        if problem := compile_schema(jsontext.dumps(tool.input_schema)).problem(arguments):
            raise ReachError("INVALID_INPUT", problem)
        if tool is tools.SEARCH:
            search = router_pb2.SearchRequest(
                query=arguments["query"],
                top_k=int(arguments.get("top_k", 0)),
                with_input_schemas=True,
            )
            return _shown(plain(await self._mesh.call(search, call.token())))
        if tool is tools.DESCRIBE:
            skill = await self._mesh.describe(arguments["skill"], call.token())
            return _shown({key: value for key, value in plain(skill).items() if value})
        if "skill" in arguments and arguments.keys() <= {"skill", "input"}:
            skill = await self._catalogue.declaration(arguments["skill"], call.token())
            return await call.start(skill, arguments.get("input", {}))
        if "task_id" in arguments and arguments.keys() <= {"task_id", "answer"}:
            answer = jsontext.dumps(arguments["answer"]) if "answer" in arguments else None
            call.cancels_its_task = False  # It only waits, and the task may be another caller's.
            return await call.resume(arguments["task_id"], {}, answer)
        raise ReachError("INVALID_INPUT", "give `skill` and its `input`, or `task_id` and `answer`")


def _session_of(ctx: Context) -> tuple[str, str]:
    http = ctx.request
    return (
        ("", "") if http is None else (http.user, http.headers.get(MCP_SESSION_ID_HEADER, "")[:99])
    )


def _shown(value: object) -> types.CallToolResult:
    return results.success(msgspec.json.encode(value).decode())
