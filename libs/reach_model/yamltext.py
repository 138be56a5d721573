"""YAML to JSON values that know their lines.

Scalars are typed as JSON would type them, so `no`, `007` and `12:30` stay text until a field
says what it expects.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from reach_model.fields import Location, WrittenFloat, fold

MAX_DEPTH = 50
# Aliases can make a small file stand for a huge one.
MAX_ALIASED_CHARS = 4_000_000

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_MERGE = "<<"
_HINTS = (
    (r"^ *\t", "indent with spaces, not tabs"),
    (r"^```", "remove the Markdown fence"),
    (r"^ *\w+(:[^\S \t\r\n]|\uff1a)", "follow each key with a plain colon and a plain space"),
    (r"(: |- |\[)\*", "put quotes around a pattern that begins with *"),
    (r"^ *\w+: [^'\"].*: ", "put quotes around a value that holds a colon"),
)


class LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(slots=True)
class Node:
    value: Any
    line: int
    children: dict[str | int, Node] = field(default_factory=dict)
    size: int = 1

    def line_of(self, location: Location) -> int:
        """The line of the deepest part of `location` that was written."""
        node = self
        for step in location:
            respelt = {fold(str(key)): child for key, child in node.children.items()}
            node = node.children.get(step) or respelt.get(fold(str(step))) or Node(None, node.line)
        return node.line


def read_yaml(text: str) -> list[Node]:
    """One node for each document. Raises LineError."""
    try:
        return _Reader(yaml.parse(text, yaml.CSafeLoader)).documents()
    except yaml.MarkedYAMLError as error:
        line = min(error.problem_mark.line, text.rstrip().count("\n")) if error.problem_mark else 0
        cause = f"malformed YAML: {error.problem}"
        if error.context and error.context_mark and error.context_mark.line != line:
            cause += f" {error.context} from line {error.context_mark.line + 1}"
        nearby = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
        cause += next((f"; {hint}" for sign, hint in _HINTS if re.search(sign, nearby, re.M)), "")
        raise LineError(line + 1, cause) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n")
        raise LineError(line + 1, f"malformed YAML: {error.reason}") from None


class _Reader:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._aliased = 0

    def documents(self) -> list[Node]:
        return [self._node(each, 0) for each in self._events if isinstance(each, yaml.NodeEvent)]

    def _members(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = _line(event)
        if depth > MAX_DEPTH:
            raise LineError(line, f"it is nested over {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line)
        # Unquoted, `!has(payload.x)` is a tag, and dropping it would reverse a condition.
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise LineError(line, "put quotes around a value that begins with !")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _typed(event.value)
            node = Node(value, line, size=1 + len(event.value))
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(item, depth + 1) for item in self._members()]
            node = Node([item.value for item in items], line, dict(enumerate(items)))
        else:
            members = self._mapping(depth + 1)
            node = Node({key: member.value for key, member in members.items()}, line, members)
        node.size += sum(child.size for child in node.children.values())
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, line: int) -> Node:
        if anchor not in self._anchors:
            cause = f"there is no anchor {anchor!r}; put quotes around a pattern that begins with *"
            raise LineError(line, cause)
        node = self._anchors[anchor]
        self._aliased += node.size
        if self._aliased > MAX_ALIASED_CHARS:
            raise LineError(line, f"aliases repeat over {MAX_ALIASED_CHARS:,} characters")
        return Node(node.value, line, node.children, node.size)

    def _mapping(self, depth: int) -> dict[str | int, Node]:
        members: dict[str | int, Node] = {}
        for key in self._members():
            if not isinstance(key, yaml.ScalarEvent):
                raise LineError(_line(key), "a key must be plain text")
            if key.value in members:
                cause = f"duplicate key {key.value!r}, first on line {members[key.value].line}"
                hint = "; separate documents with a line of ---" if depth == 1 else ""
                raise LineError(_line(key), cause + hint)
            members[key.value] = self._node(next(self._members()), depth)
            members[key.value].line = _line(key)
        if merged := members.pop(_MERGE, None):
            for base in merged.children.values() if isinstance(merged.value, list) else [merged]:
                if not isinstance(base.value, dict):
                    raise LineError(merged.line, "<< takes fields to merge")
                members = base.children | members
        return members


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _typed(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        number = WrittenFloat(text)
        number.text = text
        return number
    return text
