"""`reach task download`, and the files of `reach call`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import check_file_names
from agentreach.wire.retry import through_outages
from agentreach.wire.transfers import Transfers
from reach_cli import options
from reach_cli.connection import Mesh, connect
from reach_cli.output import print_json
from reach_cli.terminal import note, say
from reach_model.plain import plain

PATIENCE_S = 30.0


async def download(
    task_id: options.TaskId,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: all its files.")
    ] = None,
    to: Annotated[
        str, typer.Option(metavar="PATH", help="A folder, or with NAME the file to write.")
    ] = ".",
    inputs: Annotated[
        bool, typer.Option("--inputs", help="The files that it was passed, not those it attached.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """In a folder, nothing is overwritten and a name is never taken as a path."""
    async with connect() as mesh:
        files = await _files_of(mesh, task_id, inputs)
        wanted = [file for file in files if name in (None, file.name)]
        if not wanted:
            known = ", ".join(repr(file.name) for file in files) or "none"
            which = "to download" if name is None else f"{name!r}; it has {known}"
            raise ReachError("NOT_FOUND", f"task {task_id} has no file {which}")
        if name is None:
            make_folder(Path(to))
        paths = [await _transfers(mesh).download(file, to) for file in wanted]
    if as_json:
        print_json([plain(file) | {"path": str(p)} for file, p in zip(wanted, paths, strict=True)])
    else:
        for path in paths:
            say(str(path))


async def offer(mesh: Mesh, task_id: str, folder: Path | None, *, quietly: bool) -> None:
    """Saves the files of a task that has ended, or without a folder says how to."""
    for file in await _files_of(mesh, task_id, inputs=False) if folder or not quietly else ():
        if folder:
            advice = f"saved as {await _transfers(mesh).download(file, folder)}"
        else:
            advice = f"save it with `reach task download {task_id}`"
        if not quietly:
            note(f"file {file.name} ({file.size:,} bytes):", advice)


def make_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)


async def upload(mesh: Mesh, paths: Sequence[Path]) -> list[common_pb2.File]:
    check_file_names([path.name for path in paths])
    return [await _transfers(mesh).upload(path, path.name) for path in paths]


def _transfers(mesh: Mesh) -> Transfers:
    return Transfers(mesh.dial, PATIENCE_S)


async def _files_of(mesh: Mesh, task_id: str, inputs: bool) -> Sequence[common_pb2.File]:
    if inputs:  # An approver may read these without being able to see the task.
        waiting = await mesh.ask(mesh.executor.ListApprovals, executor_pb2.ListApprovalsRequest())
        for approval in waiting.approvals:
            if approval.task_id == task_id:
                return approval.files
    found: executor_pb2.GetTaskResponse = await through_outages(PATIENCE_S)(
        mesh.ask, mesh.executor.GetTask, executor_pb2.GetTaskRequest(task_id=task_id)
    )
    return found.task.input_files if inputs else found.task.files
