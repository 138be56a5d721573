"""Chains and rollbacks through the death of their executor."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.chains.kit import Kit
from tests.support.stage import state
from tests.support.waiting import revive, until

SERVICES = ("registry", "router", "executor", "audit")


@pytest.fixture(params=["sqlite", "postgres"])
def own(request, new_mesh):
    on_postgres = request.param == "postgres"
    database = request.getfixturevalue("postgres").create_database() if on_postgres else None
    settings = {"REACH_MAX_OPEN_TASKS": "20"}
    with new_mesh(settings, database=database, services=SERVICES) as mesh, Kit(mesh) as kit:
        yield kit


def test_no_step_and_no_compensation_is_repeated_or_lost(own):
    kit, executor = own, own.mesh["executor"]
    skills = [{"name": kit.named("@do"), "compensate": kit.named("@undo")}]
    agent = kit.register(skills=[*skills, {"name": kit.named("@undo")}])
    link, kit.agent = kit.link(agent), None
    each = {"for_each": "input.ns", "inputs": {"n": "item"}, "max_parallel": 1}
    kit.chain({"skill": "@do", **each}, {"name": "last", "skill": "@do", "after": ["do"]})

    def restart():
        executor.kill()
        executor.start()
        executor.wait_ready()
        link = kit.link(agent)
        link.next("recalls")
        return link

    def payload(dispatch):
        return dispatch.skill.rpartition(".")[2], json.loads(dispatch.payload_json)

    task = kit.submit({"ns": [1, 2]}, skill=kit.named("@chain"))
    link.finish(link.next(), {"id": "a"})
    second = link.next()
    link = restart()
    link.finish(second, {"id": "b"})
    last = link.next()
    assert payload(last) == ("do", {})
    link.report(last, error={"reason": "BROKEN"})
    undo = link.next()
    assert payload(undo) == ("undo", {"n": 2, "id": "b"})
    link.finish(undo)
    undo = link.next()
    assert payload(undo) == ("undo", {"n": 1, "id": "a"})
    link = restart()
    link.finish(undo)
    ended = kit.ended(task)
    assert json.loads(ended.partial_json) == {"do": [{"id": "a"}, {"id": "b"}]}
    rollback = kit.admin.GetTask(task_id=ended.rollback_task_id, wait_ms=30_000).task
    assert (state(rollback), len(json.loads(rollback.output_json)["undone"])) == ("succeeded", 2)
    assert link.idle()

    # A caller may have four tasks here. Chains that take them all still get their steps.
    kit.chain(
        "@do",
        {"name": "last", "skill": "@do", "after": ["do"]},
        policy={"require_permission": True},
    )
    crowd = [kit.submit(skill=kit.named("@chain")) for _ in range(4)]
    for waiting in crowd:
        kit.admin.Decide(task_id=waiting.task_id, approve=True)
    for _ in range(8):
        link.finish(link.next())
    assert {state(kit.ended(each)) for each in crowd} == {"succeeded"}


@pytest.fixture(scope="module")
def pair(new_mesh, postgres):
    database = postgres.create_database()
    settings = {"REACH_MAX_OPEN_BYTES": "5000000"}
    with new_mesh(settings, database=database, services=SERVICES[:3]) as mesh:
        mesh.executors, mesh.url = [mesh["executor"], mesh.add_replica("executor")], database
        yield mesh


@pytest.fixture
def shared(pair):
    revive(pair.executors)
    with Kit(pair) as kit:
        undone = {"name": kit.named("@do"), "compensate": kit.named("@undo")}
        kit.provider, kit.agent = kit.register(skills=[undone, {"name": kit.named("@undo")}]), None
        yield kit


def expect(link, payload):
    dispatch = link.next()
    assert json.loads(dispatch.payload_json) == payload
    return dispatch


def test_a_live_peer_continues_a_chain_and_its_rollback(shared):
    kit, (first, second) = shared, shared.mesh.executors
    at_first, at_second = (kit.link(kit.provider, each) for each in (first, second))
    kit.chain({"skill": "@do", "for_each": "[1, 2, 3]", "inputs": {"n": "item"}, "max_parallel": 1})
    task = kit.submit(skill=kit.named("@chain"), by=kit.client("traveller", first.address))
    at_first.finish(at_first.next(), {"id": "a"})
    running = at_first.next()
    first.kill()
    assert at_second.next("recalls").task_id == running.task_id
    at_second.finish(running, {"id": "b"})
    last = expect(at_second, {"n": 3})
    at_second.report(last, error={"reason": "BROKEN"})
    undo = expect(at_second, {"n": 2, "id": "b"})

    first.start()
    first.wait_ready()
    at_first = kit.link(kit.provider, first)
    second.kill()
    assert at_first.next("recalls").task_id == undo.task_id
    at_first.finish(undo)
    at_first.finish(expect(at_first, {"n": 1, "id": "a"}))
    reader = kit.client("traveller", first.address)
    ended = reader.GetTask(task_id=task.task_id).task
    rollback = reader.GetTask(task_id=ended.rollback_task_id, wait_ms=30_000).task
    assert (ended.error.reason, state(rollback)) == ("BROKEN", "succeeded")
    assert at_first.idle()


def test_a_resend_that_times_out_in_a_slow_commit_undoes_nothing(shared):
    kit, executor = shared, shared.mesh.executors[0]
    link, caller = kit.link(kit.provider, executor), kit.client("resender", executor.address)
    call = {"skill": kit.named("@do"), "idempotency_key": "once", "by": caller}
    task = kit.submit(**call)
    link.finish(link.next())
    assert state(caller.GetTask(task_id=task.task_id, wait_ms=30_000).task) == "succeeded"
    with ThreadPoolExecutor() as threads, psycopg.connect(kit.mesh.url) as store:
        store.execute("LOCK TABLE tasks IN SHARE MODE")
        again = threads.submit(kit.submit, timeout_ms=1, **call)
        until(lambda: store.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        time.sleep(0.1)  # past its deadline
        store.commit()
        assert again.result().task_id == task.task_id
        kit.submit(**call | {"idempotency_key": "behind it in the journal"})
        skills = store.execute("SELECT skill FROM tasks WHERE caller = 'resender'").fetchall()
    assert skills == [(kit.named("@do"),)] * 2


def test_a_callers_chains_cannot_hold_more_than_its_share_of_memory(shared):
    kit, executor = shared, shared.mesh.executors[0]
    link, caller = kit.link(kit.provider, executor), kit.client("hoarder", executor.address)
    each = {"for_each": "input.ns", "inputs": {"text": "input.text"}, "max_parallel": 1}
    kit.chain({"skill": "@undo", **each})
    payload = {"ns": list(range(60)), "text": "x" * 10_000}  # 0.6 of the share, once mapped

    def start():
        return kit.submit(payload, skill=kit.named("@chain"), by=caller)

    first, running = start(), link.next()
    second = caller.GetTask(task_id=start().task_id, wait_ms=30_000).task
    assert second.error.reason == "OVERLOADED"
    link.report(running, error={"reason": "BROKEN"})
    assert caller.GetTask(task_id=first.task_id, wait_ms=30_000).task.error.reason == "BROKEN"
    resumed = caller.Submit(resume_task_id=second.task_id).task
    assert json.loads(link.next().payload_json) == {"text": payload["text"]}
    assert state(caller.GetTask(task_id=resumed.task_id).task) == "running"
