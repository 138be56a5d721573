"""Uploads and downloads, a chunk at a time."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from urllib.parse import quote, urlencode

import grpc
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from agentreach.v1.common_pb2 import File
from agentreach.v1.files_pb2 import DownloadRequest
from agentreach.wire.channels import Metadata, bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import FILE_CHUNK_BYTES
from agentreach.wire.status import reach_errors
from agentreach.wire.transfers import Transfers, local_name
from reach_gateway.mesh import OUTAGE_PATIENCE_S, Mesh
from reach_gateway.messages import PRIVATE, json_response
from reach_gateway.rest.endpoint import Exchange
from reach_gateway.rest.reading import fill_from_url
from reach_model.plain import plain


def download_path(file: File) -> str:
    query = urlencode({"task_id": file.task_id, "sha256": file.sha256, "name": file.name})
    return f"/v1/files/{file.file_id}?{query}"


async def store(mesh: Mesh, token: str, name: str, size: int, body: AsyncIterable[bytes]) -> File:
    @asynccontextmanager
    async def dial() -> AsyncIterator[tuple[grpc.aio.Channel, Metadata]]:
        with reach_errors("the executor"):
            yield mesh.peers.pick("executor"), bearer(token)

    async def chunks() -> AsyncIterator[bytes]:
        async for data in body:
            for start in range(0, len(data), FILE_CHUNK_BYTES):
                yield data[start : start + FILE_CHUNK_BYTES]

    return await Transfers(dial, OUTAGE_PATIENCE_S).send(name, size, chunks())


async def upload(exchange: Exchange) -> Response:
    http, file = exchange.http, File()
    fill_from_url(file, http.query_params.multi_items(), ("size", "sha256", "file_id", "task_id"))
    if (size := http.headers.get("content-length")) is None:
        raise ReachError("INVALID_ARGUMENT", "an upload needs a Content-Length")
    try:
        file = await store(exchange.mesh, exchange.token, file.name, int(size), http.stream())
    except ClientDisconnect:
        raise ReachError("CANCELLED", "the client hung up") from None
    return json_response(plain(file))


async def download(exchange: Exchange) -> Response:
    file = File(file_id=exchange.http.path_params["file_id"])
    fill_from_url(file, exchange.http.query_params.multi_items(), ("file_id",))
    if not file.sha256:
        raise ReachError("INVALID_ARGUMENT", "give the file's sha256, so that it can be checked")
    chunks = _checked(exchange, file)
    first = await anext(chunks)  # before the status is sent, so that a refusal can have its own

    async def body() -> AsyncGenerator[bytes]:
        async with aclosing(chunks):
            yield first
            async for data in chunks:
                yield data

    headers = {
        **PRIVATE,
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(local_name(file.name))}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
    return StreamingResponse(body(), headers=headers, media_type="application/octet-stream")


async def _checked(exchange: Exchange, file: File) -> AsyncGenerator[bytes]:
    """Holds the last chunk back, so that a damaged file never arrives whole."""
    request = DownloadRequest(task_id=file.task_id, file_id=file.file_id)
    digest, held = hashlib.sha256(), b""
    async with aclosing(exchange.mesh.stream(request, exchange.token)) as responses:
        async for response in responses:
            if held:
                yield held
            digest.update(held := response.data)
    if digest.hexdigest() != file.sha256.lower():
        raise ReachError("FILE_DAMAGED", "the file's bytes do not have that sha256")
    yield held
