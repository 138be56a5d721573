"""Calls that wait for a person."""

import hashlib
import json
import time

import pytest

from tests.support.client import refused
from tests.support.stage import WRITE, name, state


@pytest.fixture
def approver(stage):
    return stage.client(name("approver"), kind="human", roles=["approver"])


def test_a_policy_needs_a_human_approver_who_is_not_the_caller(stage, approver):
    stage.allow()
    policy = stage.document("policy", effect="require_approval", condition="payload.amount > 100")
    link = stage.attach(scope=WRITE)
    assert state(stage.submit({"amount": 5})) == "running"
    link.next()
    caller = stage.client(name("caller"), kind="human", roles=["approver", "admin"])
    task = stage.submit({"amount": 500}, by=caller, reason="refund")
    assert state(task) == "waiting_approval"

    [waiting] = [a for a in approver.ListApprovals().approvals if a.task_id == task.task_id]
    assert (waiting.policy, waiting.payload_json) == (policy, '{"amount": 500}')
    assert waiting.payload_sha256 == hashlib.sha256(b'{"amount": 500}').hexdigest()
    assert not stage.caller.ListApprovals().approvals
    for unfit in (caller, stage.client("bot", roles=["approver", "admin"])):
        with refused("PERMISSION_DENIED"):
            unfit.Decide(task_id=task.task_id, approve=True)
    with refused("NOT_FOUND"):
        stage.client("passer-by", kind="human").Decide(task_id=task.task_id, approve=True)
    with refused("NOT_WAITING"):
        approver.Decide(task_id=task.task_id, approve=True, payload_sha256="0" * 64)
    assert link.idle()

    approver.Decide(task_id=task.task_id, approve=True, reason="checked")
    assert link.next().payload_json == '{"amount": 500}'
    requested, approved = stage.audited(2, task_id=task.task_id, kind="approval")
    assert (requested.outcome, approved.outcome) == ("requested", "approved")
    assert (approved.caller, approved.reason) == (approver.subject, "checked")


def test_rejection_expiry_and_cancel_end_a_waiting_task(stage, approver):
    stage.allow()
    stage.document("policy", effect="require_approval")
    link = stage.attach()
    rejected, cancelled = stage.submit(), stage.submit()
    approver.Decide(task_id=rejected.task_id, approve=False, reason="no")
    assert stage.ended(rejected).error.reason == "APPROVAL_REJECTED"
    assert state(stage.caller.CancelTask(task_id=cancelled.task_id).task) == "cancelled"
    with refused("NOT_WAITING"):
        approver.Decide(task_id=cancelled.task_id, approve=True)

    stage.document("policy", effect="require_approval", approval_timeout_ms=1_000)
    stage.admin.Preview(skill=stage.skill)
    expiring = stage.submit(by=stage.client(name("newcomer")))
    assert stage.ended(expiring).error.reason == "APPROVAL_EXPIRED"
    assert link.idle()


def test_a_nested_confirmation_shows_on_the_root_and_stops_its_clock(stage):
    stage.allow()
    stage.allow(send := name("send"))
    outer = stage.attach(scope=WRITE)
    inner = stage.attach(skills=[{"name": send, "require_permission": True}])
    person = stage.client(name("person"), kind="human")
    root = stage.submit(by=person, timeout_ms=3_000)
    started = time.monotonic()
    dispatch = outer.next()
    child = stage.submit(by=outer.agent, skill=send, parent_token=dispatch.dispatch_token)
    assert [a.task_id for a in stage.reaches(root, "waiting_approval").approvals] == [child.task_id]
    with refused("PERMISSION_DENIED", "only a person"):
        outer.agent.Decide(task_id=child.task_id, approve=True)

    past_deadline_ms = int(3_200 - (time.monotonic() - started) * 1000)
    waited = person.GetTask(task_id=root.task_id, wait_ms=max(past_deadline_ms, 0)).task
    assert state(waited) == "waiting_approval"
    person.Decide(task_id=root.task_id, approve=True)
    inner.finish(inner.next())
    outer.finish(dispatch)
    assert state(stage.ended(root)) == "succeeded"


def test_an_approval_is_announced_once_to_whoever_offers_the_notify_skill(stage):
    stage.allow()
    stage.attach(require_permission=True)
    pager = stage.attach(skills=[{"name": "approval.notify"}])
    stage.callback(stage.admin.DeleteDocument, kind="skill", name="approval.notify")
    stage.callback(pager.agent.Deregister, instance_id=pager.agent.instance_id)
    task = stage.submit(idempotency_key="k")
    assert stage.submit(idempotency_key="k").task_id == task.task_id
    notice = pager.next()
    assert json.loads(notice.payload_json)["task_id"] == task.task_id
    pager.finish(notice)
    pager.next("acks")
    assert pager.idle()
