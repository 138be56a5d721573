"""Shows a task's events on stderr."""

import shutil
import sys

from rich.cells import cell_len, set_cell_size

from agentreach.v1 import executor_pb2
from reach_cli.asking import Prompter, how_to_reply, show_question
from reach_cli.terminal import Part, Styled, is_terminal, note, printable, render
from reach_model.plain import plain

BAR_CELLS = 20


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
