"""Type hints to JSON Schema, and JSON to arguments. Import it late: pydantic is slow to load."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict

import msgspec
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from agentreach.wire.errors import ReachError


class _Plain(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema_of(hint: Any, *, output: bool = False) -> dict[str, Any]:
    try:
        return pydantic.TypeAdapter(hint).json_schema(
            schema_generator=_Plain, mode="serialization" if output else "validation"
        )
    except pydantic.PydanticUserError as error:
        raise _no_json_form(error) from None


def parser_of(hint: Any) -> Callable[[str], Any]:
    """Reads JSON text as a value of the type, or raises ValueError with what is wrong."""
    adapter = pydantic.TypeAdapter(hint)

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise ValueError(f"{where}: {problem['msg']}".removeprefix(": ")) from None

    return parse


def returned_schema(hint: Any) -> dict[str, Any] | None:
    """Describes the hint as the library that will encode its values does. None if it cannot."""
    try:
        if hasattr(hint, "model_fields"):
            return dict(
                hint.model_json_schema(False, schema_generator=_Plain, mode="serialization")
            )
        schema = msgspec.json.schema(hint)
    except TypeError, NameError, AttributeError, pydantic.PydanticUserError:
        return None
    return dict(schema["$defs"][schema["$ref"].rpartition("/")[2]], **{"$defs": schema["$defs"]})


class Arguments:
    """The named parameters of a handler. `open_ended` lets other fields through as they are."""

    def __init__(
        self, hints: Mapping[str, Any], defaults: Mapping[str, Any], *, open_ended: bool
    ) -> None:
        fields = {name: _with_default(hint, defaults[name]) for name, hint in hints.items()}
        shape = TypedDict("Input", fields)  # type: ignore[misc]
        pydantic.with_config(extra="allow" if open_ended else "forbid")(shape)
        self.schema = schema_of(shape)
        self.schema.pop("title", None)
        self._validate = pydantic.TypeAdapter(shape).validator.validate_json

    def parse(self, payload_json: str) -> Any:
        try:
            return self._validate(payload_json)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the payload"
            raise ReachError("INVALID_INPUT", f"{where}: {problem['msg']}") from None


def _with_default(hint: Any, default: Any) -> Any:
    if default is inspect.Parameter.empty:
        return hint
    if default is None and hint is not Any:
        hint = hint | None
    return Annotated[hint, default if isinstance(default, FieldInfo) else pydantic.Field(default)]


def _no_json_form(error: pydantic.PydanticUserError) -> TypeError:
    if error.code == "class-not-fully-defined":
        return TypeError("a field of one of its types has a hint that is not imported at run time")
    return TypeError(f"a type has no JSON form: {error.message.split('. ')[0]}")
