"""Asks until the answer has the type that the handler wants."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agent_reach_sdk._commands import brief
from agentreach.wire import jsontext


async def typed_answer(put: Callable[[str, Any], Awaitable[Any]], text: str, schema: Any) -> Any:
    """`put` asks once, given the wording and a JSON Schema or None."""
    if schema is None or isinstance(schema, Mapping):
        return await put(text, schema)

    from agent_reach_sdk._schemas import parser_of, schema_of

    schema, parse, wording = schema_of(schema), parser_of(schema), text
    while True:
        answer = await put(wording, schema)
        try:
            return parse(jsontext.dumps(answer))
        except ValueError as problem:  # A type can demand more than its schema says.
            wording = f"{text} ({brief(problem)})"
