"""Undoing and resuming."""

import json
import threading

import pytest

from agent_reach_sdk import ReachError
from tests.chains.kit import approval_of, finished, steps_of
from tests.support.client import refused
from tests.support.stage import name
from tests.support.waiting import until


@pytest.fixture
def broken(kit):
    """The skills that fail for now. `book`, `pay`, `mail` and `ship` are writes."""
    broken = {"ship"}

    def attempt(skill, output=None):
        if skill in broken:
            raise ReachError("BROKEN", f"{skill} is down")
        return output

    @kit.offer(compensate="@unbook")
    def book():
        return attempt("book", {"seat": kit.called.count("book"), "extra": 1})

    @kit.offer()
    def unbook(ctx, seat: int = 0):
        return attempt("unbook", ctx.context["compensates"])

    @kit.offer(compensate="@refund")
    def pay():
        return attempt("pay", {"id": "p1"})

    @kit.offer()
    def refund(**payload):
        return attempt("refund")

    @kit.offer()
    def mail():
        return attempt("mail", "mailed")

    @kit.offer()
    def ship():
        return attempt("ship", "shipped")

    return broken


def test_compensations_run_in_reverse_and_a_resume_repeats_only_what_was_undone(kit, broken):
    kit.sequence("@book", "@mail", "@pay", "@ship")
    task = kit.run()
    rollback = task.rollback()
    report = rollback.wait_result(30)
    assert (task.error.reason, task.outcome_unknown) == ("BROKEN", False)
    assert (steps_of(report, "undone"), steps_of(report, "kept")) == (["pay", "book"], ["mail"])
    assert kit.calls[4:] == [("refund", {"id": "p1"}), ("unbook", {"seat": 1})]
    assert rollback.trace_id == task.trace_id

    broken.clear()
    kit.calls.clear()
    resumed = task.resume()
    assert resumed.wait_result(30) == "shipped"
    assert task.resume().task_id == resumed.task_id
    assert kit.called == ["book", "pay", "ship"]
    with refused("NOT_RESUMABLE", "it succeeded"):
        resumed.resume()
    with refused("PERMISSION_DENIED", "only its caller"):
        kit.admin.Submit(resume_task_id=task.task_id)
    with refused("NOT_FOUND"):
        kit.client(name("stranger")).Submit(resume_task_id=task.task_id)


def test_a_failed_compensation_is_reported_and_stops_no_other(kit, broken):
    broken.add("refund")
    kit.sequence("@book", "@pay", "@ship")
    task = kit.run()
    rollback = finished(task.rollback())
    assert rollback.error.reason == "ROLLBACK_FAILED"
    assert "pay (BROKEN: refund is down)" in rollback.error.message
    assert steps_of(rollback.partial, "undone") == ["book"]

    # The payment stands, so it is not made again, and the next rollback still knows of it.
    broken.remove("refund")
    kit.calls.clear()
    again = finished(task.resume())
    assert steps_of(again.rollback().wait_result(30), "undone") == ["book", "pay"]
    assert kit.called == ["book", "ship", "unbook", "refund"]


def test_a_step_can_map_its_own_compensation(kit, broken):
    undo = {"skill": "@refund", "inputs": {"n": "output.seat + 1"}, "values": {"why": "撤销"}}
    kit.chain({"skill": "@book", "compensate": undo}, {"skill": "@ship", "after": ["book"]})
    kit.run().rollback().wait_result(30)
    assert kit.calls[2:] == [("refund", {"n": 2, "why": "撤销"})]


def test_nested_chains_are_undone_and_resumed_as_one(kit, broken):
    kit.sequence("@book", "@mail", name="@first")
    kit.sequence("@mail", "@pay", "@ship", name="@second")
    kit.sequence("@first", "@second")
    task = kit.run()
    report = task.rollback().wait_result(30)
    assert steps_of(report, "undone") == ["second/pay", "first/book"]
    broken.clear()
    kit.calls.clear()
    assert task.resume().wait_result(30) == "shipped"
    assert kit.called == ["book", "pay", "ship"]


def test_a_resumed_fan_out_repeats_only_the_items_that_failed(kit):
    @kit.offer()
    def send(to: str):
        if to == "b" and len(kit.calls) < 4:
            raise ReachError("BOUNCED", "b")
        return to

    step = {"skill": "@send", "for_each": "input.to", "inputs": {"to": "item"}, "max_parallel": 1}
    kit.chain(step)
    assert kit.run({"to": list("aabc")}).resume().wait_result(30) == list("aabc")
    assert [payload["to"] for _, payload in kit.calls] == list("aabbc")


@pytest.fixture
def held(kit, broken):
    """An agent, stepped by hand, with the write `held`."""
    return kit.attach(skills=[{"name": kit.named("@held"), "compensate": kit.named("@refund")}])


def test_a_running_write_finishes_before_a_failed_chain_ends(kit, held):
    kit.chain("@held", "@ship")
    task = kit.start()
    dispatch = held.next()
    until(lambda: kit.now(task).progress.message == "ship failed")
    held.finish(dispatch, {"id": "h"})
    assert (finished(task).outcome_unknown, task.partial) == (False, {"held": {"id": "h"}})
    task.rollback().wait_result(30)
    assert kit.calls[-1] == ("refund", {"id": "h"})


