"""Reads the token and body of a request, and writes JSON responses."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from agentreach.wire.channels import Metadata, bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MIB
from reach_server.auth import Authenticator

Body = TypeVar("Body", bound=msgspec.Struct)

MAX_BODY_BYTES = MAX_PAYLOAD_BYTES + MIB  # a payload, a context and the small fields


async def caller_metadata(request: Request, authenticator: Authenticator) -> Metadata:
    """The service checks the token again; checking here keeps a stranger's body out of memory."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    token = token.strip()
    if scheme.lower() != "bearer" or not (token.isascii() and token.isprintable()):
        raise ReachError("UNAUTHENTICATED", "no token: send `Authorization: Bearer TOKEN`")
    await authenticator.identify(token)
    return bearer(token)


async def read_body(request: Request, shape: type[Body]) -> Body:
    too_large = ReachError("TOO_LARGE", f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return msgspec.json.decode(body.decode("utf-8-sig"), type=shape)
    except ClientDisconnect:
        raise ReachError("CANCELLED", "the client hung up") from None
    except (ValueError, RecursionError) as error:
        raise ReachError("INVALID_ARGUMENT", f"the body is not valid: {error}") from None


def json_text(field: msgspec.Raw) -> str:
    """A field as it was sent, so that its numbers stay exact. Null means unset."""
    text = bytes(field).decode()
    return "" if text == "null" else text


def json_response(
    value: object,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    media_type: str = "application/json",
) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(msgspec.json.encode(value), status, headers, media_type)
