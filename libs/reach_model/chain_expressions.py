"""The expressions of a chain. One that only names a value is looked up, and never enters CEL."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from reach_model.conditions import MAX_CONDITION_CHARS, ConditionError, Formula

ROOTS = ("input", "steps", "item", "index", "payload", "output")

Path = tuple[str | int, ...]

_MEMBER = (
    r"""\.([A-Za-z_]\w*+)(?!\s*\()|\[(\d{1,9})\]|\[("(?:[^"\\]|\\["\\])*")\]|\['([^'\\]*)'\]"""
)
_MEMBERS = re.compile(_MEMBER, re.ASCII)
_REFERENCE = rf"(?<![\w.])(?P<root>{'|'.join(ROOTS)})\b(?P<members>(?:{_MEMBER})*)"
_PATH = re.compile(_REFERENCE, re.ASCII)
_TEXT_OR_COMMENT = (
    r"""[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^']*'|"[^"]*")|//[^\n]*"""
    r"""|(?P<quote>'''|\"\"\"|['"])(?:\\.|[^\\])*?(?P=quote)"""
)
_LOOP = r"\.\s*(?:map|filter|all|exists|exists_one)\s*\(\s*(?P<bound>\w*)"
_TOKEN = re.compile(f"{_TEXT_OR_COMMENT}|{_LOOP}|{_REFERENCE}", re.ASCII | re.DOTALL)


class Absent(ConditionError):
    """A path leads nowhere."""


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > MAX_CONDITION_CHARS:
            raise ValueError(f"it must be at most {MAX_CONDITION_CHARS} characters")
        # First, because finding the references takes quadratic time in text with an open quote.
        self._formula = None if _PATH.fullmatch(text) else Formula(text, ROOTS)
        tokens = list(_TOKEN.finditer(text))
        # The variables of loops, which hide ours of the same name.
        self.bound = {token["bound"] for token in tokens if token["bound"] is not None}
        self.references = [_path(token) for token in tokens if token["root"]]
        self.path = None if self._formula else self.references[0]
        self.json_type = self._formula.json_type if self._formula else None
        # How many times over its value can hold what it reads, loops aside.
        self.weight = max(Counter(path[0] for path in self.references).values(), default=1)
        named = [path[1:2] for path in self.references if path[0] == "steps"]
        if () in named or "steps" in self.bound:
            raise ValueError("name a step's output as steps.NAME")
        self.steps = frozenset(str(name) for (name,) in named)

    def reads(self, scope: Mapping[str, Any]) -> dict[str, Any]:
        """The part of `scope` that it can reach, since CEL converts all that it is given."""
        return dict(_narrowed(scope, self.references))

    def value(self, scope: Mapping[str, Any]) -> Any:
        """Raises ConditionError."""
        if self._formula:
            return self._formula.value(scope)
        found: Any = scope
        for member in self.path or ():
            if isinstance(member, int):
                present = isinstance(found, list) and member < len(found)
            else:
                present = isinstance(found, dict) and member in found
            if not present:
                raise Absent(f"there is no {member!r} there")
            found = found[member]
        return found


@lru_cache(maxsize=8192)
def compile_expression(text: str) -> Expression:
    """Raises ValueError."""
    return Expression(text)


def secret_inputs(inputs: Mapping[str, str], secrets: Collection[str]) -> tuple[str, ...]:
    """The names of the secrets, and of the fields that are made from one."""
    made = (
        field
        for field, text in inputs.items()
        if any(name in secrets for path in compile_expression(text).references for name in path)
    )
    return tuple({*secrets, *made})


def path_text(*path: str) -> str:
    """The expression that names a value."""
    members = (
        f".{name}" if name.isascii() and name.isidentifier() else f"[{_quoted(name)}]"
        for name in path[1:]
    )
    return path[0] + "".join(members)


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _path(reference: re.Match[str]) -> Path:
    members = [
        name or (int(index) if index else json.loads(double, strict=False) if double else single)
        for name, index, double, single in _MEMBERS.findall(reference["members"])
    ]
    return (reference["root"], *members)


def _narrowed(value: Any, paths: list[Path]) -> Any:
    if () in paths or not isinstance(value, Mapping):
        return value
    return {
        name: _narrowed(value[name], [path[1:] for path in paths if path[0] == name])
        for name in {path[0] for path in paths}
        if name in value
    }
