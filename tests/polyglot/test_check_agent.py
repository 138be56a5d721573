"""`reach check-agent`. Its runs mostly wait, so each test makes several at once."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from agentreach.wire.credentials import Target
from reach_cli.conformance.checks import check
from reach_cli.conformance.subject import Plan
from reach_cli.connection import connect

ROOT = Path(__file__).parents[2]
CHECKS = [
    "registration",
    "call",
    "progress",
    "cancel",
    "deadline",
    "errors",
    "heartbeat",
    "shutdown",
]
PAYLOADS = {"payload": '{"to": 1}', "slow_payload": '{"to": 25}', "failing_payload": '{"to": 0}'}
# Each flaw's transport, and for each check that must fail, words of what it says.
FLAWS = {
    "none": ("http", {}),
    "registration": ("grpc", {"registration": "Register was refused: the endpoint is not valid"}),
    "heartbeat": ("grpc", {"heartbeat": "no Heartbeat renewed its lease"}),
    "lease": ("grpc", {"heartbeat": "did not call Register again after LEASE_LOST"}),
    "progress": ("grpc", {"progress": "sent no progress"}),
    "buffering": ("http", {"progress": "came only with the output"}),
    "cancel": ("attached", {"cancel": "went on reporting", "deadline": "went on reporting"}),
    "deadline": ("grpc", {"deadline": "gave up with over a quarter of timeout_ms left"}),
    "errors": ("grpc", {"errors": "send an error report"}),
    "shutdown": ("grpc", {"shutdown": "did not Deregister"}),
    "drain": ("grpc", {"shutdown": "the call that ran at SIGTERM did not succeed"}),
}
SDK_AGENT = """
import os, pathlib, sys
from agent_reach_sdk import Agent

pathlib.Path(sys.argv[1]).write_text(f"{os.getpid()} {dict(os.environ)}")
agent = Agent(agent_id="mailer")
agent.skill("send")(lambda: pathlib.Path(sys.argv[2]).touch())
agent.connect()
agent.register()
agent.serve()
"""


async def reach(*arguments, **env):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "reach_cli", "check-agent", *map(str, arguments)),
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
    )
    printed, _ = await process.communicate()
    return process.returncode, printed.decode()


@pytest.mark.timeout(900)  # The first use builds the examples.
async def test_each_example_passes_every_check(examples):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in PAYLOADS.items()]
    runs = (reach("--json", *flags, "--", *example["agent"]) for example in examples.values())
    for language, (status, printed) in zip(examples, await asyncio.gather(*runs), strict=True):
        results = {each["check"]: each["result"] for each in json.loads(printed)["checks"]}
        assert (status, results) == (0, dict.fromkeys(CHECKS, "passed")), (language, printed)


async def test_each_flaw_is_named_and_nothing_else(mesh, unique, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    async def findings(flaw):
        skill = unique(flaw)
        command = [sys.executable, "-m", "tests.polyglot.flawed", FLAWS[flaw][0], skill, flaw]
        # Only this flaw shows by the patience running out.
        plan = Plan(command, agent_id=skill, patience_s=1 if flaw == "lease" else 30, **PAYLOADS)
        (folder := tmp_path / flaw).mkdir()
        return [finding async for finding in check(plan, admin, folder)]

    async with connect(Target(mesh.address, None, lambda: mesh.admin_token)) as admin:
        reports = dict(zip(FLAWS, await asyncio.gather(*map(findings, FLAWS)), strict=True))
    for flaw, (_, expected) in FLAWS.items():
        assert [finding.check for finding in reports[flaw]] == CHECKS
        failed = {f.check: f.detail for f in reports[flaw] if f.result == "failed"}
        assert failed.keys() == expected.keys(), (flaw, reports[flaw])
        assert all(expected[name] in failed[name] for name in failed), (flaw, failed)
    assert {finding.result for finding in reports["none"]} == {"passed"}


async def test_it_gives_away_no_token_runs_no_write_unasked_and_says_what_it_left_out(tmp_path):
    seen, sent = tmp_path / "seen", tmp_path / "sent"
    mine = {"REACH_TOKEN": "my-own-secret", "REACH_TOKEN_FILE": "my-own-file"}
    (status, printed), (crashed, told) = await asyncio.gather(
        reach("--", sys.executable, "-c", SDK_AGENT, seen, sent, **mine),
        reach("--", sys.executable, "-c", "print('no \\x1b[2Jconfig'); exit(3)"),
    )
    assert status == 0, printed
    assert "mailer offers send, attached" in printed
    assert "name one with --skill" in printed
    assert "3 passed, 5 unchecked." in printed
    assert not sent.exists()
    pid, _, environment = seen.read_text().partition(" ")
    assert "my-own" not in environment
    assert not psutil.pid_exists(int(pid))

    assert crashed == 1
    assert "did not call Register" in told
    assert "no \\u001b[2Jconfig" in told
