"""Exports the audit trail."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response, StreamingResponse

from agentreach.v1 import audit_pb2
from reach_gateway.messages import PRIVATE
from reach_gateway.rest.endpoint import Exchange
from reach_model.audit_chain import export_lines


async def export(exchange: Exchange) -> Response:
    parts = exchange.mesh.stream(await exchange.request(), exchange.token)
    first = await anext(parts)  # before the status is sent, so that a refusal can have its own

    def encode(part: audit_pb2.ExportResponse) -> bytes:
        return "".join(f"{line}\n" for line in export_lines(part)).encode()

    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(parts):
            yield encode(first)
            async for part in parts:
                yield encode(part)

    return StreamingResponse(lines(), headers=PRIVATE, media_type="application/x-ndjson")
