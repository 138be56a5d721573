"""A host's start, reloads and end."""

import shutil

import pytest

from agent_reach_sdk import ReachError
from tests.cli.programs import ROOT
from tests.host.trees import shared, tool, write
from tests.support.client import refused
from tests.support.waiting import until

WAITING = """
import pathlib, time
def execute(args, context):
    context.progress(0.5)
    while "until" in args and not pathlib.Path(args["until"]).exists():
        time.sleep(0.02)
    return "old"
"""
# Backtracking holds the GIL, so no thread of the worker can notice anything.
SPINNING = """
import re
def execute(args, context):
    context.progress(0.5)
    re.match("(a+)+$", "a" * 32 + "b")
"""
FORKING = """
import os, sys
def execute(args, context):
    if child := os.fork():
        return [args["end"], os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
    if args["end"] == "exit":
        sys.exit(3)
    if args["end"] == "emit":
        context.emit("from the copy")
"""
SLOW_IMPORT = """
import pathlib, time
while not pathlib.Path({!r}).exists():
    time.sleep(0.02)
def execute(args, context):
    return "slow"
"""


def begun(task):
    assert any(event.kind == "progress" for event in task.events()), task.error
    return task


@pytest.fixture
def answer(call):
    def output_or_reason(caller, skill):
        try:
            return call(caller, skill)
        except ReachError as error:
            return error.reason

    return output_or_reason


def test_changes_are_served_while_running_tasks_finish(
    start_host, agent, call, answer, admin, tmp_path
):
    root, release = tmp_path / "live", tmp_path / "release"
    write(root, tool("tools/edited", WAITING, shared("*")) | tool("agents/removed", WAITING))
    write(root, tool("agents/carol") | tool("agents/carol/tools/edited"))
    with start_host(root) as host:
        host.wait_for("serving 4 skills as 3 agents")
        running = [
            begun(agent("main").invoke_skill(name, {"until": str(release)}, sync_wait_ms=0))
            for name in ("edited", "call_removed")
        ]
        assert call("carol", "edited") == "agents/carol/tools/edited"

        write(root, tool("tools/edited", WAITING.replace("old", "new"), shared("carol")))
        write(
            root, {"tools/typo/config.json": {"name": "typo"}, "tools/typo/handler.py": "\ndef ("}
        )
        shutil.rmtree(root / "agents/removed")
        shutil.rmtree(root / "agents/carol/tools")
        until(lambda: answer("carol", "edited") == "new")
        assert answer("stranger", "edited") == "UNKNOWN_SKILL"
        host.wait_for("tools/typo/handler.py:2: SyntaxError")
        release.touch()
        assert [task.wait_result(60) for task in running] == ["old", "old"]
        until(lambda: "removed" not in [each.agent_id for each in admin.ListAgents().agents])

        write(root, tool("tools/typo", SPINNING))
        host.wait_for("serving 3 skills as 2 agents")
        begun(agent("main").invoke_skill("typo", sync_wait_ms=0, timeout_ms=60_000))
        host.wait_for("serving")
        assert host.survivors()
        host.process.kill()
        until(lambda: not host.survivors())


def test_an_import_that_hangs_holds_up_no_other_skill_and_no_revocation(
    start_host, answer, tmp_path
):
    root, release = tmp_path / "stuck", tmp_path / "release"
    write(root, tool("tools/a_slow", SLOW_IMPORT.format(str(release)), shared("*")))
    write(root, tool("tools/quick", sharing=shared("*")))
    with start_host(root) as host:
        until(lambda: answer("frank", "quick") == "tools/quick")
        write(root, {"tools/quick/callable.json": shared()})
        until(lambda: answer("frank", "quick") == "UNKNOWN_SKILL")
        release.touch()
        host.wait_for("serving 2 skills as 1 agent")
        assert answer("frank", "a_slow") == "slow"

        hanging = SLOW_IMPORT.format(str(tmp_path / "never"))
        write(root, tool("tools/a_slow", hanging, shared("grace")))
        until(lambda: answer("frank", "a_slow") == "UNKNOWN_SKILL")
        assert answer("grace", "a_slow") == "slow"
        write(root, tool("tools/a_slow", sharing=shared("grace")))
        until(lambda: answer("grace", "a_slow") == "tools/a_slow")
        assert "problem" not in host.output


def test_a_forked_copy_of_a_handler_answers_no_call(start_host, call, tmp_path):
    write(root := tmp_path / "forks", tool("tools/forking", FORKING))
    with start_host(root) as host:
        host.wait_for("serving")
        for end, status in (("exit", 3), ("return", 0), ("emit", 1)):
            assert call("main", "forking", {"end": end}, timeout_ms=30_000) == [end, status]


def test_each_agent_may_have_a_token_of_its_own(start_host, call, admin, tmp_path):
    root, tokens = tmp_path / "own", tmp_path / "tokens"
    write(root, tool("agents/dave") | tool("agents/dave/tools/pen") | tool("agents/erin"))
    write(tokens, {"dave.token": admin.IssueToken(subject="dave", provides=["call_dave"]).token})
    with start_host(root, "--tokens", tokens, env={"REACH_TOKEN": ""}) as host:
        host.wait_for("serving 1 skill as 1 agent\n")
        assert "may not provide the skill 'dave:pen'" in host.output
        assert "erin.token" in host.output
        assert call("main", "call_dave") == "agents/dave"
        host.process.terminate()
        assert host.wait() == 0


def test_the_example_works(start_host, call, tmp_path):
    root = shutil.copytree(ROOT / "examples/skills", tmp_path / "skills")
    with start_host(root) as host:
        host.wait_for("serving 5 skills as 3 agents")
        edited = call("writer", "call_editor", {"draft": " to  be "})
        assert (edited["text"], edited["words"], edited["for"]) == ("to be", 2, "writer")
        assert call("writer", "word_count/commonest", {"text": "b a b", "top": 1}) == ["b"]
        with refused("UNKNOWN_SKILL"):
            call("writer", "tidy", {"text": ""})
        host.process.terminate()
        assert host.wait() == 0
