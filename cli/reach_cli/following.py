"""Follows a task's events through restarts of the mesh, and shows them on stderr."""

import shutil
import sys
from collections.abc import Callable

from rich.cells import cell_len, set_cell_size

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import through_outages
from reach_cli.asking import Prompter, how_to_reply, show_question
from reach_cli.connection import Mesh
from reach_cli.output import json_text, print_json, status
from reach_cli.terminal import Part, Styled, is_terminal, note, printable, render
from reach_model.plain import embedded, plain

OUTAGE_PATIENCE_S = 60.0
POLL_MS = 20_000
ROLLBACK_POLL_MS = 1_000
ROLLBACK_POLLS = 30
BAR_CELLS = 20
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


class EventDisplay:
    """On a terminal, progress redraws one line; elsewhere each report gets its own."""

    def __init__(self, task_id: str = "", prompter: Prompter | None = None) -> None:
        self._task_id = task_id
        self._prompter = prompter
        self._questions_shown: set[str] = set()
        self._open_line = ""  # "progress" or "chunk" while the cursor is not at a line's start

    def show(self, event: executor_pb2.Event) -> None:
        match event.WhichOneof("body"):
            case "attempt":
                started = event.attempt
                self._line(Styled(f"attempt {started.attempt} on", "dim"), started.agent_id)
            case "progress":
                self._progress(event.progress.fraction, event.progress.message)
            case "chunk":
                self._continue("chunk", printable(event.chunk.replace("\r\n", "\n"), keep="\n\t"))
            case "retracted":
                self._line(Styled(f"(the last {event.retracted} chunks are taken back)", "dim"))
            case "state":
                self._state(event.state)

    def end_line(self) -> None:
        if self._open_line:
            self._open_line = ""
            note()

    def _state(self, changed: executor_pb2.StateChanged) -> None:
        if changed.detail or changed.approvals:
            self._line(Styled(f"{plain(changed)['state']}:", "yellow"), changed.detail)
        for approval in changed.approvals:
            self._line(f"{approval.skill} waits for `reach approve {approval.task_id}`")
        if changed.questions:
            self.end_line()
        if self._prompter:
            self._prompter.update(changed.questions)
            return
        for question in changed.questions:
            if question.question_id not in self._questions_shown:
                self._questions_shown.add(question.question_id)
                show_question(question)
                note(how_to_reply(self._task_id, question))

    def _progress(self, fraction: float, message: str) -> None:
        filled = round(fraction * BAR_CELLS)
        bar = Styled("█" * filled + "░" * (BAR_CELLS - filled), "cyan")
        text = f"{fraction:4.0%} {printable(message)}"
        if not is_terminal(sys.stderr):
            self._line(bar, text)
            return
        # A line that wraps cannot be redrawn.
        room = max(4, shutil.get_terminal_size().columns - BAR_CELLS - 2)
        fitted = set_cell_size(text, min(room, cell_len(text)))
        self._continue("progress", f"\r{render(sys.stderr, bar, fitted)}\x1b[K")

    def _continue(self, kind: str, text: str) -> None:
        if self._open_line != kind:
            self.end_line()
        print(text, end="", file=sys.stderr, flush=True)
        self._open_line = "" if text.endswith("\n") else kind

    def _line(self, *parts: Part) -> None:
        self.end_line()
        note(*parts)
