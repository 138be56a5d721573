"""Applies documents and exports the audit trail."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response, StreamingResponse

from agentreach.v1 import audit_pb2, registry_pb2
from reach_gateway.messages import PRIVATE, read_body
from reach_gateway.rest.endpoint import Exchange
from reach_model.audit_chain import export_lines


async def apply(exchange: Exchange) -> Response:
    # It brings in CEL and the document models, which nothing else here needs at start.
    from reach_model.files import parse_documents

    request: registry_pb2.ApplyRequest = await exchange.request()
    # Parsing is costly, so first let the registry refuse a caller who may apply nothing.
    await exchange.mesh.call(registry_pb2.ApplyRequest(dry_run=True), exchange.token)
    text = await read_body(exchange.http)
    is_json = "json" in exchange.http.headers.get("content-type", "").lower()
    source = "body.json" if is_json else "body"
    request.documents.extend(await asyncio.to_thread(parse_documents, text, source))
    return await exchange.answer(request)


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
