"""The fault-injection run uses PostgreSQL. Only a lone executor on SQLite has an inbox."""

import random
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count, cycle

import pytest

from agent_reach_sdk import ReachError
from chaos.readings import crashes
from reach_executor.core import questions
from reach_executor.core.task import SUCCEEDED
from tests.support.stage import Stage, state
from tests.support.waiting import until

SERVICES = ("registry", "router", "executor", "audit")
CALLERS = 2
KILLS, MAX_KILLS = 3, 12  # Only those count that leave something in the inbox.
ODD = [2**53 + 1, -(10**30), 1e308, "华南 🌏 \0\u2028", None]
PATIENCE_S = 60


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh(services=SERVICES) as mesh:
        yield mesh


class Traffic:
    """Each kind of call is a method, which checks its result and returns its tasks."""

    KINDS = ("write", "stream", "nested", "question", "approval", "turn", "file", "cancel")

    def __init__(self, stage, connect, offer, directory):
        self.starts = []
        self.stage, self.directory, self.caller = stage, directory, connect(stage.mesh)

        def skill(handler, **fields):
            def noted(ctx, name):
                self.starts.append(ctx.task_id)
                return handler(ctx, name)

            return offer(connect(stage.mesh), noted, **fields)

        def stream(ctx, name):
            for letter in name:
                ctx.emit(letter)

        self.echo = skill(lambda ctx, name: [name, ODD])
        self.streams = skill(stream)
        self.parent = skill(lambda ctx, name: ctx.forward(self.echo, {"name": name}))
        self.asks = skill(lambda ctx, name: ctx.ask(name))
        self.guarded = skill(lambda ctx, name: name, require_permission=True)
        self.chat = skill(lambda ctx, name: [turn.payload["name"] for turn in ctx.history])
        self.returns_file = skill(lambda ctx, name: ctx.attach(ctx.files[name]).size)

    def call(self, skill, name, **options):
        """Twice with one key."""
        options |= {"idempotency_key": f"{skill} {name}", "sync_wait_ms": 0}
        first, second = (self.caller.invoke_skill(skill, {"name": name}, **options) for _ in "12")
        assert first.task_id == second.task_id
        return first

    def write(self, name):
        task = self.call(self.echo, name)
        assert task.wait_result(PATIENCE_S) == [name, ODD]
        return [task]

    def stream(self, name):
        task = self.call(self.streams, name)
        assert [event.text for event in task.events() if event.kind == "chunk"] == list(name)
        return [task.refresh()]

    def nested(self, name):
        task = self.call(self.parent, name)
        assert task.wait_result(PATIENCE_S) == [name, ODD]
        return [task]

    def question(self, name):
        task = self.call(self.asks, name)
        assert task.wait_question(PATIENCE_S).text == name
        assert task.reply(ODD).wait_result(PATIENCE_S) == ODD
        return [task]

    def approval(self, name):
        task = self.call(self.guarded, name)

        def is_approved():
            with suppress(ReachError):
                self.stage.admin.Decide(task_id=task.task_id, approve=True)
            return task.refresh().status != "waiting_approval"

        until(is_approved, PATIENCE_S)
        assert task.wait_result(PATIENCE_S) == name
        return [task]

    def turn(self, name):
        first = self.call(self.chat, name, session_id=name)
        assert first.wait_result(PATIENCE_S) == []
        second = self.call(self.chat, f"{name} again", session_id=name)
        assert second.wait_result(PATIENCE_S) == [name]
        return [first, second]

    def file(self, name):
        (path := self.directory / name).write_text(name, "utf-8")
        task = self.call(self.returns_file, name, files=[path])
        assert task.wait_result(PATIENCE_S) == len(name.encode())
        assert list(task.files) == [name]
        return [task]

    def cancel(self, name):
        task = self.call(self.guarded, name).cancel()
        assert task.status == "cancelled"
        return [task]


def query(mesh, statement):
    # Read-only, so that the next executor finds the log as the killed one left it.
    url = f"{(mesh.directory / 'executor.db').as_uri()}?mode=ro"
    with closing(sqlite3.connect(url, uri=True)) as store:
        return [value for (value,) in store.execute(statement)]


def test_a_lone_executor_that_is_killed_loses_and_repeats_nothing(mesh, connect, offer, tmp_path):
    with Stage(mesh) as stage:
        traffic, executor = Traffic(stage, connect, offer, tmp_path), mesh["executor"]
        handed_out, numbers, over, dice = [], count(), threading.Event(), random.Random(1)

        def keep_calling():
            for kind in cycle(traffic.KINDS):
                handed_out.extend(getattr(traffic, kind)(f"华{next(numbers)}"))
                if over.is_set() and kind == traffic.KINDS[-1]:
                    return

        def wait_for_calls(more):
            due = len(handed_out) + more
            until(lambda: len(handed_out) >= due or any(c.done() for c in callers), PATIENCE_S)

        with ThreadPoolExecutor(CALLERS) as pool:
            callers, with_inbox = [pool.submit(keep_calling) for _ in range(CALLERS)], 0
            try:
                for _ in range(MAX_KILLS):
                    if with_inbox == KILLS or any(caller.done() for caller in callers):
                        break
                    wait_for_calls(dice.randint(5, 20))
                    until(lambda: query(mesh, "SELECT id FROM inbox"))
                    executor.kill()
                    with_inbox += bool(query(mesh, "SELECT id FROM inbox"))
                    executor.start()
                    executor.wait_ready()
            finally:
                over.set()
            for caller in callers:
                caller.result()

        assert with_inbox
        until(lambda: not query(mesh, "SELECT id FROM inbox UNION SELECT id FROM audit_outbox"))
        for task in handed_out:
            assert state(stage.now(task)) == task.status
        below = query(mesh, "SELECT id FROM tasks WHERE root_id IS NOT NULL")
        assert len(below) == sum(t.skill in (traffic.parent, traffic.asks) for t in handed_out)
        stored = Counter([task.task_id for task in handed_out] + below)
        assert Counter(query(mesh, "SELECT id FROM tasks")) == stored
        records = [record for page in stage.admin.Export() for record in page.records]
        assert Counter(record.task_id for record in records if record.kind == "call") == stored
        ran = f"SELECT id FROM tasks WHERE state = {SUCCEEDED} AND skill <> '{questions.SKILL}'"
        assert Counter(traffic.starts) == Counter(query(mesh, ran))
        assert stage.admin.Verify().intact
        assert list(crashes(executor.log)) == []
