"""What happens when an agent is lost, slow or failing."""

import json
import time

import pytest

from agentreach.v1 import agent_pb2
from reach_executor.core.change import MAX_STARTED_ATTEMPTS
from reach_executor.core.fleet import FAILURES_TO_EJECT
from tests.support.stage import WRITE, name, state
from tests.support.waiting import until


def started_then_spare(stage, **skill):
    """A task that runs on one agent while a second one is idle."""
    first = stage.attach(**skill)
    task, dispatch = stage.submit(), first.next()
    return task, dispatch, first, stage.attach(**skill)


@pytest.mark.parametrize("skill", [{}, {"scope": WRITE, "idempotent": True}])
def test_a_repeatable_task_moves_on_from_its_checkpoint(stage, skill):
    stage.allow()
    task, dispatch, first, spare = started_then_spare(stage, **skill)
    first.report(dispatch, checkpoint_json='{"row": 40}')
    first.next("acks")
    first.hang_up()

    again = spare.next()
    assert (again.task_id, again.attempt, again.checkpoint_json) == (task.task_id, 2, '{"row": 40}')
    spare.finish(again, "ok")
    ended = stage.ended(task)
    assert (state(ended), ended.agent_id) == ("succeeded", spare.agent.subject)
    lost, call = stage.audited(2, task_id=task.task_id)
    assert (lost.outcome, lost.agent_id, call.attempt) == ("lost", first.agent.subject, 2)


def test_a_started_write_is_not_repeated_and_ends_unknown_after_one_lease(stage):
    stage.allow()
    first = stage.attach(scope=WRITE, agent={"heartbeat_interval_ms": 1_000})
    task = stage.submit()
    first.next()
    spare = stage.attach(scope=WRITE)
    lost_at = time.monotonic()
    first.hang_up()

    ended = stage.ended(task)
    assert (ended.error.reason, ended.outcome_unknown) == ("OUTCOME_UNKNOWN", True)
    assert time.monotonic() - lost_at > 2.9
    assert spare.idle()


def test_a_write_survives_its_agents_reconnect(stage):
    stage.allow()
    task, dispatch, first, spare = started_then_spare(stage, scope=WRITE)
    first.hang_up()
    back = stage.link(first.agent)
    assert back.next("recalls").task_id == task.task_id
    back.finish(dispatch, "sent")
    assert stage.ended(task).output_json == '"sent"'
    assert back.idle()
    assert spare.idle()


def test_a_write_that_never_arrived_is_sent_again(stage):
    stage.allow(fallback_action="return_error")
    first = stage.attach(scope=WRITE)
    task = stage.submit()
    first.hang_up()
    back = stage.link(first.agent)
    back.report(back.next("recalls"), refusal=agent_pb2.REFUSAL_NOT_RECEIVED)
    back.finish(back.next())
    assert (state(ended := stage.ended(task)), ended.attempt) == ("succeeded", 2)


def test_a_possible_write_never_moves_to_a_provider_that_is_not_idempotent(stage):
    stage.allow()
    first = stage.attach(scope=WRITE, idempotent=True)
    task = stage.submit(timeout_ms=3_000)
    first.next()
    careless = stage.attach(scope=WRITE)
    first.hang_up()
    assert stage.ended(task).outcome_unknown
    assert careless.idle()


def test_a_frozen_agent_loses_its_task_with_its_lease(stage):
    stage.allow()
    frozen = stage.attach(agent={"heartbeat_interval_ms": 1_000})
    task, dispatch = stage.submit(), frozen.next()
    spare = stage.attach()
    again = spare.next()
    frozen.finish(dispatch, "stale")
    stage.audited(task_id=task.task_id, kind="late_result")
    spare.finish(again, "fresh")
    assert stage.ended(task).output_json == '"fresh"'


def test_restarting_the_only_provider_fails_no_call(stage):
    stage.allow()
    old = stage.attach()
    old.agent.Deregister(instance_id=old.agent.instance_id)
    old.hang_up()
    until(lambda: not stage.admin.Preview(skill=stage.skill).candidates)
    task = stage.submit()
    new = stage.attach(old.agent.subject)
    new.finish(new.next())
    assert state(stage.ended(task)) == "succeeded"


