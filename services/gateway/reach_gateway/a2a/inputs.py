"""Reads a message as a skill's payload, or as the answer to a question."""

from contextlib import suppress
from typing import Any

from a2a.types import Message

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_model.a2a_parts import allows, shapes_of, texts_of, values_of
from reach_model.schemas import compile_schema

_BOOLEANS = {"yes": True, "no": False}


def payload_of(message: Message, schema_json: str) -> Any:
    schema = jsontext.loads(schema_json or "{}")
    text, values = _contents(message, schema)
    payload = values[0] if values else {}
    if text is None:
        return payload
    if not isinstance(payload, dict):
        raise ReachError("INVALID_INPUT", "text can only go with data that is an object")
    shapes = shapes_of([schema], schema)
    fields = {name: each for shape in shapes for name, each in shape.get("properties", {}).items()}
    missing = {name for shape in shapes for name in shape.get("required", ())} - payload.keys()
    # Beside complete data, text is more likely a remark than the value of some optional input.
    optional = (fields.keys() & {"text"} if values else fields.keys()) - payload.keys()
    takers = [
        name
        for name in missing or optional
        if allows(shapes_of([fields.get(name)], schema), "string")
    ]
    if len(missing) <= 1 and (len(takers) == 1 or "text" in takers):
        return payload | {min(takers, key=lambda name: name != "text"): text}
    if not values and isinstance(written := _as_json(text), dict):
        return written
    if not fields and "text" not in payload:
        # A message needs a part even when the skill takes nothing.
        closed = any(shape.get("additionalProperties") is False for shape in shapes)
        return payload if closed else payload | {"text": text}
    names = ", ".join(fields or payload)[:500]
    raise ReachError("INVALID_INPUT", f"no one input takes the text; send a data part with {names}")


def answer_of(message: Message, schema_json: str) -> Any:
    text, values = _contents(message, jsontext.loads(schema_json or "{}"))
    if len(values) + (text is not None) != 1 or any(p.HasField("raw") for p in message.parts):
        raise ReachError("INVALID_INPUT", "an answer is either text or one data part")
    if text is None:
        return values[0]
    if compile_schema(schema_json or "true").problem(text) is None:
        return text
    return _BOOLEANS.get(text.strip().lower(), _as_json(text))


def _contents(message: Message, schema: Any) -> tuple[str | None, list[Any]]:
    texts, values = texts_of(message.parts), values_of(message.parts, schema)
    if len(values) > 1:
        raise ReachError("INVALID_INPUT", "a message can have only one data part")
    return "\n".join(texts) if texts else None, values


def _as_json(text: str) -> Any:
    with suppress(ReachError):
        return jsontext.loads(text)
    return text
