"""What a JSON Schema says about the fields and types of a value, where it says so plainly."""

from typing import Any, NamedTuple

from agentreach.wire import jsontext
from reach_model.fields import unknown


class Shape(NamedTuple):
    """A part of a schema. Whatever is not understood counts as "could be anything"."""

    schema: Any = None
    root: Any = None
    may_be_absent: bool = False
    # For the list that a step with `for_each` gives, whose items have another root.
    each: Shape | None = None

    @staticmethod
    def of(schema_json: str) -> Shape:
        schema = jsontext.loads(schema_json or "true")
        return Shape(schema, schema)

    @property
    def types(self) -> frozenset[str]:
        """Empty if it could be anything."""
        stated: list[Any] = [choice.get("type") for choice in self._choices()]
        if None in stated:
            return frozenset()
        return frozenset(t for each in stated for t in ([each] if isinstance(each, str) else each))

    @property
    def fields(self) -> dict[str, Any]:
        return dict(self._only().get("properties", {}))

    @property
    def required(self) -> list[str]:
        return list(self._only().get("required", ()))

    @property
    def is_closed(self) -> bool:
        """Whether it lists all of its fields."""
        extra = self._only().get("additionalProperties")
        listed = self.fields or extra is False
        return bool(listed) and not (extra or "patternProperties" in self._only())

    def member(self, name: str | int) -> Shape:
        """Raises ValueError if there can be no such member."""
        schema, types = self._only(), self.types
        if types and ("array" if isinstance(name, int) else "object") not in types:
            raise ValueError(f"it is {self.described}, so it has no {name!r}")
        if isinstance(name, int):
            items = self.each or Shape(schema.get("items"), self.root)
            return items._replace(may_be_absent=self.may_be_absent)
        fields = self.fields
        if name in fields:
            has_default = isinstance(fields[name], dict) and "default" in fields[name]
            absent = name not in self.required and not has_default
            return Shape(fields[name], self.root, self.may_be_absent or absent)
        if self.is_closed:
            raise ValueError(unknown("field", name, fields) if fields else "it has no fields")
        return Shape(schema.get("additionalProperties"), self.root, self.may_be_absent)

    def fits(self, wanted: Shape, depth: int = 5) -> bool:
        """False only if no value but null, or an empty list, could have both shapes."""
        ours, theirs = self.types - {"null"} or self.types, wanted.types
        if "number" in theirs:
            theirs |= {"integer"}
        if not ours or not theirs:
            return True
        if depth and ours & theirs == {"array"}:
            return self.member(0).fits(wanted.member(0), depth - 1)
        return bool(ours & theirs)

    @property
    def described(self) -> str:
        if self.types == {"array"} and (items := self.member(0).types):
            return f"array of {' or '.join(sorted(items))}"
        return " or ".join(sorted(self.types))

    def _only(self) -> dict[str, Any]:
        choices = [choice for choice in self._choices() if choice.get("type") != "null"]
        return choices[0] if len(choices) == 1 else {}

    def _choices(self) -> list[dict[str, Any]]:
        schema = self._followed(self.schema)
        choices = schema.get("anyOf") or schema.get("oneOf")
        return [*map(self._followed, choices)] if choices and "type" not in schema else [schema]

    def _followed(self, schema: Any) -> dict[str, Any]:
        if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#"):
            steps, schema = schema["$ref"].split("/")[1:], self.root
            for step in steps:
                schema = schema.get(step) if isinstance(schema, dict) else None
        return schema if isinstance(schema, dict) else {}


def shape_of_type(json_type: str | None) -> Shape:
    return Shape({"type": json_type} if json_type else None)


def shape_of_value(value: object) -> Shape:
    names = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
    if isinstance(value, float):
        return shape_of_type("integer" if value.is_integer() else "number")
    return shape_of_type(names.get(type(value), "null"))
