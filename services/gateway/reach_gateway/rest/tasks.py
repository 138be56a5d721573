"""Submits a task, and streams its events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.responses import Response, StreamingResponse

from agentreach.v1 import executor_pb2
from agentreach.wire.errors import ReachError
from reach_gateway.messages import PRIVATE, json_response
from reach_gateway.problems import problem
from reach_gateway.rest.endpoint import Exchange
from reach_gateway.rest.reading import fill_from_url
from reach_model.plain import plain

Page = executor_pb2.ReadEventsResponse


async def submit(exchange: Exchange) -> Response:
    request: executor_pb2.SubmitRequest = await exchange.request()
    headers = exchange.http.headers
    # The header is a structured field, whose strings are quoted; most clients send it bare.
    if key := headers.get("idempotency-key", "").strip('"'):
        if request.idempotency_key not in ("", key):
            message = "the Idempotency-Key header and idempotency_key in the body differ"
            raise ReachError("INVALID_ARGUMENT", message)
        request.idempotency_key = key
    request.traceparent = request.traceparent or headers.get("traceparent", "")
    task = await exchange.mesh.submit(request, exchange.token)
    location = {"Location": f"/v1/tasks/{task.task_id}"}
    return json_response(plain(task), 200 if task.ended_at_ms else 202, location)


async def events(exchange: Exchange) -> Response:
    request: executor_pb2.WatchTaskRequest = await exchange.request()
    if last_seen := exchange.http.headers.get("last-event-id"):
        fill_from_url(request, [("after_sequence", last_seen)])
    pages = exchange.mesh.pages(request.task_id, request.after_sequence, exchange.token)
    first = await anext(pages)  # before the status is sent, so that a refusal can have its own
    if first.finished and not first.events:
        await pages.aclose()
        return Response(status_code=204)  # which tells an EventSource to stop reconnecting
    headers = {**PRIVATE, "X-Accel-Buffering": "no"}
    return StreamingResponse(_stream(first, pages), headers=headers, media_type="text/event-stream")


async def _stream(first: Page, pages: AsyncGenerator[Page]) -> AsyncGenerator[bytes]:
    async with aclosing(pages):
        yield _frames(first)
        try:
            async for page in pages:
                yield _frames(page)
        except ReachError as error:
            yield b"event: error\ndata: %b\n\n" % msgspec.json.encode(problem(error))


def _frames(page: Page) -> bytes:
    frames = [
        b"id: %d\nevent: %b\ndata: %b\n\n"
        % (event.sequence, (event.WhichOneof("body") or "unknown").encode(), _one_line(event))
        for event in page.events
    ]
    return b"".join(frames) or b": waiting\n\n"


def _one_line(event: executor_pb2.Event) -> bytes:
    """An output is embedded as its agent wrote it, which may be over several lines."""
    return msgspec.json.format(msgspec.json.encode(plain(event)), indent=-1)
