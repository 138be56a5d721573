"""Skills as MCP tools. Pure."""

from typing import Any

from mcp import types
from mcp.types import methods
from mcp.types.version import LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from agent_reach_sdk._tools import WRAPPER, _needs_wrapper, parameters, tool_name
from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_QUERY_CHARS, MAX_TOP_K
from reach_model.mcp_results import TOOL_KEYWORD

MAX_LISTED_SKILLS = 40  # more tools crowd a model's context, and some clients refuse them

SEARCH = types.Tool(
    name="search_skills",
    description="Find skills by what you want done. Run one with call_skill.",
    input_schema={
        "type": "object",
        "properties": {
            "query": {"type": "string", "maxLength": MAX_QUERY_CHARS},
            "top_k": {"type": "integer", "minimum": 1, "maximum": MAX_TOP_K},
        },
        "required": ["query"],
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(read_only_hint=True),
)
DESCRIBE = types.Tool(
    name="describe_skill",
    description="Get a skill's whole manifest, with its schemas and examples.",
    input_schema={
        "type": "object",
        "properties": {"skill": {"type": "string"}},
        "required": ["skill"],
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(read_only_hint=True),
)
CALL = types.Tool(
    name="call_skill",
    description="Run a skill that search_skills found. Or go on with a task that was left waiting.",
    input_schema={
        "type": "object",
        "properties": {
            "skill": {"type": "string", "description": "Its exact name."},
            "input": {"description": "What the skill's input_schema asks for."},
            "task_id": {"type": "string", "description": "A waiting task, in place of a skill."},
            "answer": {"description": "With task_id: the answer to its question."},
        },
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(read_only_hint=False),
)
OWN_TOOLS = {tool.name: tool for tool in (SEARCH, DESCRIBE, CALL)}


def name_of(skill: str) -> str:
    # No skill's name ends with a space, so this takes no other skill's place.
    return tool_name(f"{skill} " if skill in OWN_TOOLS else skill)


def tool_of(skill: common_pb2.Skill) -> types.Tool:
    original = _original_tool(skill)
    read_only = skill.scope == common_pb2.SCOPE_READ_ONLY
    name = name_of(skill.name)
    avoid = skill.avoid_when and f"Avoid when: {skill.avoid_when}"
    paragraphs = filter(None, (skill.description, skill.usage_hint, avoid))
    hints = {"readOnlyHint": read_only, "idempotentHint": read_only or skill.idempotent}
    least = {
        "name": name,
        "title": skill.name if name != skill.name else None,
        "description": "\n\n".join(paragraphs) or skill.name,
        "inputSchema": {"type": "object"},
        "annotations": hints,
    }
    schema = _without_headers(_schema(skill.input_schema_json))
    output = _schema(skill.output_schema_json) if original is None else original.get("outputSchema")
    # An output that was cut short would not fit its schema.
    promised = _is_object(output) and not skill.max_output_len
    usual = least | {"inputSchema": schema if _is_object(schema) else parameters(schema)}
    whole = usual | {"outputSchema": output if promised else None}
    if original is not None and isinstance(given := original.get("annotations", {}), dict):
        whole |= {"title": original.get("title", least["title"]), "annotations": given | hints}
    # A client refuses the whole list for one schema that MCP does not allow.
    return types.Tool.model_validate(next(filter(_is_legal, (whole, usual)), least))


def payload_of(skill: common_pb2.Skill, arguments: dict[str, Any]) -> object:
    schema = _schema(skill.input_schema_json)
    if _is_object(schema) or not _needs_wrapper(schema):
        return arguments
    if WRAPPER not in arguments:
        raise ReachError("INVALID_INPUT", f"the argument {WRAPPER!r} is missing")
    return arguments[WRAPPER]


def returns_mcp_results(skill: common_pb2.Skill) -> bool:
    return _original_tool(skill) is not None


def _schema(text: str) -> Any:
    return jsontext.loads(text or "{}", "schema")


def _without_headers(schema: Any) -> Any:
    """An attached server's wish to get arguments in headers is met by its agent, not by clients."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_headers(value)
        for key, value in schema.items()
        if not (key == "x-mcp-header" and isinstance(value, str))
    }


def _is_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _original_tool(skill: common_pb2.Skill) -> dict[str, Any] | None:
    if TOOL_KEYWORD not in skill.output_schema_json:
        return None
    tool = _schema(skill.output_schema_json).get(TOOL_KEYWORD)
    return tool if isinstance(tool, dict) else None


def _is_legal(tool: dict[str, Any]) -> bool:
    try:
        methods.validate_server_result("tools/list", LATEST_HANDSHAKE_VERSION, {"tools": [tool]})
    except ValidationError:
        return False
    return True
