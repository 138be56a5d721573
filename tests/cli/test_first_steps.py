"""`reach init`, and `reach run` on what it writes."""

import os
import subprocess
import sys

import pytest

from tests.cli.programs import REACH, Program
from tests.support.stage import Stage, name
from tests.support.waiting import until

SLOW = """
import time
from pathlib import Path
from agent_reach_sdk import Agent

agent = Agent(agent_id={skill!r})

@agent.skill({skill!r}, scope="write")
def version(hold: str = ""):
    while hold and Path(hold).exists():
        time.sleep(0.02)
    return {version!r}
"""


def test_the_starter_passes_its_own_tests_and_its_caller_gets_an_answer(reach, mesh, tmp_path):
    reach("init", folder := tmp_path / "new agent")
    assert "would be lost" in reach("init", folder, status=1).err
    own_pytest = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'pytest'}"]
    tested = subprocess.run(own_pytest, cwd=folder, capture_output=True, text=True)
    assert "2 passed" in tested.stdout, tested.stdout

    with Program([REACH, "run", "agent.py"], tmp_path / "log", mesh.env, cwd=folder) as running:
        running.wait_for("word-counter serves count_words")
        answer = subprocess.check_output(
            [sys.executable, "caller.py", "b a b"], cwd=folder, env=os.environ | mesh.env, text=True
        )
    assert answer == "{'words': 3, 'top': ['b', 'a']}\n"
    until(lambda: not running.survivors())


@pytest.mark.parametrize("ending", ["", "agent.serve()\n"], ids=["defines", "serves itself"])
def test_a_reload_drops_no_task_and_a_broken_save_changes_nothing(mesh, tmp_path, ending):
    (code := tmp_path / "code").mkdir()
    (hold := tmp_path / "hold").touch()
    file, skill = code / "agent.py", name("reloaded")
    file.write_text(SLOW.format(skill=skill, version=1) + ending)
    command = [REACH, "run", file, "--reload"]
    with Stage(mesh) as stage, Program(command, tmp_path / "log", mesh.env) as running:

        def version():
            return stage.ended(stage.submit(skill=skill, by=stage.admin)).output_json

        running.wait_for("serves")
        held = stage.submit({"hold": str(hold)}, skill=skill, by=stage.admin)
        file.write_text("def broken(:\n")
        running.wait_for("the last version still serves")
        assert "SyntaxError" in running.output
        assert version() == "1"

        file.write_text(SLOW.format(skill=skill, version=2) + ending)
        until(lambda: version() == "2", 120)
        hold.unlink()
        assert stage.ended(held).output_json == "1"
        running.process.terminate()
        assert running.wait() == 0
    assert not running.survivors()


def test_a_file_without_an_agent_is_named(reach, tmp_path):
    assert "not a file" in reach("run", tmp_path / "missing.py", status=1).err
    (empty := tmp_path / "empty.py").touch()
    ran = subprocess.run([REACH, "run", empty], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (
        1,
        f"error: INVALID_ARGUMENT: {empty} defines no Agent with a skill\n",
    )
