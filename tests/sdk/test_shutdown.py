"""How an agent's process ends."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent_reach_sdk import _serving
from tests.sdk.scripted import soon
from tests.support.waiting import until

PROVIDER = Path(__file__).with_name("provider.py")


@contextmanager
def provider(mesh, mode, name):
    with subprocess.Popen(
        [sys.executable, "-W", "error", PROVIDER, mode, name],
        env={**os.environ, "REACH_ADDRESS": mesh.address, "REACH_TOKEN": mesh.admin_token},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def draining(mesh, caller, mode, name):
    """A provider that got SIGTERM in the middle of a write."""
    with provider(mesh, mode, name) as process:
        assert process.stdout.readline() == "ready\n"
        task = caller.invoke_skill(name, sync_wait_ms=0)
        assert process.stdout.readline() == "working\n"
        process.terminate()
        until(lambda: any(each.left_out_because for each in caller.preview(name).candidates))
        yield process, task


@pytest.mark.parametrize("mode", ["serve", "async-serve"])
def test_sigterm_lets_a_running_write_finish_and_then_deregisters(mesh, caller, unique, mode):
    with draining(mesh, caller, mode, name := unique("draining")) as (process, task):
        assert process.communicate("finished", timeout=30) == ("", "")
    assert process.returncode == 0
    assert task.wait_result() == "finished"
    until(lambda: not caller.preview(name).candidates, timeout=20)


def test_a_second_signal_cuts_the_drain_short(mesh, caller, unique):
    with draining(mesh, caller, "serve", unique("hurried")) as (process, task):
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
        assert "leaves 1 tasks unfinished" in process.stderr.read()
    task.cancel()


@pytest.mark.parametrize("mode", ["exit", "async-exit"])
def test_a_process_that_ends_without_close_is_silent_and_deregisters(mesh, caller, unique, mode):
    with provider(mesh, mode, name := unique("leaving")) as process:
        assert process.communicate(timeout=30) == ("", "")
    assert process.returncode == 0
    # Well inside the 45 s that its lease would last.
    until(lambda: (seen := caller.preview(name)).skill == name and not seen.candidates, timeout=20)


async def test_close_is_bounded_when_nothing_is_reachable(scripted, monkeypatch):
    monkeypatch.setattr(_serving, "ACK_PATIENCE_S", 0.2)
    async with scripted.agent(lambda: "never acknowledged") as agent:
        stream = await soon(scripted.attachments.get())
        stream.send(dispatches=[{"task_id": "a", "attempt": 1, "skill": "work"}])
        await stream.next()
        await scripted.server.stop(None)
        await soon(agent.close(drain_timeout=3600))
