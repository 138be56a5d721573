"""The base model and field types that documents are made of."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agentreach.wire.limits import MAX_TIMEOUT_MS
from reach_model.conditions import compile_condition
from reach_model.skills import name_problem
from reach_model.versions import parse_range, parse_version

Location = tuple[str | int, ...]

_KEY_SEPARATORS = re.compile(r"[\s_-]")


class FieldError(ValueError):
    """A fault at `location` below the value that is being checked."""

    def __init__(self, location: Location, cause: str) -> None:
        super().__init__(cause)
        self.location = location


class WrittenFloat(float):
    """A number that remembers its text, so that `version: 1.10` is not read as 1.1."""

    text: str


def fold(key: str) -> str:
    return _KEY_SEPARATORS.sub("", unicodedata.normalize("NFKC", key)).casefold()


def unknown(what: str, key: str, known: Collection[str]) -> str:
    close = get_close_matches(key.casefold(), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known)}"
    return f"unknown {what} {key!r}; {hint}"


def with_known_keys(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Respells keys written in another case or with other separators, and refuses the rest."""
    if all(key in known for key in given):
        return dict(given)
    spelling = {fold(name): name for name in known}
    result: dict[str, Any] = {}
    for key, value in given.items():
        name = spelling.get(fold(key))
        if name is None:
            raise FieldError((key,), unknown("field", key, known))
        if name in result:
            raise FieldError((key,), f"the field {name!r} is given twice")
        result[name] = value
    return result


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # Any other blank field is refused: `source:` with its value forgotten must not mean everyone.
    may_be_blank: ClassVar[tuple[str, ...]] = ("description",)

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected fields, each as `name: value`")
        fields = with_known_keys(given, cls.model_fields)
        for name, value in fields.items():
            if value is None and name not in cls.may_be_blank:
                raise FieldError((name,), "it has no value; give one or remove the field")
        return {name: value for name, value in fields.items() if value is not None}


def as_text(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int) else value


def one_of(*choices: str) -> BeforeValidator:
    """Reads a choice in any case and with any separators."""
    spelling = {fold(choice): choice for choice in choices}

    def read(value: Any) -> str:
        text = str(as_text(value))
        if fold(text) not in spelling:
            raise ValueError(unknown("value", text, choices))
        return spelling[fold(text)]

    return BeforeValidator(read)


def _whole(value: Any) -> Any:
    # 10.000 may mean ten or ten thousand.
    if isinstance(value, bool | float) or (isinstance(value, str) and "." in value):
        raise ValueError(f"expected a whole number, not {as_text(value)}")
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {as_text(value)}")
    return value


def _name(*, pattern: bool) -> AfterValidator:
    def check(text: str) -> str:
        if problem := name_problem(text.strip(), pattern=pattern):
            raise ValueError(f"the value {problem}")
        return text.strip()

    return AfterValidator(check)


def accepted_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        if not text.strip():
            raise ValueError("it is empty; give a value or remove the field")
        parse(text.strip())
        return text.strip()

    return AfterValidator(check)


Text = Annotated[str, BeforeValidator(as_text)]
Name = Annotated[Text, _name(pattern=False)]
Pattern = Annotated[Text, _name(pattern=True)]
Whole = Annotated[int, BeforeValidator(_whole)]
Milliseconds = Annotated[int, Field(ge=0, le=MAX_TIMEOUT_MS), BeforeValidator(_whole)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
ConditionText = Annotated[Text, accepted_by(compile_condition)]
VersionText = Annotated[Text, AfterValidator(lambda text: str(parse_version(text)))]
RangeText = Annotated[Text, accepted_by(parse_range)]
