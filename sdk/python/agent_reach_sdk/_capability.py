"""What an agent declares about a skill."""

from collections.abc import Mapping
from typing import Any

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

_SCOPES = {"read_only": common_pb2.SCOPE_READ_ONLY, "write": common_pb2.SCOPE_WRITE}
_SCHEMAS = ("input_schema", "output_schema")
_SIDES = ("input", "output")
_FIELDS = common_pb2.Skill.DESCRIPTOR.fields_by_name
FIELD_NAMES = tuple(name.removesuffix("_json") for name in _FIELDS)


class Capability:
    """A skill's name, with any field of the `Skill` message, such as `scope="read_only"`.

    `input_schema` and `output_schema` take a JSON Schema as a dict, or a type.
    """

    def __init__(self, name: str, **fields: Any) -> None:
        self.name = name
        self.fields = {key: value for key, value in fields.items() if value is not None}
        self._skill = common_pb2.Skill()
        for key, value in {"name": name, **self.fields}.items():
            try:
                self._skill.MergeFrom(common_pb2.Skill(**_as_proto_field(key, value)))
            except (TypeError, ValueError) as error:
                message = f"skill {name!r} cannot take {key}={value!r:.80}: {error}"
                raise ReachError("INVALID_ARGUMENT", message) from None

    def __repr__(self) -> str:
        fields = "".join(f", {key}={value!r}" for key, value in self.fields.items())
        return f"Capability({self.name!r}{fields})"

    def to_proto(self) -> common_pb2.Skill:
        return self._skill


def _as_proto_field(key: str, value: Any) -> dict[str, Any]:
    if key in _SCHEMAS:
        if not isinstance(value, Mapping):
            from agent_reach_sdk._schemas import schema_of

            value = schema_of(value, output=key == "output_schema")
        return {f"{key}_json": jsontext.dumps(value, key)}
    if key not in _FIELDS:
        raise ValueError(f"the fields are {', '.join(FIELD_NAMES)}")
    if key == "scope":
        if value not in _SCOPES:
            raise ValueError('it must be "read_only" or "write"')
        return {key: _SCOPES[value]}
    if isinstance(value, str) and (key == "allowed_callers" or _FIELDS[key].is_repeated):
        raise ValueError("it must be a list")
    if key == "allowed_callers":
        return {key: common_pb2.CallerList(callers=value)}
    if key == "examples":
        return {key: list(map(_as_example, value))}
    return {key: value}


def _as_example(given: str | Mapping[str, Any]) -> dict[str, str]:
    if isinstance(given, str):
        return {"description": given}
    values = {f"{key}_json": jsontext.dumps(given[key]) for key in given if key in _SIDES}
    return {key: value for key, value in dict(given).items() if key not in _SIDES} | values
