"""Calling, previewing and deciding, against a real mesh."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.cli.programs import REACH, ROOT, Program
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("as_admin")

HOSTILE = "[bold]x[/bold]\x1b[2J\x9b1m\r\x07"


def allow(reach, caller, skill, condition="true"):
    route = {"name": caller, "source": caller, "target_skill": skill, "condition": condition}
    reach("apply", "-f", "-", stdin=json.dumps({"route": route}).encode())


def test_numbers_and_text_come_back_unchanged_from_every_source(reach, provider, tmp_path):
    payload = {"big": 2**53 + 1, "huge": 10**30, "text": "周报 🚀"}
    text = json.dumps(payload, ensure_ascii=False, indent=1)
    saved = text.replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "payload.json").write_bytes(saved)
    for source in (text, f"@{tmp_path}/payload.json", "-"):
        result = reach("call", f"{provider}.echo", "--payload", source, stdin=saved)
        assert result.json == payload
        assert f"attempt 1 on {provider}" in result.err


def test_a_refused_call_is_explained_and_then_allowed_by_a_route(reach, provider, unique):
    caller, skill = unique("caller"), f"{provider}.echo"
    assert "UNKNOWN_SKILL" in reach("call", skill, "--as", caller, status=1).err
    truth = reach("preview", skill, "--as", caller, "--json").json
    assert (truth["reason"], truth["skill"], truth["candidates"]) == ("UNKNOWN_SKILL", skill, [])
    assert [agent["agent_id"] for agent in truth["left_out"]] == [provider]
    assert skill not in reach("get", "skills", "--as", caller).out

    allow(reach, caller, skill, "context.level > 2")
    refused = reach("preview", skill, "--as", caller, "--context", "level:=1").out
    assert refused.split()[:2] == ["decision", "refused"]
    assert f"route/{caller}" in refused
    allowed = reach("preview", skill, "--as", caller, "--context", "level:=3", "--json").json
    assert (allowed["allowed"], allowed["rule"], allowed["match"]) == (True, caller, "exact")
    assert [agent["agent_id"] for agent in allowed["candidates"]] == [provider]
    assert reach("call", skill, "--as", caller, "--context", "level:=3").json == {}
    assert skill in [s["name"] for s in reach("get", "skills", "--as", caller, "--json").json]
    [task] = reach("get", "tasks", "--caller", caller, "--json").json
    assert (task["state"], task["skill"]) == ("succeeded", skill)


def test_only_an_admin_acts_as_another(reach, provider, mesh, monkeypatch):
    monkeypatch.setenv("REACH_TOKEN", mesh.token("owner", roles=[f"owner:{provider}.*"]))
    for command in ("call", "preview"):
        refusal = reach(command, f"{provider}.echo", "--as", "other", status=1).err
        assert "PERMISSION_DENIED" in refusal


def test_an_agents_text_cannot_steer_the_terminal(reach, provider):
    payload = json.dumps({"text": HOSTILE})
    failed = reach("call", f"{provider}.shout", "--payload", payload, status=1)
    assert failed.out == ""
    assert failed.err.count("[bold]x[/bold]") == 3  # the progress, the chunk and the error
    assert "error: SHOUTED" in failed.err
    echoed = reach("call", f"{provider}.echo", "--payload", payload)
    assert echoed.json == {"text": HOSTILE}
    skills = reach("get", "skills").out
    assert "[red]x[/red]" in skills
    assert not set(failed.err + echoed.out + skills) & set("\x1b\x9b\r\x07")


def test_a_key_names_one_task_which_can_be_watched_shown_and_audited(reach, provider, unique):
    call = ("call", f"{provider}.echo", "--payload", '{"n": 9007199254740993}', "--no-wait")
    call += ("--key", unique("key"), "--reason", "month end")
    task_id = reach(*call).out.strip()
    assert reach(*call, "--json").json["task_id"] == task_id

    watched = reach("task", "watch", task_id, "--json")
    assert watched.out == '{"n": 9007199254740993}\n'
    assert json.loads(watched.err.splitlines()[-1])["state"]["state"] == "succeeded"
    assert reach("task", "get", task_id, "--json").json["output"] == {"n": 2**53 + 1}
    assert "succeeded" in reach("task", "get", task_id).out

    query = ("audit", "list", "--task", task_id, "--kind", "call", "--since", "1h")
    [record] = until(lambda: reach(*query, "--json").json)
    assert (record["input"], record["reason"]) == ({"n": 2**53 + 1}, "month end")
    assert provider in reach(*query).out
    assert reach(*query, "--until", "30m", "--json").json == []


def test_a_version_or_timeout_that_cannot_be_met_fails_the_call(reach, provider):
    assert "TIMEOUT" in reach("call", f"{provider}.linger", "--timeout", "300ms", status=1).err
    echo = ("preview", f"{provider}.echo", "--json", "--version")
    assert reach(*echo, "^1.2").json["candidates"]
    assert not reach(*echo, "^2").json["candidates"]


def test_ctrl_c_cancels_a_call_but_not_a_watched_task(reach, provider, tmp_path):
    def interrupt(*arguments):
        with Program([REACH, *arguments], tmp_path / "log") as program:
            program.wait_for("lingering")
            program.process.send_signal(signal.SIGINT)
            assert program.wait() == 130
            assert "Traceback" not in program.output
            return program.output

    called = interrupt("call", f"{provider}.linger").split()[1]
    assert reach("task", "get", called, "--json").json["state"] == "cancelled"

    watched = reach("call", f"{provider}.linger", "--no-wait").out.strip()
    interrupt("task", "watch", watched)
    assert reach("task", "get", watched, "--json").json["state"] == "running"
    assert reach("task", "cancel", watched, "--json").json["state"] == "cancelled"
    assert "CANCELLED" in reach("task", "watch", watched, status=1).err


def test_a_person_sees_what_waits_and_decides_it(reach, provider):
    call = ("call", f"{provider}.wire_money", "--no-wait", "--payload")
    wanted, unwanted = (reach(*call, f'{{"amount": {n}}}').out.strip() for n in (5, 5000))
    assert '{"amount": 5000}' in reach("get", "approvals").out
    waiting = {item["task_id"]: item for item in reach("get", "approvals", "--json").json}

    reach("approve", unwanted, "--sha256", waiting[wanted]["payload_sha256"], status=1)
    reach("approve", wanted, "--sha256", waiting[wanted]["payload_sha256"])
    reach("reject", unwanted, "--reason", "too much")
    assert reach("task", "watch", wanted).json == {"sent": 5}
    rejected = reach("task", "watch", unwanted, status=1).err
    assert f"reach approve {unwanted}" in rejected
    assert "APPROVAL_REJECTED" in rejected


def test_a_call_rides_out_a_restart_of_the_executor_and_the_registry(
    reach, new_mesh, monkeypatch, tmp_path
):
    with new_mesh(services=("registry", "router", "executor")) as mesh, ExitStack() as stack:
        for name, value in mesh.env.items():
            monkeypatch.setenv(name, value)
        agent = [sys.executable, ROOT / "tests/cli/provider.py", "p"]
        stack.enter_context(Program(agent, tmp_path / "agent")).wait_for("registered")
        call = stack.enter_context(Program([REACH, "call", "p.linger"], tmp_path / "call"))
        call.wait_for("lingering")
        for service in ("executor", "registry"):
            mesh[service].kill()
            mesh[service].start()
        until(lambda: reach("task", "cancel", call.output.split()[1], status=None).status == 0, 90)
        assert call.wait() == 1
        assert "error: CANCELLED" in call.output
        assert call.output.count("attempt 1 on p") == 1


def test_an_unknown_task_is_not_found(reach):
    for command in ("get", "watch", "cancel"):
        assert "NOT_FOUND" in reach("task", command, "absent", status=1).err


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(provider, form):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as closed:
        done = subprocess.run(
            [REACH, "get", "skills", *form], stdout=closed, stderr=subprocess.PIPE
        )
    assert done.stderr == b""
