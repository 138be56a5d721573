"""`reach apply` and `reach delete`."""

import difflib
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
import yaml

from agentreach.v1 import common_pb2, registry_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_cli import options
from reach_cli.connection import connect
from reach_cli.output import print_json, status
from reach_cli.terminal import Styled, note, say
from reach_model.files import document_files, load_documents, parse_documents, read_text
from reach_model.plain import plain

_JSON_START = re.compile(r'[\s\[]*\{\s*"')
_DIFF_STYLES = {"+": "green", "-": "red"}


async def apply(
    paths: Annotated[
        list[str],
        typer.Option("--file", "-f", metavar="PATH", help="A file, a folder, or - for stdin."),
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and store nothing.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    documents = [document for path in dict.fromkeys(paths) for document in _read(path)]
    request = registry_pb2.ApplyRequest(documents=documents, dry_run=dry_run)
    async with connect() as mesh:
        changes = (await mesh.ask(mesh.registry.Apply, request)).changes
    if as_json:
        print_json([plain(change) | {"change": _verb(change)} for change in changes])
        return
    for change in changes:
        verb = _verb(change)
        differs = dry_run and verb != "unchanged"
        say(f"{change.kind}/{change.name}", "would be" if differs else "", status(verb))
        if differs:
            _print_diff(change)
    if dry_run:
        note(Styled("dry run: nothing was stored", "dim"))


async def delete(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="Such as route, policy or skill.")],
    name: Annotated[str, typer.Argument(metavar="NAME")],
    as_json: options.AsJson = False,
) -> None:
    request = registry_pb2.DeleteDocumentRequest(kind=kind.lower(), name=name)
    async with connect() as mesh:
        await mesh.ask(mesh.registry.DeleteDocument, request)
    if as_json:
        print_json(plain(request) | {"change": "deleted"})
    else:
        say(f"{request.kind}/{name}", status("deleted"))


def _read(path: str) -> list[common_pb2.Document]:
    if path == "-":
        text = options.read_text(path)
        # The name picks the format, and YAML cannot read every JSON text.
        return parse_documents(text, "stdin.json" if _JSON_START.match(text) else "stdin")
    if not path:
        # Path("") is the current folder, which an unset shell variable should not apply.
        raise options.invalid("-f needs a file, a folder or -")
    if hosted := next(filter(_is_hosted, document_files(Path(path))), None):
        message = (
            f"{hosted}: this is a hosted skill's file, which is served and not applied; run "
            "`reach host DIR` on the folder of skills, and keep routes and policies outside it"
        )
        raise ReachError("INVALID_DOCUMENT", message)
    return load_documents(Path(path))


def _is_hosted(file: Path) -> bool:
    """By its name, and by a handler beside it or a field that no document has."""
    if file.name.lower() not in ("config.json", "callable.json"):
        return False
    with suppress(ReachError):  # Loading it says what is wrong, and where.
        body = jsontext.loads(read_text(file).removeprefix("\ufeff"))
        if isinstance(body, dict) and body.keys() & {"enabled", "function", "parameters"}:
            return True
    return file.with_name("handler.py").exists()


def _verb(change: registry_pb2.DocumentChange) -> str:
    if not change.before_json:
        return "created"
    return "unchanged" if change.before_json == change.after_json else "changed"


def _print_diff(change: registry_pb2.DocumentChange) -> None:
    before, after = (
        yaml.safe_dump(jsontext.loads(body), allow_unicode=True, sort_keys=False).splitlines()
        if body
        else []
        for body in (change.before_json, change.after_json)
    )
    # The first three lines are headers, which name no file here.
    for line in list(difflib.unified_diff(before, after, lineterm=""))[3:]:
        shown = "  ..." if line.startswith("@") else f"{line[0]} {line[1:]}"
        say(Styled(f"  {shown}", _DIFF_STYLES.get(line[0], "dim")))
