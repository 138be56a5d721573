"""Tasks and errors as the results of MCP tools. Pure."""

from mcp import types
from pydantic import ValidationError

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

TASK_ID = "agentreach/task_id"


def passed_through(result_json: str) -> types.CallToolResult:
    try:
        return types.CallToolResult.model_validate_json(result_json, by_name=False)
    except ValidationError:
        raise ReachError("INVALID_OUTPUT", "the skill's output is not an MCP result") from None


def success(output_json: str, task_id: str = "") -> types.CallToolResult:
    output = jsontext.loads(output_json or "null", "output")
    return types.CallToolResult(
        content=[types.TextContent(text=output if isinstance(output, str) else output_json)],
        structured_content=output if isinstance(output, dict) else None,
        _meta={TASK_ID: task_id} if task_id else None,
    )


def failure(error: ReachError, task_id: str = "") -> types.CallToolResult:
    return types.CallToolResult(
        content=[types.TextContent(text=str(error))],
        is_error=True,
        _meta={"agentreach/reason": error.reason} | ({TASK_ID: task_id} if task_id else {}),
    )


def error_of(task: executor_pb2.Task) -> ReachError:
    error = ReachError.from_proto(task.error)
    if task.outcome_unknown and error.reason != "OUTCOME_UNKNOWN":
        error.message += ". It may have taken effect: check before you repeat it"
    return error
