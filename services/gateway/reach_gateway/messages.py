"""Reads the token and body of a request, and writes JSON responses."""

from collections.abc import Mapping

import msgspec
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response

from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MIB
from reach_server.auth import Authenticator

MAX_BODY_BYTES = MAX_PAYLOAD_BYTES + MIB  # a payload, a context and the small fields
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


async def caller_token(request: HTTPConnection, authenticator: Authenticator) -> str:
    """The service checks the token again; checking here keeps a stranger's body out of memory."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    token = token.strip()
    if scheme.lower() != "bearer" or not (token.isascii() and token.isprintable()):
        raise ReachError("UNAUTHENTICATED", "no token: send `Authorization: Bearer TOKEN`")
    await authenticator.identify(token)
    return token


async def read_body(request: Request) -> str:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise _too_large()
        return body.decode("utf-8-sig")
    except ClientDisconnect:
        raise ReachError("CANCELLED", "the client hung up") from None
    except UnicodeDecodeError as error:
        raise ReachError("INVALID_ARGUMENT", f"the body is not valid: {error}") from None


def _too_large() -> ReachError:
    return ReachError("TOO_LARGE", f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")


def json_response(
    value: object,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    media_type: str = "application/json",
) -> Response:
    return Response(msgspec.json.encode(value), status, {**PRIVATE, **(headers or {})}, media_type)
