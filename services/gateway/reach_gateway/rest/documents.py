"""Applies documents."""

import asyncio

from starlette.responses import Response

from agentreach.v1 import registry_pb2
from reach_gateway.messages import read_body
from reach_gateway.rest.endpoint import Exchange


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
