"""examples/support-desk, with each agent in a process of its own."""

import hashlib
import sys
from contextlib import ExitStack

import pytest

from agent_reach_sdk import Agent
from tests.cli.programs import ROOT, Program
from tests.support.waiting import until


@pytest.mark.usefixtures("as_admin")
def test_a_support_agent_that_dies_after_the_send_does_not_send_again(mesh, reach, tmp_path):
    with ExitStack() as stack:

        def start(script, *arguments):
            command = [sys.executable, ROOT / "examples/support-desk" / script, *arguments]
            log = tmp_path / f"{script}{arguments}.log"
            return stack.enter_context(Program(command, log, cwd=tmp_path))

        desk = {name: start("support_agent.py", name) for name in ("support-1", "support-2")}
        for program in (start("data_agent.py"), start("mail_agent.py"), *desk.values()):
            program.wait_for("is ready")
        token = mesh.token("customer", kind="human")
        customer = stack.enter_context(Agent("customer").connect(mesh.address, token=token))

        def say(text):
            return customer.invoke_skill("desk.chat", {"text": text}, session_id="visit")

        assert say("I am ada@example.com.").wait_result(60).startswith("Noted")
        task = say("Send me the report")
        question = task.wait_question(60)
        assert (question.text, question.asked_by) == ("Which quarter?", "data")
        task.reply("Q3")
        [approval] = until(lambda: task.refresh().approvals, 60)
        assert not (tmp_path / "outbox").exists()
        assert "sales-Q3.csv" in reach("get", "approvals").out
        reach("approve", approval.task_id)
        assert "copy" in task.wait_question(60).text

        desk.pop(task.agent_id).process.kill()
        until(lambda: task.refresh().agent_id in desk, 60)
        assert task.reply(True).wait_result(60) == (
            "The report has 50 MB. I have sent it to ada@example.com. Goodbye."
        )

    [message] = (tmp_path / "outbox").iterdir()
    assert (message / "to").read_text() == "ada@example.com"
    with (message / "sales-Q3.csv").open("rb") as sent:
        assert hashlib.file_digest(sent, "sha256").hexdigest() == task.files["sales-Q3.csv"].sha256
