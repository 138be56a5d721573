"""An MCP tool as a skill's declaration. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from mcp import types

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from reach_model.mcp_results import TOOL_KEYWORD


@dataclass(frozen=True)
class Terms:
    """What the operator chose."""

    prefix: str = ""
    allowed_callers: Sequence[str] = ()


def skill_of(tool: types.Tool, terms: Terms) -> common_pb2.Skill:
    hints = tool.annotations or types.ToolAnnotations()
    kept = {"title", "annotations", "output_schema"}
    output = {
        "type": "object",
        "properties": {"content": {"type": "array"}, "structuredContent": {}},
        "required": ["content"],
        TOOL_KEYWORD: tool.model_dump(mode="json", by_alias=True, exclude_none=True, include=kept),
    }
    callers = terms.allowed_callers
    return common_pb2.Skill(
        name=terms.prefix + tool.name,
        description=tool.description or tool.title or "",
        scope=common_pb2.SCOPE_READ_ONLY if hints.read_only_hint else common_pb2.SCOPE_WRITE,
        idempotent=bool(hints.idempotent_hint),
        input_schema_json=jsontext.dumps(tool.input_schema, "input schema"),
        output_schema_json=jsontext.dumps(output, "output schema"),
        allowed_callers=common_pb2.CallerList(callers=callers) if callers else None,
    )
