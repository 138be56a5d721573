"""`reach task`, `reach approve` and `reach reject`."""

from typing import Annotated

import typer

from agentreach.v1 import executor_pb2
from reach_cli import options
from reach_cli.asking import answer_json, choices
from reach_cli.connection import connect
from reach_cli.following import follow_to_output
from reach_cli.output import elapsed, json_text, local_time, print_facts, print_json, status
from reach_cli.terminal import Part, Styled, note
from reach_model.plain import embedded, plain

PayloadHash = Annotated[
    str, typer.Option(metavar="HEX", help="Decide only if the waiting payload has this hash.")
]


async def watch(task_id: options.TaskId, as_json: options.AsJson = False) -> None:
    """Ctrl-C stops watching and leaves the task running."""
    async with connect() as mesh:
        await follow_to_output(mesh, task_id, as_json)


async def get(
    task_id: options.TaskId,
    whole: Annotated[bool, typer.Option("--whole", help="Ignore max_output_len.")] = False,
    as_json: options.AsJson = False,
) -> None:
    request = executor_pb2.GetTaskRequest(task_id=task_id, whole_output=whole)
    async with connect() as mesh:
        _show((await mesh.ask(mesh.executor.GetTask, request)).task, as_json)


async def cancel(
    task_id: options.TaskId, reason: options.Reason = "", as_json: options.AsJson = False
) -> None:
    request = executor_pb2.CancelTaskRequest(task_id=task_id, reason=reason)
    async with connect() as mesh:
        _show((await mesh.ask(mesh.executor.CancelTask, request)).task, as_json)


async def resume(
    task_id: options.TaskId,
    acting_as: options.ActingAs = None,
    timeout: options.Timeout = None,
    reason: options.Reason = "",
    as_json: options.AsJson = False,
) -> None:
    """Only its caller can. Steps whose effects stand are not repeated. Ctrl-C leaves it running."""
    request = executor_pb2.SubmitRequest(
        resume_task_id=task_id,
        timeout_ms=0 if timeout is None else options.duration_ms(timeout, "--timeout"),
        reason=reason,
    )
    async with connect() as mesh:
        caller = await mesh.acting_as(acting_as)
        task = (await caller.ask(caller.executor.Submit, request)).task
        note(
            json_text({"task_id": task.task_id})
            if as_json
            else Styled(f"task {task.task_id}", "dim")
        )
        await follow_to_output(mesh, task.task_id, as_json)


async def reply(
    task_id: options.TaskId,
    answer: Annotated[str, typer.Argument(metavar="ANSWER", help="Text, yes or no, or JSON.")],
    question: Annotated[
        str, typer.Option(metavar="ID", help="Which question, if several are open.")
    ] = "",
    as_json: options.AsJson = False,
) -> None:
    """ANSWER is taken as text if the question allows text. `reach task get` shows the question."""
    async with connect() as mesh:
        found = await mesh.ask(mesh.executor.GetTask, executor_pb2.GetTaskRequest(task_id=task_id))
        meant = [each for each in found.task.questions if question in ("", each.question_id)]
        # Where that leaves none or several, the mesh says so.
        asked = meant[0] if len(meant) == 1 else executor_pb2.Question(question_id=question)
        request = executor_pb2.AnswerRequest(
            task_id=task_id, question_id=asked.question_id, answer_json=answer_json(answer, asked)
        )
        _show((await mesh.ask(mesh.executor.Answer, request)).task, as_json)


async def approve(
    task_id: options.TaskId,
    reason: options.Reason = "",
    sha256: PayloadHash = "",
    as_json: options.AsJson = False,
) -> None:
    """`reach get approvals` shows what would run."""
    request = executor_pb2.DecideRequest(
        task_id=task_id, approve=True, reason=reason, payload_sha256=sha256
    )
    await _decide(request, as_json)


async def reject(
    task_id: options.TaskId, reason: options.Reason = "", as_json: options.AsJson = False
) -> None:
    await _decide(executor_pb2.DecideRequest(task_id=task_id, reason=reason), as_json)


async def _decide(request: executor_pb2.DecideRequest, as_json: bool) -> None:
    async with connect() as mesh:
        _show((await mesh.ask(mesh.executor.Decide, request)).task, as_json)


def _show(task: executor_pb2.Task, as_json: bool) -> None:
    if as_json:
        print_json(plain(task))
        return
    progress = f"{task.progress.fraction:.0%} {task.progress.message}"
    facts: dict[str, Part] = {
        "task": task.task_id,
        "state": status(plain(task)["state"]),
        "skill": task.skill,
        "asked for": task.requested_skill,
        "caller": task.caller,
        "agent": task.agent_id and f"{task.agent_id} (attempt {task.attempt})",
        "parent": task.parent_task_id,
        "trace": task.trace_id,
        "created": local_time(task.created_at_ms),
        "took": elapsed(task.ended_at_ms - task.created_at_ms) if task.ended_at_ms else "",
        "progress": progress if task.HasField("progress") and not task.ended_at_ms else "",
        "waits for": ", ".join(f"reach approve {wait.task_id}" for wait in task.approvals),
        **{f"question {q.question_id}": f"{q.text} {choices(q)}" for q in task.questions},
        "session": task.session_id,
        "input files": ", ".join(f"{f.name} ({f.size:,} bytes)" for f in task.input_files),
        "files": ", ".join(f"{f.name} ({f.size:,} bytes)" for f in task.files),
        "error": task.error.reason and f"{task.error.reason}: {task.error.message}",
        "outcome": "unknown: it may have taken effect" if task.outcome_unknown else "",
        "output": task.output_json and json_text(embedded(task.output_json)),
        "so far": task.partial_json and json_text(embedded(task.partial_json)),
        "rollback": task.rollback_task_id,
    }
    print_facts(facts)
