"""Runs one attempt as a call to a tool."""

import asyncio
from typing import Any, NoReturn

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agent_reach_sdk import AsyncTaskContext, ReachError
from agentreach.v1.agent_pb2 import REFUSAL_UNAVAILABLE, Report
from agentreach.wire import jsontext
from agentreach.wire.limits import MAX_CHUNK_BYTES
from reach_agents.mcp.upstream import Upstream
from reach_model.mcp_results import RESULT_IN_CHUNKS

CHUNK_CHARS = MAX_CHUNK_BYTES // 4  # a character takes up to four bytes


async def call_tool(
    upstream: Upstream | None, tool: str, ctx: AsyncTaskContext, arguments: dict[str, Any]
) -> dict[str, Any]:
    if upstream is None:
        await _hand_back(ctx)

    async def progressed(progress: float, total: float | None, message: str | None) -> None:
        # Without a total there is no fraction to give.
        ctx.progress(progress / total if total else 0, message or "")

    meta: Any = {"traceparent": ctx.traceparent}
    try:
        result = await upstream.client.call_tool(
            tool, arguments, progress_callback=progressed, meta=meta
        )
    except (ConnectionClosedError, SessionNotFoundError) as error:
        upstream.look.set()
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        # The SDK also gives such a cause when it fails to resume a stream that broke.
        if not (isinstance(error, SessionNotFoundError) or (unsent and "SSE" not in error.message)):
            ctx.progress(0, "the MCP server was lost")
        await _hand_back(ctx)
    except MCPError as error:
        reason = "INVALID_INPUT" if error.code == types.INVALID_PARAMS else "SKILL_ERROR"
        raise ReachError(reason, error.message, details={"code": str(error.code)}) from None
    output = result.model_dump(
        mode="json", by_alias=True, exclude_none=True, exclude={"result_type", "meta"}
    )
    if own := {k: v for k, v in (result.meta or {}).items() if k != types.SERVER_INFO_META_KEY}:
        output["_meta"] = own
    if not result.is_error:
        return output
    # The task must fail, or a chain would go on as if the step had worked.
    whole = jsontext.dumps(output, "result")
    for start in range(0, len(whole), CHUNK_CHARS):
        ctx.emit(whole[start : start + CHUNK_CHARS])
        await ctx.drain()
    said = "\n".join(each.text for each in result.content if isinstance(each, types.TextContent))
    details = {RESULT_IN_CHUNKS: ctx.task_id}
    raise ReachError("SKILL_ERROR", said or "the tool failed", details=details)


async def _hand_back(ctx: AsyncTaskContext) -> NoReturn:
    """Refuses the attempt. One that has reported anything then counts as lost, not as unstarted.

    So the executor decides whether it may be repeated, by the operator's terms too. A retryable
    error would leave that to the server's own annotations.
    """
    attempt = ctx._attempt
    begun = attempt.sequence > 0
    attempt.report(Report(refusal=REFUSAL_UNAVAILABLE), 0)
    if not begun:
        attempt.cancel()  # The mesh sends no cancel for an attempt that never started.
    await asyncio.Future()
    raise AssertionError("only a cancel ends the wait")
