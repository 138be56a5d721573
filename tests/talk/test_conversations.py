"""Conversations and questions through the SDK."""

import asyncio
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest

from agent_reach_sdk import ReachError
from tests.support.client import refused


@dataclass
class Delivery:
    day: date
    boxes: int


def test_a_handler_gets_its_own_callers_earlier_turns(offer, caller, new_agent):
    def chat(ctx, text: str):
        return [ctx.session_id, [turn.payload["text"] for turn in ctx.history], len(ctx.history)]

    skill = offer(chat)

    def say(who, text, **options):
        return who.invoke_skill(skill, {"text": text}, **options).wait_result()

    assert say(caller, "one", session_id="s") == ["s", [], 0]
    assert say(caller, "two", session_id="s") == ["s", ["one"], 1]
    assert say(new_agent(), "three", session_id="s") == ["s", [], 0]
    assert say(caller, "four") == [None, [], 0]
    with refused("INVALID_ARGUMENT", "session_id"):
        say(caller, "five", session_id="")


def test_a_session_id_that_is_passed_on_keeps_callers_apart(offer, caller, new_agent):
    inner = offer(lambda ctx, text: [turn.payload["text"] for turn in ctx.history])
    outer = offer(lambda ctx, text: ctx.forward(inner, {"text": text}, session_id=ctx.session_id))

    def say(who, text):
        return who.invoke_skill(outer, {"text": text}, session_id="1").wait_result()

    assert say(caller, "secret") == []
    assert say(new_agent(), "hello") == []
    assert say(caller, "again") == ["secret"]


def test_an_answer_is_checked_and_arrives_as_the_type_asked_for(offer, caller):
    def plan(ctx):
        delivery = ctx.ask("When?", schema=Delivery)
        return [delivery.day.strftime("%A"), ctx.ask("Sure?", schema={"type": "boolean"})]

    task = caller.invoke_skill(offer(plan))
    question = task.wait_question()
    assert (task.status, task.questions) == ("waiting_input", (question,))
    assert (question.text, question.schema["required"]) == ("When?", ["day", "boxes"])
    with refused("INVALID_INPUT", "boxes"):
        task.reply({"day": "2027-01-04"})
    task.reply({"day": "soon", "boxes": 2})
    question = task.wait_question()
    assert question.text.startswith("When? (day: Input should be a valid date")
    for _ in range(2):  # A resend is harmless.
        task.reply(Delivery(date(2027, 1, 4), 2), question)
    assert task.wait_question().text == "Sure?"
    with refused("NOT_WAITING"):
        task.reply(False, question)
    assert task.reply(True).wait_result() == ["Monday", True]
    assert task.wait_question() is None


def test_a_replay_gets_each_earlier_answer_and_nobody_is_asked_twice(offer, caller):
    def handler(ctx):
        answers = [ctx.ask("Next?"), ctx.ask("Next?")]
        if ctx.attempt == 1:
            raise ReachError("FLAKY", "again", retryable=True)
        return answers

    task, answers = caller.invoke_skill(offer(handler), sync_wait_ms=0), ["b", "a"]
    for event in task.events():
        if event.kind == "state" and event.questions:
            task.reply(answers.pop())
    assert (task.wait_result(), task.attempt) == (["a", "b"], 2)


async def test_questions_from_below_show_on_the_root_and_are_told_apart(new_async_agent, unique):
    child, parent, caller = [await new_async_agent() for _ in range(3)]
    open_to_all = {"scope": "read_only", "allowed_callers": ["*"]}

    @child.skill(below := unique("below"), **open_to_all)
    async def ask_both(ctx):
        return await asyncio.gather(ctx.ask("x", schema=int), ctx.ask("y", schema=Literal[1, 2]))

    @parent.skill(above := unique("above"), **open_to_all)
    async def delegate(ctx):
        return await ctx.forward(below)

    await asyncio.gather(child.register(), parent.register())
    task = await caller.invoke_skill(above)
    async for event in task.events():
        if event.kind == "state" and len(event.questions) == 2:
            break
    with refused("INVALID_ARGUMENT", "several"):
        await task.reply(1)
    for question in event.questions:
        assert question.asked_by == child.agent_id
        await task.reply({"x": 7, "y": 2}[question.text], question)
    assert await task.wait_result() == [7, 2]


def test_a_handler_can_go_on_without_an_answer(offer, caller):
    def handler(ctx):
        with refused("INVALID_ARGUMENT", "is text"):
            ctx.ask(5)
        with refused("TOO_LARGE", "question"):
            ctx.ask("?" * 20_000)
        with refused("NO_ANSWER"):
            ctx.ask("Anyone?", timeout_ms=50)
        return "went on"

    assert caller.invoke_skill(offer(handler)).wait_result() == "went on"


def test_ten_tasks_that_wait_for_a_person_block_no_other_work(offer, caller):
    skill = offer(lambda ctx, ask: ctx.ask("Well?") if ask else "done", max_concurrency=1)
    waiting = [caller.invoke_skill(skill, {"ask": True}, sync_wait_ms=0) for _ in range(10)]
    assert all(task.wait_question(30) for task in waiting)
    assert caller.invoke_skill(skill, {"ask": False}).wait_result(30) == "done"
    with pytest.raises(TimeoutError):
        waiting[0].wait_result(0)
    assert [task.reply(n).wait_result(30) for n, task in enumerate(waiting)] == list(range(10))


def test_two_agents_with_one_slot_each_that_call_each_other_do_not_deadlock(offer, caller):
    def bounce(ctx, there: str, back: str, left: int):
        onward = {"there": back, "back": there, "left": left - 1}
        return 1 + ctx.forward(there, onward) if left else 0

    ping, pong = offer(bounce, max_concurrency=1), offer(bounce, max_concurrency=1)
    tasks = [
        caller.invoke_skill(first, {"there": second, "back": first, "left": 4}, sync_wait_ms=0)
        for first, second in [(ping, pong), (pong, ping)] * 2
    ]
    assert [task.wait_result(30) for task in tasks] == [4] * 4
