"""Chains and rollbacks through the death of their executor."""

import json

import pytest

from tests.chains.kit import Kit
from tests.support.stage import state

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
