"""Messages as the JSON that people get from the command line and over HTTP."""

from typing import Any

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from agentreach.v1 import router_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

_UNSPECIFIED_MEANS = {"Scope": "write"}


def plain(message: Message) -> dict[str, Any]:
    """Enums become lower-case words and `x_json` becomes `x`. Encode the result with msgspec."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            if field.containing_oneof is None:
                fields[field.name] = None
        elif field.name.endswith("_json"):
            fields[field.name.removesuffix("_json")] = embedded(value)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = dict(value)
        elif field.is_repeated:
            fields[field.name] = [_single(field, item) for item in value]
        else:
            fields[field.name] = _single(field, value)
    return fields


def embedded(json_text: str) -> msgspec.Raw | str | None:
    """Kept as text so that no number is rounded. A refused payload may not be JSON at all."""
    try:
        jsontext.check(json_text, "value")
    except ReachError:
        return json_text or None
    return msgspec.Raw(json_text)


def plain_preview(preview: router_pb2.PreviewResponse) -> dict[str, Any]:
    """`candidates` holds only the agents that could get the call."""
    fields = plain(preview)
    considered = fields["candidates"]
    return fields | {
        "reason": preview.refusal.reason or None,
        "candidates": [agent for agent in considered if not agent["left_out_because"]],
        "left_out": [agent for agent in considered if agent["left_out_because"]],
    }


def _single(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        return plain(value)
    if field.type != FieldDescriptor.TYPE_ENUM:
        return value
    names = field.enum_type.values_by_number
    if value == 0 or value not in names:
        return _UNSPECIFIED_MEANS.get(field.enum_type.name)
    return names[value].name.removeprefix(names[0].name.removesuffix("UNSPECIFIED")).lower()