@pytest.mark.parametrize("proof", ["person", "late result"])
def test_an_unknown_write_is_compensated_only_once_it_has_stopped(kit, held, proof):
    kit.sequence("@book", "@held")
    task = kit.start()
    dispatch = held.next()
    assert task.cancel().outcome_unknown
    rollback = task.rollback()
    # Another agent's word counts for nothing.
    kit.attach().report(dispatch, stopped=True)
    assert dispatch.task_id in approval_of(rollback).reason
    assert kit.called == ["book"]
    with refused("NOT_RESUMABLE", "once its rollback"):
        kit.caller.Submit(resume_task_id=task.task_id)
    if proof == "person":
        kit.admin.Decide(task_id=rollback.task_id, approve=True)
    else:
        held.finish(dispatch, {"id": "late"})
    assert steps_of(rollback.wait_result(30), "undone") == ["held", "book"]
    assert kit.calls[1] == ("refund", {} if proof == "person" else {"id": "late"})


@pytest.mark.parametrize("late", [True, False])
def test_a_resume_repeats_an_unknown_write_only_if_it_stopped_without_a_result(kit, late):
    link = kit.attach(skills=[{"name": kit.named("@held")}])
    kit.agent = None
    kit.chain("@held")
    task = kit.start()
    dispatch = link.next()
    assert task.cancel().rollback() is None
    resumed = kit.submit(skill="", resume_task_id=task.task_id)
    until(lambda: kit.now(resumed).progress.message)
    assert link.idle()
    if late:
        link.finish(dispatch, "first")
    else:
        link.report(dispatch, stopped=True)
        link.finish(link.next(), "second")
    assert json.loads(kit.ended(resumed).output_json) == ("first" if late else "second")
    assert link.idle()


@pytest.mark.parametrize("skill", ["@hang", "@chain"])
def test_a_timeout_is_compensated_when_the_sdk_reports_that_the_handler_ended(kit, broken, skill):
    release = threading.Event()

    @kit.offer(compensate="@refund")
    def hang(ctx, order: int):
        release.wait(30)
        kit.calls.append(("stopping", {}))
        ctx.progress(1, "raises, since the attempt was cancelled")

    kit.chain({"skill": "@hang", "inputs": {"order": "input.order"}})
    task = kit.run({"order": 7}, skill=skill, timeout_ms=1500)
    assert (task.error.reason, task.outcome_unknown) == ("TIMEOUT", True)
    release.set()
    task.rollback().wait_result(30)
    assert kit.calls[1:] == [("stopping", {}), ("refund", {"order": 7})]


@pytest.fixture
def retried(kit):
    """`retried(skill)` gives a function that lets its second attempt overtake its first."""

    def offer(skill, **fields):
        declared = [{"name": kit.named(skill), "idempotent": True, "timeout_ms": 1_500, **fields}]
        links = [kit.attach(skills=declared) for _ in range(2)]

        def overtake():
            slow = until(lambda: next((link for link in links if not link.idle()), None))
            [quick] = (link for link in links if link is not slow)
            first = slow.next()
            quick.finish(quick.next(), {"id": "second"})
            return slow, first

        return overtake

    return offer


def waits_for(kit, task_id, attempt):
    """Whether the task comes to ask a person about that attempt, rather than end."""
    task = kit.user.get_task(task_id)
    until(lambda: task.refresh().approvals or task.status in ("succeeded", "failed"))
    return any(attempt.task_id in approval.reason for approval in task.approvals)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stop", [{"stopped": True}, {"output_json": '{"id": "first"}'}])
def test_a_write_that_succeeded_is_compensated_only_once_its_earlier_attempts_have_stopped(
    kit, broken, retried, nested, stop
):
    overtake = retried("@put")
    kit.chain("@put", name="@inner")
    step = {"skill": "@inner" if nested else "@put", "name": "put", "compensate": "@refund"}
    kit.chain(step, {"skill": "@ship", "after": ["put"]})
    task = kit.start()
    slow, first = overtake()
    rollback = finished(task).rollback()
    assert waits_for(kit, rollback.task_id, first)
    assert (task.outcome_unknown, kit.called) == (False, ["ship"])
    slow.report(first, **stop)
    assert steps_of(rollback.wait_result(30), "undone") == ["put"]
    assert kit.calls[1:] == [("refund", {"id": "second"})]


def test_a_resume_does_not_wait_for_earlier_attempts_of_a_step_that_stands(kit, broken, retried):
    overtake = retried("@put")
    kit.sequence("@put", "@ship")
    task = kit.start()
    overtake()
    finished(task)
    broken.clear()
    assert task.resume().wait_result(30) == "shipped"


def test_a_resume_waits_for_earlier_attempts_of_a_compensation(kit, broken, retried):
    overtake = retried("@erase")
    kit.chain({"skill": "@mail", "compensate": "@erase"}, {"skill": "@ship", "after": ["mail"]})
    task = kit.run()
    slow, first = overtake()
    task.rollback().wait_result(30)
    broken.clear()
    resumed = kit.submit(skill="", resume_task_id=task.task_id)
    assert waits_for(kit, resumed.task_id, first)
    assert kit.called == ["mail", "ship"]
    slow.report(first, stopped=True)
    assert kit.ended(resumed).output_json == '"shipped"'
    assert kit.called == ["mail", "ship"] * 2
