"""Translates between skills and the tools of OpenAI's and Anthropic's APIs. Pure."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

MAX_TOOL_NAME_CHARS = 64
DIGEST_CHARS = 12
WRAPPER = "input"  # the one parameter of a tool whose skill does not take a plain object

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")
_LOOKS_RENAMED = re.compile(rf"-[0-9a-f]{{{DIGEST_CHARS}}}\Z")
# The APIs refuse these at the top of a tool's schema.
_NOT_AT_THE_TOP = {"anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref"}


class Offered(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def input_schema(self) -> Any: ...


def tool_name(skill: str) -> str:
    """The skill's own name where that is legal. `a.b` and `a/b` never get the same one."""
    legal = _ILLEGAL.sub("_", skill)
    if legal == skill and len(skill) <= MAX_TOOL_NAME_CHARS and not _LOOKS_RENAMED.search(skill):
        return skill
    digest = hashlib.sha256(skill.encode()).hexdigest()[:DIGEST_CHARS]
    return f"{legal[: MAX_TOOL_NAME_CHARS - DIGEST_CHARS - 1]}-{digest}"


def parameters(schema: Any) -> dict[str, Any]:
    if not _needs_wrapper(schema):
        return {"type": "object", "properties": {}, **(schema if isinstance(schema, dict) else {})}
    inner = _with_moved_references(schema)
    return {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER]}


class ToolCall:
    """An OpenAI tool call or an Anthropic tool_use block, as a dict or as that SDK's object."""

    def __init__(self, call: object) -> None:
        self._id = _field(call, "id")
        function = _field(call, "function")
        self._is_openai = function is not None
        self._name = _field(function or call, "name")
        self._arguments = _field(function, "arguments") if function else _field(call, "input")
        if not (isinstance(self._id, str) and isinstance(self._name, str)):
            message = "expected an OpenAI tool call or an Anthropic tool_use block, with its id"
            raise ReachError("INVALID_ARGUMENT", message)

    def skill_and_payload(self, offered: Iterable[Offered]) -> tuple[str, object]:
        """Only what the model was offered can run, whatever name it comes up with."""
        tools = {tool_name(skill.name): skill for skill in offered}
        if (skill := tools.get(self._name)) is None:
            message = f"there is no tool {self._name!r}; the tools are: {', '.join(tools)}"
            raise ReachError("UNKNOWN_SKILL", message)
        arguments = self._arguments
        if isinstance(arguments, str):
            arguments = jsontext.loads(arguments.strip() or "{}", "tool call's arguments")
        if not _needs_wrapper(skill.input_schema):
            return skill.name, arguments
        if not (isinstance(arguments, Mapping) and WRAPPER in arguments):
            raise ReachError("INVALID_INPUT", f"the argument {WRAPPER!r} is missing")
        return skill.name, arguments[WRAPPER]

    def answer(self, output: object) -> dict[str, Any]:
        content = output if isinstance(output, str) else jsontext.dumps(output)
        return self._reply(content, is_error=False)

    def failure(self, error: ReachError) -> dict[str, Any]:
        content = jsontext.dumps({"error": error.reason, "message": error.message})
        return self._reply(content, is_error=True)

    def _reply(self, content: str, *, is_error: bool) -> dict[str, Any]:
        if self._is_openai:
            return {"role": "tool", "tool_call_id": self._id, "content": content}
        return {
            "type": "tool_result",
            "tool_use_id": self._id,
            "content": content,
            "is_error": is_error,
        }


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _needs_wrapper(schema: Any) -> bool:
    return isinstance(schema, dict) and (
        schema.get("type", "object") != "object" or not _NOT_AT_THE_TOP.isdisjoint(schema)
    )


def _with_moved_references(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_moved_references(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _with_moved_references(value) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = f"#/properties/{WRAPPER}{target[1:]}"
    return moved
