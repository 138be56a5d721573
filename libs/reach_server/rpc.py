"""Serves a proto service from a plain object, with authentication on every RPC.

The object has one method for each RPC, in snake case:

    async def get_task(self, request, caller) -> Response          unary
    async def watch_task(self, request, caller) -> AsyncIterator   server streaming
    async def session(self, stream, caller) -> None                two-way

Methods raise ReachError, and check roles themselves.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from prometheus_client import Counter

from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.status import abort
from agentreach.wire.streams import ACCEPTED
from agentreach.wire.tasks import first_to_end
from reach_model.identity import Caller
from reach_server import logs
from reach_server.auth import Authenticator
from reach_server.tokens import invalid_token

Context = grpc.aio.ServicerContext[Any, Any]

RPCS = Counter("reach_rpcs", "RPCs that ended, by method and reason.", ["method", "reason"])

# The token of the RPC being served, for passing a call on to a peer as its caller.
current_token: ContextVar[str] = ContextVar("current_token")


class Stream[Request, Response]:
    """The server's end of a two-way stream. Only one write may be in flight."""

    def __init__(self, context: grpc.aio.ServicerContext[Request, Response]) -> None:
        self._context = context
        self.write = context.write

    async def __aiter__(self) -> AsyncIterator[Request]:
        read: Callable[[], Awaitable[Any]] = self._context.read
        while (request := await read()) is not grpc.aio.EOF:
            yield request


class Endpoints:
    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._open_streams: set[asyncio.Event] = set()
        self._closing = False
        authenticator.on_change.append(self._wake_streams)

    def close_streams(self) -> None:
        """Ends the streams that would hold up a shutdown; their clients resume elsewhere."""
        self._closing = True
        self._wake_streams()

    def handler(self, service: ServiceDescriptor, methods: object) -> grpc.GenericRpcHandler:
        handlers = {
            method.name: self._method_handler(method, getattr(methods, _snake_case(method.name)))
            for method in service.methods
        }
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _method_handler(
        self, method: MethodDescriptor, serve: Callable[..., Any]
    ) -> grpc.RpcMethodHandler[Any, Any]:
        succeeded = RPCS.labels(method.name, "OK")
        may_wait = "wait_ms" in method.input_type.fields_by_name

        async def unary(request: object, context: Context) -> object:
            try:
                response = await serve(request, caller := await self._identify(context))
                # A long poll is as open as a stream, and must not outlive its token either.
                if may_wait and self._authenticator.is_revoked(caller):
                    raise invalid_token("it was revoked")
            except Exception as error:
                await _fail(method.name, context, error)
            succeeded.inc()
            return response

        async def send_all(request: object, context: Context, caller: Caller) -> None:
            async with aclosing(serve(request, caller)) as responses:
                async for response in responses:
                    await context.write(response)

        async def streaming(request: object, context: Context) -> None:
            try:
                caller = await self._identify(context)
                if method.client_streaming:
                    await context.send_initial_metadata((ACCEPTED,))
                await first_to_end(
                    serve(Stream(context), caller)
                    if method.client_streaming
                    else send_all(request, context, caller),
                    self._while_welcome(caller),
                )
            except Exception as error:
                await _fail(method.name, context, error)
            succeeded.inc()

        parse = message_factory.GetMessageClass(method.input_type).FromString
        serialize = message_factory.GetMessageClass(method.output_type).SerializeToString
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(streaming, parse, serialize)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming, parse, serialize)
        return grpc.unary_unary_rpc_method_handler(unary, parse, serialize)

    async def _identify(self, context: Context) -> Caller:
        for name, value in context.invocation_metadata() or ():
            if name == "authorization" and isinstance(value, str):
                scheme, _, token = value.partition(" ")
                if scheme.lower() == "bearer":
                    current_token.set(token)
                    return await self._authenticator.identify(token)
        raise ReachError("UNAUTHENTICATED", "no token: send `authorization: Bearer TOKEN`")

    async def _while_welcome(self, caller: Caller) -> NoReturn:
        """Raises once the stream's token stops being valid or the server shuts down."""
        changed = asyncio.Event()
        self._open_streams.add(changed)
        try:
            while not self._closing:
                async with _giving_up_after((caller.expires_at_ms - now_ms()) / 1000):
                    await changed.wait()
                changed.clear()
                if not self._closing:
                    current = await self._authenticator.identify(current_token.get())
                    if current != caller:
                        raise ReachError("UNAVAILABLE", "your roles changed", retryable=True)
        finally:
            self._open_streams.discard(changed)
        raise ReachError("UNAVAILABLE", "this replica is shutting down", retryable=True)

    def _wake_streams(self) -> None:
        for changed in self._open_streams:
            changed.set()


@asynccontextmanager
async def _giving_up_after(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(max(seconds, 0.001)):
            yield
    except TimeoutError:
        pass


def as_reach_error(error: Exception, method: str) -> ReachError:
    """A bug is logged here and reaches the caller only as INTERNAL."""
    if isinstance(error, ReachError):
        return error
    logs.exception("rpc_failed", method=method)
    return ReachError("INTERNAL", f"{method} failed inside the mesh; the service's log says why")


async def _fail(method: str, context: Context, error: Exception) -> NoReturn:
    if isinstance(error, grpc.aio.InternalError):
        # A write to a client that has gone away.
        error = ReachError("UNAVAILABLE", "the stream broke", retryable=True)
    refusal = as_reach_error(error, method)
    RPCS.labels(method, refusal.reason).inc()
    await abort(context, refusal)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
