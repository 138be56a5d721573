"""Runs one attempt as a call to a tool."""

import asyncio
from typing import Any, NoReturn

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agent_reach_sdk import AsyncTaskContext, ReachError
from agentreach.v1.agent_pb2 import REFUSAL_UNAVAILABLE, Report
from agentreach.wire import jsontext
from reach_agents.chunks import chunks_of
from reach_agents.mcp.upstream import Upstream
from reach_model.mcp_results import RESULT_IN_CHUNKS


async def call_tool(
    upstream: Upstream | None, tool: str, ctx: AsyncTaskContext, arguments: dict[str, Any]
) -> dict[str, Any]:
    if upstream is None:
        raise _not_sent()

    async def progressed(progress: float, total: float | None, message: str | None) -> None:
        # Without a total there is no fraction to give.
        ctx.progress(progress / total if total else 0, message or "")

    meta: Any = {"traceparent": ctx.traceparent}
    upstream.calls += 1
    try:
        result = await upstream.client.call_tool(
            tool, arguments, progress_callback=progressed, meta=meta
        )
    except (ConnectionClosedError, SessionNotFoundError) as error:
        upstream.look.set()
        unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if isinstance(error, SessionNotFoundError) or (unsent and _failed_to_post(error)):
            raise _not_sent() from None
        await _disown(ctx)
    except MCPError as error:
        upstream.look.set()  # The tool may be gone, or a restart may have ended our session.
        reason = "INVALID_INPUT" if error.code == types.INVALID_PARAMS else "SKILL_ERROR"
        raise ReachError(reason, error.message, details={"code": str(error.code)}) from None
    finally:
        upstream.calls -= 1
    output = result.model_dump(
        mode="json", by_alias=True, exclude_none=True, exclude={"result_type", "meta"}
    )
    if own := {k: v for k, v in (result.meta or {}).items() if k != types.SERVER_INFO_META_KEY}:
        output["_meta"] = own
    if not result.is_error:
        return output
    # The task must fail, or a chain would go on as if the step had worked.
    for chunk in chunks_of(jsontext.dumps(output, "result")):
        ctx.emit(chunk)
        await ctx.drain()
    said = "\n".join(each.text for each in result.content if isinstance(each, types.TextContent))
    details = {RESULT_IN_CHUNKS: ctx.task_id}
    raise ReachError("SKILL_ERROR", said or "the tool failed", details=details)


def _failed_to_post(error: MCPError) -> bool:
    """The SDK gives the same cause when it cannot resume the stream of a call that has begun."""
    return error.message.startswith("HTTP request failed")


def _not_sent() -> ReachError:
    return ReachError("NO_PROVIDER", "the MCP server is away, and got no call", retryable=True)


async def _disown(ctx: AsyncTaskContext) -> NoReturn:
    """To the executor, an attempt that reports and is then refused is lost.

    So it decides whether the call may be repeated, by the operator's terms too. A retryable error
    would leave that to the server's own annotations.
    """
    ctx.progress(0, "the MCP server was lost")
    ctx._attempt.report(Report(refusal=REFUSAL_UNAVAILABLE), 0)
    while True:  # until the executor cancels the attempt
        await asyncio.Future()
