"""Reads documents from YAML and JSON files. Errors are `file:line: cause`."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MIB
from reach_model.documents import KINDS, build, to_document
from reach_model.fields import FieldError, Location, fold, unknown
from reach_model.manifest import split_operations
from reach_model.yamltext import LineError, Node, read_yaml

MAX_FILE_BYTES = 16 * MIB
SUFFIXES = (".yaml", ".yml", ".json")

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_Placed = tuple[str, common_pb2.Document]


def document_files(path: Path) -> list[Path]:
    """A file, or every YAML and JSON file under a directory except hidden ones."""
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in SUFFIXES
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]


def load_documents(path: Path) -> list[common_pb2.Document]:
    files = document_files(path)
    return _distinct(
        (each for file in files for each in _parse(read_text(file), str(file))), str(path)
    )


def parse_documents(text: str, source: str) -> list[common_pb2.Document]:
    """`source` names the text in errors."""
    return _distinct(_parse(text, source), source)


def _invalid(place: object, cause: object) -> ReachError:
    return ReachError("INVALID_DOCUMENT", f"{place}: {cause}")


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise _invalid(file, f"a file holds at most {MAX_FILE_BYTES:,} bytes")
        return data.decode()
    except OSError as error:
        raise _invalid(file, error.strerror) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _invalid(f"{file}:{line}", "it is not UTF-8 text; save it as UTF-8") from None


def _distinct(placed: Iterable[_Placed], source: str) -> list[common_pb2.Document]:
    seen: dict[tuple[str, str], _Placed] = {}
    for place, document in placed:
        key = (document.kind, document.name)
        if key in seen:
            raise _invalid(place, f"duplicate {key[0]} {key[1]!r}, first at {seen[key][0]}")
        seen[key] = (place, document)
    if not seen:
        raise _invalid(source, "there are no documents in it")
    return [document for _, document in seen.values()]


def _parse(text: str, source: str) -> Iterator[_Placed]:
    text = text.removeprefix("\ufeff")
    try:
        for root in read_yaml(_json_as_yaml(text) if source.lower().endswith(".json") else text):
            for kind, node in _bodies(root):
                for document in _documents(kind, node):
                    yield f"{source}:{node.line}", document
    except LineError as error:
        raise _invalid(f"{source}:{error.line}", error) from None


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, but for tabs and for the pairs of escapes that spell an emoji."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise LineError(error.lineno, f"malformed JSON: {error.msg}") from None
    except RecursionError:
        raise LineError(1, "it is nested too deeply") from None

    def escape(character: str) -> str:
        plain = character.isprintable() and character not in '"\\'
        return character if plain else f"\\U{ord(character):08x}"

    def respell(literal: re.Match[str]) -> str:
        return '"' + "".join(map(escape, json.loads(literal[0]))) + '"'

    return _JSON_STRING.sub(respell, text).replace("\t", " ")


def _each(node: Node) -> Iterable[Node]:
    return node.children.values() if isinstance(node.value, list) else [node]


def _bodies(root: Node) -> Iterator[tuple[str, Node]]:
    for node in _each(root):
        if node.value is None:
            continue
        if not isinstance(node.value, dict):
            raise LineError(node.line, "expected a document, such as `route:` and its fields")
        keys = {fold(key) for key in node.value}
        if "targetskill" in keys:
            cause = "put these fields, indented, under `route:` or `policy:`"
            raise LineError(node.line, cause)
        if keys & {"name", "inputs", "usagehint"}:
            yield "skill", node
            continue
        for key, wrapped in node.children.items():
            if (kind := fold(str(key))) not in KINDS:
                cause = unknown("kind of document", str(key), KINDS)
                raise LineError(wrapped.line, f"{cause} (a skill manifest needs a `name`)")
            yield from ((kind, body) for body in _each(wrapped))


def _documents(kind: str, node: Node) -> Iterator[common_pb2.Document]:
    at: Location = ()
    try:
        for at, body in split_operations(node.value) if kind == "skill" else [(at, node.value)]:  # noqa: B007, B020
            yield to_document(kind, build(kind, body))
    except FieldError as error:
        raise LineError(node.line_of(at + error.location), str(error)) from None
    except ReachError as error:
        raise LineError(node.line, error.message) from None
