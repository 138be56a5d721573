"""Conversations, questions and streams through the `reach` command."""

import os
import pty
import select
import subprocess
import threading

import pytest

from agentreach.v1.executor_pb2 import Question
from reach_cli.asking import answer_json
from tests.cli.programs import REACH
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("as_admin")


class Terminal:
    def __init__(self, *arguments):
        self._end, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [REACH, *arguments], stdin=theirs, stdout=subprocess.PIPE, stderr=theirs
        )
        self._theirs, self.screen, self._read_to = theirs, b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self._end)
        os.close(self._theirs)

    def shows(self, text):
        def found():
            while select.select([self._end], [], [], 0)[0]:
                self.screen += os.read(self._end, 4096)
            return self.screen.find(text.encode(), self._read_to) + 1

        self._read_to = until(found, 60)

    def answer(self, after, typed):
        self.shows(after)
        self.shows("> ")
        os.write(self._end, typed.encode())


def test_a_call_streams_and_prompts_on_a_terminal(offer, caller, reach):
    seen = threading.Event()

    def interview(ctx):
        yield "Let me "
        assert seen.wait(60)
        quarter = ctx.ask("Which \x1b[2Jquarter?", schema={"enum": ["Q1", "Q2"]})
        tasks.append(ctx.task_id)
        return [quarter, ctx.ask("Who?"), ctx.ask("Send?", schema=bool), ctx.ask("Last?")]

    tasks = []
    with Terminal("call", offer(interview)) as terminal:
        terminal.shows("Let me ")
        seen.set()
        terminal.answer("quarter? [Q1 / Q2]", "Q5\n")
        terminal.answer("does not fit", "Q2\n")
        terminal.answer("Who?", "")
        reach("task", "reply", tasks[0], "from elsewhere")
        terminal.answer("Send? [yes / no]", "Y\n")
        terminal.answer("Last?", "\x04")
        terminal.shows(f"reach task reply {tasks[0]}")
        reach("task", "reply", tasks[0], "王")
        assert terminal.process.wait(60) == 0
        assert terminal.process.stdout.read().decode() == '["Q2", "from elsewhere", true, "王"]\n'
    assert b"\x1b[2J" not in terminal.screen


def test_without_a_terminal_a_question_is_answered_by_a_command(offer, reach):
    skill = offer(lambda ctx: ctx.ask("How many?", schema=int) + 1)
    task_id = reach("call", skill, "--no-wait").out.strip()
    until(lambda: "How many? [integer]" in reach("task", "get", task_id).out)
    assert "INVALID_INPUT" in reach("task", "reply", task_id, "many", status=1).err
    reach("task", "reply", task_id, "41")
    watched = reach("task", "watch", task_id)
    assert watched.json == 42
    assert f"reach task reply {task_id}" in watched.err
    assert "NOT_WAITING" in reach("task", "reply", task_id, "1", status=1).err


def test_calls_with_one_session_are_a_conversation(offer, reach):
    skill = offer(lambda ctx: len(ctx.history))
    assert [reach("call", skill, "--session", name).json for name in "aab"] == [0, 1, 0]


@pytest.mark.parametrize(
    ("typed", "schema", "sent"),
    [
        ("007", "", '"007"'),
        ("42", '{"type": "string"}', '"42"'),
        ("no", '{"type": "string"}', '"no"'),
        ("No", '{"type": "boolean"}', "false"),
        ("2", '{"enum": [1, 2]}', "2"),
        ('{"a": 1.10}', '{"type": "object"}', '{"a": 1.10}'),
    ],
)
def test_typed_text_is_read_as_the_question_wants_it(typed, schema, sent):
    assert answer_json(typed, Question(schema_json=schema)) == sent
