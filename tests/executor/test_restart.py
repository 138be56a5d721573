"""An executor that dies, is replaced or loses what it depends on."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentreach.wire.errors import ReachError
from tests.support.agents import http_endpoint
from tests.support.client import refused
from tests.support.stage import WRITE, Stage, name, state
from tests.support.waiting import until

SERVICES = ("registry", "router", "executor", "audit")


@pytest.fixture(scope="module")
def alone(new_mesh):
    limits = {"REACH_MAX_OPEN_TASKS": "50", "REACH_MAX_STALE_MS": "1000"}
    with new_mesh({**limits, "REACH_OFFLINE_GRACE_MS": "5000"}, services=SERVICES) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def replicated(new_mesh, postgres):
    with new_mesh(database=postgres.create_database(), services=SERVICES) as mesh:
        mesh.add_replica("executor").wait_ready()
        yield mesh


def revive(mesh):
    for process in [process for process in mesh.processes if not process.alive]:
        process.start()
    for process in mesh.processes:
        process.wait_ready()


@pytest.fixture
def stage(alone):
    with Stage(alone) as staged:
        staged.caller = staged.client(name("caller"), alone["executor"].address)
        yield staged
    revive(alone)


@pytest.fixture
def pair(replicated):
    with Stage(replicated) as staged:
        staged.executors = [p for p in replicated.processes if p.service == "executor"]
        subject = name("caller")
        staged.callers = [staged.client(subject, each.address) for each in staged.executors]
        staged.caller = staged.callers[0]
        yield staged
    revive(replicated)


def succeeds(call):
    def attempt():
        try:
            return call()
        except ReachError:
            return None

    return until(attempt)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_restarted_executor_resumes_running_queued_and_waiting_tasks(stage, end):
    stage.allow()
    stage.document("policy", effect="require_approval", condition="has(payload.big)")
    link = stage.attach(scope=WRITE, agent={"max_concurrency": 1})
    running, queued, parked = stage.submit(), stage.submit({"n": 2}), stage.submit({"big": 1})
    dispatch = link.next()
    link.report(dispatch, chunk="before")
    link.next("acks")

    getattr(stage.mesh["executor"], end)()
    revive(stage.mesh)
    back = stage.link(link.agent)
    assert back.next("recalls").task_id == running.task_id
    back.report(dispatch, sequence=1, chunk="before")
    back.report(dispatch, sequence=2, chunk="after")
    back.finish(dispatch, sequence=3)
    events = succeeds(lambda: stage.events(running))
    assert [event.chunk for event in events] == ["", "before", "after", ""]

    second = back.next()
    assert (second.task_id, second.payload_json) == (queued.task_id, '{"n": 2}')
    back.finish(second)
    stage.admin.Decide(task_id=parked.task_id, approve=True)
    assert back.next().task_id == parked.task_id


def test_a_conversation_and_an_open_question_outlive_the_executor(stage):
    stage.allow()
    link, question = stage.attach(), {"text": "Which quarter?"}
    first = stage.submit("one", session_id="s")
    link.finish(link.next(), "re: one")
    stage.ended(first)
    task = stage.submit("two", session_id="s")
    asked = link.agent.Submit(parent_token=link.next().dispatch_token, question=question).task

    stage.mesh["executor"].kill()
    revive(stage.mesh)
    waiting = succeeds(lambda: stage.caller.GetTask(task_id=task.task_id)).task
    assert (state(waiting), waiting.questions[0].text) == ("waiting_input", "Which quarter?")
    succeeds(lambda: stage.caller.Answer(task_id=task.task_id, answer_json='"Q2"'))

    other = stage.attach()
    stage.link(link.agent).hang_up()
    replay = other.next(timeout=60)
    assert [(t.payload_json, t.output_json) for t in replay.history] == [('"one"', '"re: one"')]
    again = other.agent.Submit(parent_token=replay.dispatch_token, question=question).task
    assert (again.task_id, again.output_json) == (asked.task_id, '"Q2"')
    other.finish(replay)


def test_an_endpoint_write_in_flight_at_a_crash_is_unknown_and_not_repeated(stage):
    calls, release = [], threading.Event()
    stage.allow()
    stage.endpoint(
        http_endpoint(lambda *_: calls.append(1) or (release.wait(60) and (200, "1"))), scope=WRITE
    )
    stage.callback(release.set)
    task = stage.submit()
    until(lambda: calls)
    stage.mesh["executor"].kill()
    revive(stage.mesh)
    assert succeeds(lambda: stage.ended(task)).error.reason == "OUTCOME_UNKNOWN"
    assert calls == [1]


def test_records_wait_in_the_outbox_through_an_audit_outage_and_a_crash(stage):
    stage.allow()
    link = stage.attach()
    stage.mesh["audit"].kill()
    task = stage.submit()
    link.finish(link.next())
    stage.ended(task)
    stage.mesh["executor"].kill()
    revive(stage.mesh)
    records = succeeds(lambda: stage.audited(task_id=task.task_id))
    assert [record.outcome for record in records] == ["succeeded"]


def test_on_a_stale_view_reads_go_on_and_writes_are_refused_in_time(stage):
    stage.allow()
    stage.allow(write := name("write"))
    stage.attach(skills=[{"name": stage.skill, "scope": 1}, {"name": write}])
    stage.submit(), stage.submit(skill=write)
    stage.mesh["router"].kill()
    stage.mesh["registry"].kill()

    def write_is_refused():
        try:
            stage.caller.CancelTask(task_id=stage.submit(skill=write).task_id)
        except ReachError as error:
            return error

    assert "out of date" in until(write_is_refused).message
    assert state(stage.submit()) == "running"


def test_a_caller_past_its_share_of_the_queue_is_refused_and_others_are_not(stage):
    stage.allow()
    stage.attach(agent={"max_concurrency": 1})
    tasks = [stage.submit() for _ in range(10)]
    with refused("OVERLOADED", "10 unfinished") as caught:
        stage.submit()
    assert caught.value.retry_after_ms
    tasks.append(stage.submit(by=stage.client(name("other"))))
    for task in tasks:
        stage.admin.CancelTask(task_id=task.task_id)
    assert state(stage.submit()) == "running"


def test_a_skill_whose_provider_stays_away_fails_after_the_grace(stage):
    stage.allow()
    stage.register()
    assert stage.ended(stage.submit()).error.reason == "NO_PROVIDER"


def test_any_replica_answers_for_a_task_and_takes_its_nested_calls(pair):
    pair.allow()
    pair.allow(inner := name("inner"))
    link = pair.attach(scope=WRITE)
    pair.attach(skills=[{"name": inner, "require_permission": True}])
    task, dispatch = pair.submit(), link.next()
    elsewhere = pair.client(link.agent.subject, pair.executors[1].address)
    child = pair.submit(by=elsewhere, skill=inner, parent_token=dispatch.dispatch_token)

    with ThreadPoolExecutor() as threads:
        watching = threads.submit(pair.callers[1].WatchTask, task_id=task.task_id)
        approver = pair.client("boss", pair.executors[1].address, kind="human", roles=["approver"])
        assert state(approver.Decide(task_id=child.task_id, approve=True).task) == "running"
        assert state(pair.callers[1].CancelTask(task_id=task.task_id).task) == "cancelled"
        watched = [event for page in watching.result() for event in page.events]
    assert watched == pair.events(task)
    assert state(elsewhere.GetTask(task_id=child.task_id).task) == "cancelled"


def test_keys_and_limits_hold_across_replicas(pair):
    slots, overruns, runs = threading.Semaphore(2), [], []

    def respond(headers, body):
        runs.append(body)
        if not slots.acquire(blocking=False):
            overruns.append(1)
        threading.Event().wait(0.01)
        slots.release()
        return 200, body

    pair.allow()
    pair.endpoint(http_endpoint(respond), max_concurrency=2, scope=WRITE)

    def submit(turn):
        return pair.submit(turn // 2, by=pair.callers[turn % 2], idempotency_key=str(turn // 2))

    with ThreadPoolExecutor(8) as threads:
        tasks = list(threads.map(submit, range(60)))
    assert [task.task_id for task in tasks[::2]] == [task.task_id for task in tasks[1::2]]
    assert [pair.ended(task).output_json for task in tasks[::2]] == [str(n) for n in range(30)]
    assert (len(runs), overruns) == (30, [])


@pytest.mark.parametrize("operation", ["", "/erase"])
def test_a_skill_that_forbids_parallel_runs_does_so_across_replicas(pair, operation):
    declared = {"allow_parallel": False, "allowed_callers": {"callers": ["*"]}}
    agent = pair.register(skills=[{"name": pair.skill + end, **declared} for end in ("", "/erase")])
    links = [pair.link(agent, executor) for executor in pair.executors]
    first = pair.submit(by=pair.callers[0])
    second = pair.submit(by=pair.callers[1], skill=pair.skill + operation)
    pair.reaches(second, "pending")
    assert links[1].idle()
    links[0].finish(links[0].next())
    assert links[1].next().task_id == second.task_id
    assert state(pair.now(first)) == "succeeded"


def test_a_frozen_executor_is_replaced_and_cannot_write_when_it_wakes(pair):
    pair.allow()
    agent = pair.register(scope=WRITE)
    old, new = (pair.link(agent, executor) for executor in pair.executors)
    task, dispatch = pair.submit(), old.next()
    frozen = pair.executors[0]
    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        old.finish(dispatch, "through the old owner")
        assert new.next("recalls").task_id == task.task_id
        new.finish(dispatch, "through the new owner")
        new.next("acks")
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    until(lambda: not frozen.alive)
    assert any("adopted its tasks" in event.get("message", "") for event in frozen.events())
    ended = pair.callers[1].GetTask(task_id=task.task_id).task
    assert (ended.output_json, ended.attempt) == ('"through the new owner"', 1)
    assert old.idle("acks")
    assert len(pair.audited(task_id=task.task_id, kind="call")) == 1
