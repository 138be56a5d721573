"""`reach call`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from agentreach.v1 import executor_pb2
from agentreach.wire.ids import new_id
from agentreach.wire.retry import through_outages
from reach_cli import options
from reach_cli.commands import files
from reach_cli.connection import Mesh, connect
from reach_cli.following import follow_to_output
from reach_cli.output import json_text, print_json, status
from reach_cli.terminal import Styled, note, say
from reach_model.plain import plain

SUBMIT_PATIENCE_S = 10.0


async def call(
    skill: options.Skill,
    acting_as: options.ActingAs = None,
    payload: options.Payload = None,
    context: options.Context = None,
    version: options.Version = "",
    timeout: options.Timeout = None,
    key: Annotated[
        str, typer.Option(metavar="TEXT", help="Calls with the same key are one task.")
    ] = "",
    session: Annotated[
        str, typer.Option(metavar="NAME", help="Calls with the same name are a conversation.")
    ] = "",
    file: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Pass a file. Repeatable.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Download the task's files there.")
    ] = None,
    reason: options.Reason = "",
    traceparent: Annotated[
        str, typer.Option(envvar="TRACEPARENT", metavar="W3C", help="The trace to join.")
    ] = "",
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Print the task's id and leave it running.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Progress goes to stderr and the output to stdout. Ctrl-C cancels the task."""
    request = executor_pb2.SubmitRequest(
        skill=skill,
        payload_json=options.payload_json(payload),
        context_json=options.context_json(context),
        version=version,
        timeout_ms=0 if timeout is None else options.duration_ms(timeout, "--timeout"),
        idempotency_key=key or new_id(),
        session_id=session,
        reason=reason,
        traceparent=traceparent,
    )
    if save and no_wait:
        raise options.invalid("--save waits for the task; later, use `reach task download`")
    if save:
        files.make_folder(save)
    async with connect() as mesh:
        caller = await mesh.acting_as(acting_as)
        request.files.extend(await files.upload(caller, file or ()))
        task_id = await run(mesh, caller, request, as_json=as_json, no_wait=no_wait)
        if not no_wait:
            await files.offer(mesh, task_id, save, quietly=as_json)


async def run(
    mesh: Mesh,
    caller: Mesh,
    request: executor_pb2.SubmitRequest,
    *,
    as_json: bool,
    no_wait: bool = False,
) -> str:
    """Submits as `caller` and prints the outcome. Returns the task's id."""
    submitting = asyncio.create_task(submit(caller, request))
    try:
        # Shielded, because a task that was accepted must be known to be cancelled.
        task = await asyncio.shield(submitting)
        if not as_json and task.requested_skill:
            note(f"{task.requested_skill!r} was taken to mean {task.skill!r}")
        if no_wait and as_json:
            print_json(plain(task))
        elif no_wait:
            say(task.task_id)
        else:
            ids = {"task_id": task.task_id, "trace_id": task.trace_id}
            note(json_text(ids) if as_json else Styled(f"task {task.task_id}", "dim"))
            # Under our own token, since the task may outlast the one made for --as.
            await follow_to_output(mesh, task.task_id, as_json)
    except asyncio.CancelledError:
        await _cancel(mesh, (await submitting).task_id)
        raise
    return task.task_id


async def submit(mesh: Mesh, request: executor_pb2.SubmitRequest) -> executor_pb2.Task:
    accepted: executor_pb2.SubmitResponse = await through_outages(SUBMIT_PATIENCE_S)(
        mesh.ask, mesh.executor.Submit, request
    )
    return accepted.task


async def _cancel(mesh: Mesh, task_id: str) -> None:
    request = executor_pb2.CancelTaskRequest(task_id=task_id, reason="interrupted with Ctrl-C")
    task = (await mesh.ask(mesh.executor.CancelTask, request)).task
    warning = "(it had started, and may have taken effect)" if task.outcome_unknown else ""
    note(f"task {task_id}", status(plain(task)["state"]), warning)
    if task.rollback_task_id:
        note(f"it is being undone; see `reach task watch {task.rollback_task_id}`")
