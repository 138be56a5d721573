"""Turns what a person types into the answer to a task's question."""

import asyncio
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from agentreach.v1 import executor_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_cli.connection import Mesh
from reach_cli.output import brief, json_text
from reach_cli.terminal import Styled, note

MAX_LINE_BYTES = 65_536
_TRUTH = {"y": "true", "yes": "true", "n": "false", "no": "false"}


def answer_json(typed: str, question: executor_pb2.Question) -> str:
    """The first reading that fits the question: the text itself, JSON, or yes and no."""
    from reach_model.schemas import compile_schema

    readings = [jsontext.dumps(typed)]
    with suppress(ReachError):
        jsontext.check(typed, "answer")
        readings.append(typed.strip())
    if truth := _TRUTH.get(typed.strip().lower()):
        readings.append(truth)
    schema = compile_schema(question.schema_json or "true")
    fitting = (each for each in readings if not schema.problem(jsontext.loads(each)))
    return next(fitting, readings[-1])  # The mesh says what is wrong with it.


def choices(question: executor_pb2.Question) -> str:
    """What kind of answer is wanted, in a few words."""
    match jsontext.loads(question.schema_json or "true"):
        case {"enum": list(values)}:
            wanted = " / ".join(v if isinstance(v, str) else json_text(v) for v in values)
        case {"type": "boolean"}:
            wanted = "yes / no"
        case {"type": "string"} | bool():
            return ""
        case {"type": "integer" | "number" as wanted}:
            pass
        case schema:
            wanted = f"JSON that fits {json_text(schema)}"
    return f"[{brief(wanted, 300)}]"


class Prompter:
    """Asks on the terminal while the task is followed, since a question may close meanwhile."""

    def __init__(self, mesh: Mesh, task_id: str) -> None:
        self._mesh = mesh
        self._task_id = task_id
        self._asking: asyncio.Task[None] | None = None
        self._question_id = ""
        self._line: asyncio.Future[bytes] | None = None

    def update(self, questions: Sequence[executor_pb2.Question]) -> None:
        if any(question.question_id == self._question_id for question in questions):
            return
        if self._asking:
            self._asking.cancel()
        self._question_id = questions[0].question_id if questions else ""
        self._asking = asyncio.create_task(self._ask(questions[0])) if questions else None

    async def _ask(self, question: executor_pb2.Question) -> None:
        show_question(question)
        request = executor_pb2.AnswerRequest(
            task_id=self._task_id, question_id=question.question_id
        )
        while line := await self._read_line():
            try:
                request.answer_json = answer_json(line.decode().strip(), question)
                await self._mesh.ask(self._mesh.executor.Answer, request)
                return
            except UnicodeDecodeError:
                note(Styled("that is not UTF-8 text", "red"))
            except ReachError as error:
                note(Styled(error.message, "red"))
                if error.reason in ("NOT_WAITING", "PERMISSION_DENIED"):
                    return
        note(how_to_reply(self._task_id, question))

    async def _read_line(self) -> bytes:
        """Empty at the end of input."""
        print("> ", end="", file=sys.stderr, flush=True)
        if self._line is None or self._line.done():
            # A read cannot be cancelled, so its thread must not hold up the exit.
            line: Future[bytes] = Future()
            threading.Thread(target=_read_into, args=(line,), daemon=True).start()
            self._line = asyncio.wrap_future(line)
        try:
            return await asyncio.shield(self._line)
        except asyncio.CancelledError:
            note()
            raise


def show_question(question: executor_pb2.Question) -> None:
    first, *rest = f"{question.text} {choices(question)}".splitlines()
    note(Styled(f"{question.asked_by} asks:", "yellow"), first)
    for line in rest:
        note(line)


def how_to_reply(task_id: str, question: executor_pb2.Question) -> str:
    return f"answer with `reach task reply {task_id} ANSWER --question {question.question_id}`"


def _read_into(line: Future[bytes]) -> None:
    try:
        line.set_result(os.read(sys.stdin.fileno(), MAX_LINE_BYTES))
    except OSError:
        line.set_result(b"")
