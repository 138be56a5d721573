"""Streamable HTTP up to revision 2025-11-25, with no session store.

The SDK's stateless transport can neither cancel a call nor ask its client anything, because the
client's cancel or reply is a POST of its own. Here a session's id holds all that there is to know
of it, and a POST that finds no call on this replica is passed on to the others.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from mcp import MCPError, types
from mcp.server.connection import Connection
from mcp.server.runner import modern_error_data, serve_one
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, REQUEST_CANCELLED
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from pydantic import ValidationError
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from agentreach.wire.ids import new_id
from agentreach.wire.tasks import first_to_end
from reach_gateway.mcp.server import MeshServer
from reach_gateway.mcp.siblings import Siblings
from reach_gateway.messages import PRIVATE, json_response, read_body

KEEP_ALIVE_S = 15.0  # below the idle limit of common proxies
_STREAM = Response(headers={**PRIVATE, "X-Accel-Buffering": "no"}, media_type="text/event-stream")
_STREAM_HEADERS = [header for header in _STREAM.raw_headers if header[0] != b"content-length"]

Params = Mapping[str, Any] | None
Reply = types.JSONRPCResponse | types.JSONRPCError
# A subject, a session and a request's id, so that nobody can name another's request.
Key = tuple[str, str, str]


class HandshakeTransport:
    def __init__(self, server: MeshServer, siblings: Siblings) -> None:
        self._server = server
        self._siblings = siblings
        self._calls: dict[Key, _Exchange] = {}
        self._asked: dict[Key, asyncio.Future[Reply]] = {}

    async def serve(self, request: Request, version: str, send: Send) -> None:
        response = Response(status_code=405, headers={"Allow": "POST"})
        if request.method == "POST":
            body = await read_body(request)
            try:
                message = types.jsonrpc_message_adapter.validate_json(body, by_name=False)
            except ValidationError as error:
                response = _malformed(error)
            else:
                if isinstance(message, types.JSONRPCRequest):
                    if message.method == "logging/setLevel":
                        await self._siblings.tell(request, body)
                    return await self._answer(
                        _Exchange(request, message, send, self._asked), version
                    )
                response = Response(status_code=202)
                if not self._deliver(request, message):
                    response.background = BackgroundTask(self._siblings.tell, request, body)
        return await response(request.scope, request.receive, send)

    def _deliver(self, request: Request, message: types.JSONRPCNotification | Reply) -> bool:
        """False if it is meant for a call that is not here."""
        if not isinstance(message, types.JSONRPCNotification):
            if asked := self._asked.pop(_key(request, message.id), None):
                asked.set_result(message)
            return asked is not None
        if message.method != "notifications/cancelled":
            return True
        if call := self._calls.get(_key(request, (message.params or {}).get("requestId"))):
            call.cancel_requested.set()
        return call is not None

    async def _answer(self, exchange: _Exchange, version: str) -> None:
        request, message = exchange.request, exchange.message
        reply = _error(REQUEST_CANCELLED, "the request was cancelled")
        headers = {}

        async def handle() -> None:
            nonlocal reply
            connection = Connection.from_envelope(version, None, _capabilities_of(request))
            try:
                result = await serve_one(
                    self._server,
                    exchange,
                    message.method,
                    message.params,
                    connection=connection,
                    lifespan_state={},
                )
            except Exception as error:
                data = modern_error_data(error)
                reply = {"error": data.model_dump(mode="json", exclude_none=True)}
            else:
                reply = {"result": result}
                if message.method == "initialize":
                    headers[MCP_SESSION_ID_HEADER] = _new_session(message.params)

        key = _key(request, message.id)
        # Without a session, two clients of one caller could not be told apart.
        if MCP_SESSION_ID_HEADER in request.headers:
            self._calls[key] = exchange
        try:
            await first_to_end(handle(), exchange.keep_alive(), exchange.hung_up())
        finally:
            if self._calls.get(key) is exchange:
                del self._calls[key]
        await exchange.finish({"jsonrpc": "2.0", "id": message.id, **reply}, headers)


class _Exchange:
    """The SDK's DispatchContext for one POST. It answers in JSON unless it has more to say."""

    can_send_request = True

    def __init__(
        self,
        request: Request,
        message: types.JSONRPCRequest,
        send: Send,
        asked: dict[Key, asyncio.Future[Reply]],
    ) -> None:
        self.request = request
        self.message = message
        self.request_id = message.id
        self.transport = TransportContext(kind="streamable-http", can_send_request=True)
        self.message_metadata = ServerMessageMetadata(request_context=request)
        self.cancel_requested = anyio.Event()
        self._send = send
        self._asked = asked
        self._streaming = False

    async def send_raw_request(self, method: str, params: Params, opts: object = None) -> Any:
        request_id = new_id()
        key = _key(self.request, request_id)
        self._asked[key] = asked = asyncio.get_running_loop().create_future()
        try:
            message = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
            await self._write(_frame(message))
            reply = await asyncio.shield(asked)
        finally:
            self._asked.pop(key, None)
        if isinstance(reply, types.JSONRPCError):
            raise MCPError.from_jsonrpc_error(reply)
        return reply.result

    async def notify(self, method: str, params: Params, opts: object = None) -> None:
        await self._write(_frame({"jsonrpc": "2.0", "method": method, "params": params}))

    async def progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        if (token := progress_token_from_params(self.message.params)) is not None:
            said = {"progressToken": token, "progress": progress, "total": total}
            await self.notify("notifications/progress", said | {"message": message or ""})

    async def keep_alive(self) -> None:
        """Returns once the client cancels."""
        while not self.cancel_requested.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_S):
                    return await self.cancel_requested.wait()
            await self._write(b": waiting\n\n")
        return None

    async def hung_up(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def finish(self, reply: object, headers: Mapping[str, str]) -> None:
        if self._streaming:
            await self._write(_frame(reply), more=False)
        else:
            response = json_response(reply, headers=headers)
            await response(self.request.scope, self.request.receive, self._send)

    async def _write(self, frame: bytes, more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": frame, "more_body": more})


def _frame(message: object) -> bytes:
    return b"event: message\ndata: %b\n\n" % msgspec.json.encode(message)


def _error(code: int, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": message}}


def _malformed(error: ValidationError) -> Response:
    problem = _error(types.INVALID_REQUEST, "the body must be one JSON-RPC message")
    if (first := error.errors(include_input=False)[0])["type"] == "json_invalid":
        problem = _error(types.PARSE_ERROR, first["msg"])
    return json_response({"jsonrpc": "2.0", "id": None, **problem}, 400)


def _key(request: Request, request_id: object) -> Key:
    return request.user, request.headers.get(MCP_SESSION_ID_HEADER, ""), repr(request_id)


def _new_session(initialize: Params) -> str:
    declared = (initialize or {})["capabilities"]
    usable = [name for name in ("elicitation", "sampling") if declared.get(name) is not None]
    if "elicitation" in usable and declared["elicitation"].keys() == {"url"}:
        usable.remove("elicitation")
    return ".".join([new_id(), *usable])


def _capabilities_of(request: Request) -> dict[str, Any]:
    return {name: {} for name in request.headers.get(MCP_SESSION_ID_HEADER, "").split(".")[1:3]}
