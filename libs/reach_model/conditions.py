"""CEL conditions. This is the only module that knows the CEL library and its faults."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import msgspec
from cel_expr_python import cel

MAX_CONDITION_CHARS = 4000
MAX_CAUSE_CHARS = 200
# The library's `map` and `filter` take quadratic time.
MAX_MAPPED_ITEMS = 1000

_TEXT, _TEXTS = cel.Type.STRING, cel.Type.List(cel.Type.STRING)
# Dotted names are variables of their own, so that a misspelt field does not compile.
VARIABLES = {
    "caller.id": _TEXT,
    "caller.kind": _TEXT,
    "caller.roles": _TEXTS,
    "origin.id": _TEXT,
    "origin.kind": _TEXT,
    "origin.roles": _TEXTS,
    "provider.id": _TEXT,
    "provider.labels": cel.Type.Map(_TEXT, _TEXT),
    "skill.name": _TEXT,
    "skill.version": _TEXT,
    "skill.scope": _TEXT,
    "skill.tags": _TEXTS,
    "context": cel.Type.Map(_TEXT, cel.Type.DYN),
    "payload": cel.Type.DYN,
}

_JSON_TYPES = {
    "INT": "integer",
    "UINT": "integer",
    "DOUBLE": "number",
    "BOOL": "boolean",
    "STRING": "string",
    "LIST": "array",
    "MAP": "object",
    "NULL": "null",
    "DYN": None,
}

# It also matches inside strings and comments. Passing a value too many does no harm.
_REFERENCE = re.compile(
    r"\b(caller|origin|provider|skill|context|payload)\b(?:\s*\.\s*(\w+)\b(?!\s*(?:\(|//)))?"
)
_MAPS_LISTS = re.compile(r"\.\s*(map|filter)\s*\(")
_COMPILE_ERROR = re.compile(r"<input>:-?\d+:(-?\d+): (.*?)(?: \(in container ''\))?$", re.MULTILINE)
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")


class ConditionError(Exception):
    """The expression has no value for these inputs."""


class Condition:
    def __init__(self, text: str) -> None:
        self.text = text
        self._program = _compile(text, None)
        if self._program.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            raise ValueError("its value is not true or false")
        references = _REFERENCE.findall(text)
        self._maps_lists = bool(_MAPS_LISTS.search(text))
        self._fixed = {f"{root}.{field}" for root, field in references} & VARIABLES.keys()
        # The library converts all that it is given, so it gets only the fields that are named.
        self._fields = {
            name: {field for root, field in references if root == name}
            for name in {root for root, _ in references} & VARIABLES.keys()
        }
        self.variables = frozenset(self._fixed | self._fields.keys())

    def outcome(self, values: Mapping[str, Any]) -> bool | str:
        """Whether it holds, or else why it is neither true nor false."""
        data = {}
        for name in self._fixed:
            data[name] = values[name]
        for name, fields in self._fields.items():
            value = data[name] = values[name]
            if "" not in fields and isinstance(value, dict) and not value.keys() <= fields:
                data[name] = {field: value[field] for field in fields if field in value}
        try:
            if self._maps_lists or (self._fields and rb"\u0000" in msgspec.json.encode(data)):
                for name in self._fields:
                    _check(name, data[name], self._maps_lists)
            result = self._program.eval(None, data)
            outcome = result.value()
        except Exception as error:  # Some faults are raised and others are returned.
            return _STATUS.sub("", str(error))[:MAX_CAUSE_CHARS]
        if outcome is True or outcome is False:
            return outcome
        if result.type() == cel.Type.ERROR:
            return _STATUS.sub("", outcome)[:MAX_CAUSE_CHARS]
        return "its value is not true or false"

    def for_any_input(self, values: Mapping[str, Any]) -> bool | None:
        """Its value, if neither payload nor context can change that: `false && unset` is false."""
        data = {name: values[name] for name in self._fixed if name in values}
        with suppress(Exception):
            if isinstance(outcome := self._program.eval(None, data).value(), bool):
                return outcome
        return None


class Formula:
    """An expression whose value is any JSON."""

    def __init__(self, text: str, variables: tuple[str, ...]) -> None:
        self._program = _compile(text, variables)
        self._maps_lists = bool(_MAPS_LISTS.search(text))
        kind = self._program.return_type().name().partition("<")[0]
        if kind not in _JSON_TYPES:
            raise ValueError(f"JSON has no {kind.lower()}; convert it with string()")
        self.json_type = _JSON_TYPES[kind]

    def value(self, data: Mapping[str, Any]) -> Any:
        """Raises ConditionError."""
        try:
            for name, value in data.items():
                _check(name, value, self._maps_lists)
            result = self._program.eval(None, data)
            outcome = result.plain_value()
        except Exception as error:
            raise ConditionError(_STATUS.sub("", str(error))) from None
        if result.type() == cel.Type.ERROR:
            raise ConditionError(_STATUS.sub("", outcome))
        return outcome


def _check(name: str, value: object, maps_lists: bool) -> None:
    for part in _parts(value):
        # The library would cut the text there, and `endsWith` could wrongly allow.
        if isinstance(part, str) and "\0" in part:
            raise ConditionError(f"the {name} holds a NUL character")
        if maps_lists and isinstance(part, list | dict) and len(part) > MAX_MAPPED_ITEMS:
            raise ConditionError(f"map and filter take at most {MAX_MAPPED_ITEMS} items")


@lru_cache(maxsize=8192)
def compile_condition(text: str) -> Condition:
    """Raises ValueError."""
    return Condition(text)


def _parts(value: object) -> Iterator[object]:
    pending = [value]
    for part in pending:
        yield part
        if isinstance(part, dict):
            pending += part
            pending += part.values()
        elif isinstance(part, list):
            pending += part


@cache
def _environment(names: tuple[str, ...] | None) -> cel.Env:
    return cel.NewEnv(variables=dict.fromkeys(names, cel.Type.DYN) if names else VARIABLES)


def _compile(text: str, names: tuple[str, ...] | None) -> cel.Expression:
    if len(text) > MAX_CONDITION_CHARS or "\0" in text:
        raise ValueError(f"it must be at most {MAX_CONDITION_CHARS} characters, without NUL")
    try:
        return _environment(names).compile(text)
    except RuntimeError as error:
        found = _COMPILE_ERROR.search(str(error))
        cause = f"{found[2]} at column {found[1]}" if found else _STATUS.sub("", str(error))
        if "undeclared reference" in cause:
            cause += f"; the variables are {', '.join(names or VARIABLES)}"
        raise ValueError(f"it does not compile: {cause}") from None
