"""`reach audit export` and `reach audit verify`."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from agentreach.v1 import audit_pb2
from agentreach.wire.errors import ReachError
from reach_cli import options
from reach_cli.connection import RPC_TIMEOUT_S, connect
from reach_cli.output import print_json
from reach_cli.terminal import Styled, note, printable, say
from reach_model.audit_chain import export_lines, verify_export

VERIFY_TIMEOUT_S = 24 * 3600.0  # it reads every record


async def export(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here, not to stdout."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The export is JSON either way.")] = False,
) -> None:
    """The first line holds the signed anchor. Needs admin or auditor."""
    count, key_id = 0, ""
    async with connect() as mesh:
        with _destination(output) as file:
            async for part in mesh.audit.Export(audit_pb2.ExportRequest(), metadata=mesh.metadata):
                count += len(part.records)
                key_id = key_id or part.anchor.key_id
                file.writelines(f"{printable(line)}\n".encode() for line in export_lines(part))
    note(f"exported {count:,} records, signed by key {key_id}")


async def verify(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="An export, or - for stdin.")
    ] = None,
    key_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The key that must have signed. Default: the mesh's."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Exits with 1 and names the first record that is edited, missing or out of place."""
    if file is None:
        async with connect() as mesh:
            verdict = await mesh.ask(mesh.audit.Verify, audit_pb2.VerifyRequest(), VERIFY_TIMEOUT_S)
        if verdict.intact and key_id not in (None, verdict.key_id):
            verdict.intact = False
            verdict.problem = f"the anchor was signed by key {verdict.key_id}, not by {key_id}"
    else:
        verdict = _verify_file(file, key_id or await _key_of_mesh())
    if as_json:
        print_json(
            {field.name: getattr(verdict, field.name) for field in verdict.DESCRIPTOR.fields}
        )
    elif verdict.intact:
        summary = f"{verdict.records_checked:,} records, signed by key {verdict.key_id}"
        say(Styled("intact:", "green"), summary)
    else:
        say(Styled("broken:", "red"), verdict.problem)
    if not verdict.intact:
        raise typer.Exit(1)


def _verify_file(path: str, key_id: str | None) -> audit_pb2.VerifyResponse:
    source = sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb")
    # Bytes that are not UTF-8 make their line unreadable, and so name their record.
    with io.TextIOWrapper(source, "utf-8-sig", "surrogateescape") as lines:
        return verify_export(lines, key_id)


async def _key_of_mesh() -> str | None:
    """Whoever changes an export can sign it again, so the key that it names proves little."""
    try:
        async with connect() as mesh:
            request = audit_pb2.ExportRequest()
            call = mesh.audit.Export(request, metadata=mesh.metadata, timeout=RPC_TIMEOUT_S)
            async for part in call:
                call.cancel()
                return part.key.key_id
    except ReachError as error:
        note(f"no mesh confirmed the signing key ({error.reason}); pass --key-id to check it too")
    return None


@contextmanager
def _destination(path: Path | None) -> Iterator[BinaryIO]:
    """A file is replaced only by a whole export, which only its owner can read."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if path.exists() and not path.is_file():
        raise options.invalid(f"{path} is not a regular file; leave out --output to use stdout")
    draft = path.with_name(f"{path.name}.partial")
    draft.touch(0o600)
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