def test_restarting_the_only_provider_of_a_pinned_version_fails_no_call(stage):
    stage.allow()
    old, twin, other = (stage.attach(version=each) for each in ("1.0.0", "2.0.0", "2.0.0"))
    for leaving in (old, twin):
        leaving.agent.Deregister(instance_id=leaving.agent.instance_id)
    until(lambda: len(stage.admin.Preview(skill=stage.skill).candidates) == 1)
    task = stage.submit(version="^1")
    new = stage.attach(old.agent.subject, version="1.0.0")
    new.finish(new.next())
    assert state(stage.ended(task)) == "succeeded"
    assert other.idle()


def test_return_error_does_not_try_another_agent(stage):
    stage.allow(fallback_action="return_error")
    task, _, first, spare = started_then_spare(stage)
    first.hang_up()
    assert stage.ended(task).error.reason == "AGENT_LOST"
    assert spare.idle()


def test_notify_scheduler_hands_the_failure_to_a_scheduler_that_comes_later(stage):
    stage.allow(fallback_action="notify_scheduler")
    task, _, first, spare = started_then_spare(stage)
    first.hang_up()
    assert stage.ended(task).error.reason == "AGENT_LOST"

    scheduler = stage.attach(skills=[{"name": "scheduler.notify"}])
    stage.callback(scheduler.agent.Deregister, instance_id=scheduler.agent.instance_id)
    notice = scheduler.next()
    scheduler.finish(notice)
    told = json.loads(notice.payload_json)
    assert (told["task_id"], told["reason"]) == (task.task_id, "AGENT_LOST")
    assert task.trace_id in notice.traceparent
    assert spare.idle()


def test_a_slow_attempt_moves_on_and_fails_when_nobody_is_left(stage):
    stage.allow(timeout_ms=1_500)
    links = [stage.attach(), stage.attach()]
    ended = stage.ended(stage.submit())
    assert (ended.error.reason, ended.attempt, ended.outcome_unknown) == ("TIMEOUT", 2, False)
    assert sorted(link.next("cancels").attempt for link in links) == [1, 2]


@pytest.mark.parametrize("limit", ["timeout_ms", "read_timeout_ms"])
def test_a_write_that_times_out_is_unknown_and_not_repeated(stage, limit):
    stage.allow()
    for _ in range(2):
        stage.attach(scope=WRITE, **{limit: 200})
    ended = stage.ended(stage.submit())
    assert (ended.error.reason, ended.attempt, ended.outcome_unknown) == ("TIMEOUT", 1, True)


def test_an_error_is_an_answer_unless_it_is_retryable(stage):
    stage.allow()
    task, dispatch, first, spare = started_then_spare(stage, scope=WRITE)
    first.report(dispatch, error={"message": "later", "retryable": True})
    spare.report(spare.next(), error={"reason": "NO_STOCK", "message": "none left"})
    ended = stage.ended(task)
    assert (ended.error.reason, ended.error.message, ended.attempt) == ("NO_STOCK", "none left", 2)
    assert not ended.outcome_unknown


def test_a_handler_can_say_that_its_outcome_is_unknown(stage):
    stage.allow()
    link = stage.attach(scope=WRITE)
    task = stage.submit()
    link.report(link.next(), error={"reason": "OUTCOME_UNKNOWN", "message": "the bank hung up"})
    assert stage.ended(task).outcome_unknown


def test_retries_are_bounded(stage):
    stage.allow()
    link = stage.attach()
    task = stage.submit()
    for _ in range(MAX_STARTED_ATTEMPTS):
        link.report(link.next(), error={"message": "later", "retryable": True})
    assert stage.ended(task).error.reason == "SKILL_ERROR"


def test_an_agent_that_keeps_failing_is_ejected_then_probed(stage):
    stage.allow()
    flaky = stage.attach(name("flaky"))
    for _ in range(FAILURES_TO_EJECT):
        task = stage.submit()
        flaky.report(flaky.next(), error={"message": "broken"})
        stage.ended(task)
    steady = stage.attach()

    def left_out():
        candidates = stage.admin.Preview(skill=stage.skill).candidates
        return {c.agent_id for c in candidates if "eject" in c.left_out_because}

    assert until(left_out) == {flaky.agent.subject}
    until(lambda: stage.submit().agent_id == flaky.agent.subject)
    assert not steady.idle()
    assert stage.submit().agent_id == steady.agent.subject  # One probe at a time.
    flaky.finish(flaky.next())
    until(lambda: not left_out())
