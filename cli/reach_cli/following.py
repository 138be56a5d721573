"""Follows a task's events through restarts of the mesh, and prints how it ends."""

import sys
from collections.abc import Callable

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import through_outages
from reach_cli.asking import Prompter
from reach_cli.connection import Mesh
from reach_cli.event_display import EventDisplay
from reach_cli.output import json_text, print_json, status
from reach_cli.terminal import Styled, note
from reach_model.plain import embedded, plain

OUTAGE_PATIENCE_S = 60.0
POLL_MS = 20_000
ROLLBACK_POLL_MS = 1_000
ROLLBACK_POLLS = 30
SHORT_OUTPUT_CHARS = 70  # fits on a line


async def follow(
    mesh: Mesh, task_id: str, on_event: Callable[[executor_pb2.Event], object]
) -> executor_pb2.StateChanged:
    """Returns the task's last event, which holds its output or error."""
    request = executor_pb2.ReadEventsRequest(task_id=task_id, wait_ms=POLL_MS)
    ending = executor_pb2.StateChanged()
    while True:
        page: executor_pb2.ReadEventsResponse = await through_outages(OUTAGE_PATIENCE_S)(
            mesh.ask, mesh.executor.ReadEvents, request
        )
        for event in page.events:
            on_event(event)
            request.after_sequence = event.sequence
            if event.HasField("state"):
                ending = event.state
        if page.finished:
            return ending


async def follow_to_output(mesh: Mesh, task_id: str, as_json: bool) -> None:
    # Reading the payload from stdin closes it.
    at_terminal = sys.stdin and not sys.stdin.closed and sys.stdin.isatty() and sys.stderr.isatty()
    display = EventDisplay(task_id, Prompter(mesh, task_id) if at_terminal else None)
    try:
        ending = await follow(mesh, task_id, _show_as_json if as_json else display.show)
    finally:
        display.end_line()
    if ending.rollback_task_id:
        await follow_rollback(mesh, ending.rollback_task_id, as_json)
    print_outcome(ending, one_line=as_json)
    if ending.output_truncated and not as_json:
        note(f"the output is truncated; see `reach task get {task_id} --whole`")


async def follow_rollback(mesh: Mesh, task_id: str, as_json: bool = False) -> None:
    """Shows how it ends on stderr, but waits neither for long nor for a person."""
    request = executor_pb2.GetTaskRequest(task_id=task_id, wait_ms=ROLLBACK_POLL_MS)
    for _ in range(ROLLBACK_POLLS):
        task = (await mesh.ask(mesh.executor.GetTask, request)).task
        if task.ended_at_ms or task.approvals:
            break
    if as_json:
        note(json_text({"rollback": plain(task)}))
        return
    note(Styled(f"rollback {task_id}", "dim"), status(plain(task)["state"]))
    report = jsontext.loads(task.output_json or task.partial_json or "{}")
    for verdict, words in (("undone", "undone"), ("failed", "NOT undone"), ("kept", "no undo for")):
        for entry in report.get(verdict, ()):
            note(f"  {words}: {entry['step']}", Styled(entry.get("error", ""), "red"))
    for approval in task.approvals:
        note(f"  it waits for `reach approve {approval.task_id}`: {approval.reason}")
    if not task.ended_at_ms:
        note(f"  it goes on; see `reach task watch {task_id}`")


def print_outcome(ending: executor_pb2.StateChanged, one_line: bool = False) -> None:
    """Prints the output on stdout, or raises the task's error."""
    if ending.state != executor_pb2.TASK_STATE_SUCCEEDED:
        error = ReachError.from_proto(ending.error)
        if ending.outcome_unknown and error.reason != "OUTCOME_UNKNOWN":
            error.message += " (it had started, and may have taken effect)"
        raise error
    print_json(
        embedded(ending.output_json),
        indent=0 if one_line or len(ending.output_json) <= SHORT_OUTPUT_CHARS else 2,
    )


def _show_as_json(event: executor_pb2.Event) -> None:
    note(json_text(plain(event)))
