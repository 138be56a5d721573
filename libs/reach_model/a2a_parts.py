"""JSON to A2A parts and back. A data part holds every number as a double."""

from collections.abc import Iterable
from typing import Any

from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Struct, Value

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

JSON = "application/json"
MAX_EXACT = 2**53 - 1  # The next double may be a rounded 2^53 + 1.
MAX_DEPTH = 24  # Protobuf allows 100 levels, and spends three on each object.

Shapes = list[dict[str, Any]]


def is_json_text(part: Part) -> bool:
    """Such a part carries what a data part cannot."""
    return part.HasField("text") and part.media_type.partition(";")[0].strip().lower() == JSON


def texts_of(parts: Iterable[Part]) -> list[str]:
    return [part.text for part in parts if part.HasField("text") and not is_json_text(part)]


def values_of(parts: Iterable[Part], schema: Any = None) -> list[Any]:
    return [
        restored(part.data, schema)
        if part.HasField("data")
        else jsontext.loads(part.text, f"{JSON} part")
        for part in parts
        if part.HasField("data") or is_json_text(part)
    ]


def fits_data_part(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < MAX_DEPTH and all(fits_data_part(item, depth + 1) for item in items)
    return not isinstance(value, int) or abs(value) <= MAX_EXACT


def part_of(value: Any) -> Part:
    if isinstance(value, str):
        return Part(text=value)
    if fits_data_part(value):
        return Part(data=ParseDict(value, Value()), media_type=JSON)
    return Part(text=jsontext.dumps(value), media_type=JSON)


def restored(data: Value | Struct, schema: Any = None) -> Any:
    """Whole numbers become integers, except where the schema asks for a `number`."""

    def restore(value: Any, shapes: Shapes, path: str) -> Any:
        if isinstance(value, dict | list):
            keys = value if isinstance(value, dict) else range(len(value))
            for key in keys:
                if isinstance(value[key], dict | list | float):
                    inner = shapes_of([_member(shape, key) for shape in shapes], schema)
                    value[key] = restore(value[key], inner, f"{path}.{key}")
        elif isinstance(value, float) and value.is_integer():
            if allows(shapes, "number") and not allows(shapes, "integer"):
                return value
            if abs(value) > MAX_EXACT:
                message = f"{path[:200]} is past 2^53, where A2A's data may have rounded it"
                raise ReachError("INVALID_INPUT", f"{message}; send it in an {JSON} text part")
            return int(value)
        return value

    try:
        value = MessageToDict(data)
    except ValueError:
        raise ReachError("INVALID_INPUT", "the data holds a number that is not finite") from None
    return restore(value, shapes_of([schema], schema), "data")


def shapes_of(schemas: list[Any], root: Any) -> Shapes:
    """The schemas, with all that they refer to or combine."""
    found: dict[int, dict[str, Any]] = {}
    pending = list(schemas)
    for schema in pending:
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += schema.get(keyword, ())
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return list(found.values())


def allows(shapes: Shapes, json_type: str) -> bool:
    stated = (shape.get("type") for shape in shapes)
    return any(json_type in (each if isinstance(each, list) else [each]) for each in stated)


def _member(shape: dict[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        return shape.get("properties", {}).get(key, shape.get("additionalProperties"))
    leading = shape.get("prefixItems", ())
    return leading[key] if key < len(leading) else shape.get("items")
