"""JSON Schemas of inputs and outputs."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema_rs

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError

MAX_PROBLEM_CHARS = 500

_ANNOTATIONS = {"title", "description", "examples", "$comment", "$schema"}
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_DATA = {"const", "default", "enum", "examples", "dependentRequired"}


class Schema:
    def __init__(self, text: str) -> None:
        try:
            schema = jsontext.check(text, "schema")
        except ReachError as error:
            raise ValueError(error.message) from None
        if not isinstance(schema, dict | bool):
            raise ValueError("a schema is a JSON object")
        try:
            # The mask keeps values, which may be secret or huge, out of messages.
            self._validator = jsonschema_rs.validator_for(schema, offline=True, mask="the value")
        except jsonschema_rs.ValidationError as error:
            raise ValueError(f"it is not a usable JSON Schema: {_describe(error)}") from None
        self.text = text
        self._schema = schema
        properties = schema.get("properties", {}) if isinstance(schema, dict) else {}
        defaults = {
            name: field["default"]
            for name, field in properties.items()
            if isinstance(field, dict) and "default" in field
        }
        # Such as `"type": "string", "default": null`, which is written to mean "optional".
        errors = self._validator.iter_errors(defaults) if defaults else ()
        # An error from elsewhere, such as a `then`, depends on what else a call sends.
        unfit = {e.instance_path[0] for e in errors if e.evaluation_path[:1] == ["properties"]}
        self._defaults = {
            name: (default, jsontext.dumps({name: default})[1:-1])
            for name, default in defaults.items()
            if name not in unfit
        }
        self.secret_fields = frozenset(_secret_fields(schema, schema))

    def problem(self, value: object) -> str | None:
        """Names the first field that does not fit, and what was expected."""
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _describe(error)
        except ValueError as error:
            return str(error)
        return None

    def fill(self, value: Any, text: str) -> tuple[Any, str]:
        """Adds top-level defaults. The caller's own text is kept, so that no number changes."""
        if not self._defaults or not isinstance(value, dict):
            return value, text
        missing = {name: each for name, each in self._defaults.items() if name not in value}
        if not missing:
            return value, text
        added = ",".join([member for _, member in missing.values()])
        filled = value | {name: default for name, (default, _) in missing.items()}
        return filled, f"{text.rstrip()[:-1]}{',' if value else ''}{added}}}"

    def contract(self) -> str:
        """Equal for schemas that differ only in wording and order."""
        return json.dumps(_without_wording(self._schema), sort_keys=True)


@lru_cache(maxsize=4096)
def compile_schema(text: str) -> Schema:
    """Raises ValueError."""
    return Schema(text)


def _describe(error: jsonschema_rs.ValidationError) -> str:
    field = ".".join(map(str, error.instance_path))
    return (f"field {field!r}: {error.message}" if field else error.message)[:MAX_PROBLEM_CHARS]


def _without_wording(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_wording(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _ANNOTATIONS or (keyword == "required" and not value):
            continue
        if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _without_wording(each) for name, each in value.items()}
        elif keyword in ("required", "enum", "type") and isinstance(value, list):
            kept[keyword] = sorted(value, key=repr)
        else:
            kept[keyword] = value if keyword in _DATA else _without_wording(value)
    return kept


def _secret_fields(part: Any, root: Any) -> Iterator[str]:
    """The names of secret properties, at any depth."""
    if isinstance(part, dict):
        if isinstance(properties := part.get("properties"), dict):
            yield from (name for name, each in properties.items() if _is_secret(each, root))
        part = list(part.values())
    if isinstance(part, list):
        for each in part:
            yield from _secret_fields(each, root)


def _is_secret(field: Any, root: Any) -> bool:
    pending, followed = [field], set()
    for part in pending:
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            if part.get("secret") or part.get("writeOnly") or part.get("format") == "password":
                return True
            wrappers = ("anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties")
            pending += [part[keyword] for keyword in wrappers if keyword in part]
            if isinstance(reference := part.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                target = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                pending.append(target)
    return False
