"""Calls that an agent makes while it serves one."""

import pytest

from agentreach.wire.limits import MAX_CALL_DEPTH
from tests.support.client import refused
from tests.support.stage import READ, WRITE, name, state


@pytest.fixture
def inner(stage):
    """An agent with a second skill."""
    stage.allow()
    stage.allow(skill := name("inner"))
    link = stage.attach(skills=[{"name": skill, "scope": WRITE}])
    link.skill = skill
    return link


def call_below(stage, link, dispatch, skill, payload=None, **fields):
    token = dispatch.dispatch_token
    return stage.submit(payload, by=link.agent, skill=skill, parent_token=token, **fields)


def test_a_child_runs_as_the_agent_and_inherits_trace_deadline_and_cancel(stage, inner):
    outer = stage.attach(scope=WRITE)
    root = stage.submit(timeout_ms=100_000)
    child = call_below(stage, outer, outer.next(), inner.skill, timeout_ms=900_000)
    dispatch = inner.next()
    assert (dispatch.caller, dispatch.origin) == (outer.agent.subject, stage.caller.subject)
    assert (child.trace_id, child.parent_task_id) == (root.trace_id, root.task_id)
    assert dispatch.timeout_ms <= 100_000

    stage.caller.CancelTask(task_id=root.task_id)
    assert state(stage.now(child)) == "cancelled"
    assert inner.next("cancels").task_id == child.task_id


@pytest.mark.parametrize(("scope", "context"), [(READ, "{}"), (READ, '{"mode": "read_only"}')])
def test_a_read_only_skill_cannot_write_through_another(stage, inner, scope, context):
    outer = stage.attach(scope=scope)
    stage.submit(context_json=context)
    with refused("POLICY_DENIED", "read_only"):
        call_below(stage, outer, outer.next(), inner.skill, context_json='{"mode": "write"}')


def test_a_replay_on_another_agent_gets_the_earlier_results(stage, inner):
    first = stage.attach(scope=WRITE, idempotent=True)
    stage.submit()
    dispatch = first.next()
    sent = call_below(stage, first, dispatch, inner.skill, {"to": "a", "n": 1})
    inner.finish(inner.next(), "receipt")
    stage.ended(sent)
    second = stage.attach(scope=WRITE, idempotent=True)
    first.hang_up()

    replay = second.next()
    again = call_below(stage, second, replay, inner.skill, {"n": 1, "to": "a"})
    assert (again.task_id, again.output_json) == (sent.task_id, '"receipt"')
    assert inner.idle()
    repeat = call_below(stage, second, replay, inner.skill, {"to": "a", "n": 1}, occurrence=1)
    assert inner.next().task_id == repeat.task_id != sent.task_id
    with refused("STALE_ATTEMPT"):
        call_below(stage, first, dispatch, inner.skill, {"to": "b"})


def test_a_dispatch_token_is_useless_to_anyone_else(stage, inner):
    outer = stage.attach(scope=WRITE)
    stage.submit()
    with refused("PERMISSION_DENIED", "another agent"):
        stage.submit(skill=inner.skill, parent_token=outer.next().dispatch_token)


def test_agents_with_one_slot_call_each_other_down_to_the_depth_limit(stage):
    stage.allow()
    links = [stage.attach(agent={"max_concurrency": 1}) for _ in range(2)]
    by_id = {link.agent.subject: link for link in links}
    task = stage.submit()
    for _ in range(MAX_CALL_DEPTH):
        link = by_id[task.agent_id]
        task = call_below(stage, link, link.next(), stage.skill)
        assert state(task) == "running"
        assert task.agent_id != link.agent.subject
    with refused("TOO_DEEP"):
        call_below(stage, link := by_id[task.agent_id], link.next(), stage.skill)
