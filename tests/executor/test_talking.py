"""Conversations and questions."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.agents import http_endpoint
from tests.support.client import refused
from tests.support.stage import READ, name, state

QUARTER = {"text": "Which quarter?", "schema_json": '{"enum": ["Q1", "Q2"]}'}


def turn(stage, links, said, **fields):
    """Runs one turn, and returns its agent and the history that the agent was given."""
    task = stage.submit(said, **{"session_id": "s", **fields})
    dispatch = links[task.agent_id].next()
    links[task.agent_id].finish(dispatch, f"re: {said}"[:20])
    stage.ended(task)
    history = [(json.loads(t.payload_json), json.loads(t.output_json)) for t in dispatch.history]
    return task.agent_id, history


def test_a_conversation_stays_with_its_agent_and_outlives_it(stage):
    stage.allow()
    links = {link.agent.subject: link for link in (stage.attach(), stage.attach())}
    first, history = turn(stage, links, "one")
    assert history == []
    assert turn(stage, links, "two") == (first, [("one", "re: one")])

    stage.submit("three", session_id="s")
    links[first].next()
    links.pop(first).hang_up()
    [other] = links.values()
    assert [t.payload_json for t in other.next().history] == ['"one"', '"two"']


def test_no_other_caller_skill_or_session_sees_the_turns(stage):
    stage.allow()
    stage.allow(second := name("second"))
    link = stage.attach(skills=[{"name": each, "scope": READ} for each in (stage.skill, second)])
    links = {link.agent.subject: link}
    turn(stage, links, "secret")
    for other in ({"by": stage.client(name("other"))}, {"skill": second}, {"session_id": "t"}):
        assert turn(stage, links, "hello", **other)[1] == []


def test_history_is_bounded(stage):
    stage.allow()
    link = stage.attach()
    links = {link.agent.subject: link}
    for letter in "abc":
        turn(stage, links, letter * 100_000)
    assert [said[0] for said, _ in turn(stage, links, "d")[1]] == ["b", "c"]


def test_an_http_endpoint_gets_the_turns_in_a_header(stage):
    stage.allow()
    stage.endpoint(http_endpoint(lambda headers, _: (200, headers["Reach-History"])))
    stage.submit("华", session_id="s", wait_ms=10_000)
    second = stage.ended(stage.submit("二", session_id="s"))
    assert json.loads(second.output_json) == [{"payload": "华", "output": []}]


def test_a_question_shows_on_the_task_frees_the_agent_and_is_asked_once(stage):
    stage.allow()
    first = stage.attach(agent={"max_concurrency": 1})
    with ThreadPoolExecutor() as threads:
        calling = threads.submit(stage.submit, wait_ms=10_000)
        asked = first.agent.Submit(parent_token=first.next().dispatch_token, question=QUARTER).task
        task = calling.result()
    assert state(task) == "waiting_input"
    assert [(q.text, q.asked_by) for q in task.questions] == [
        ("Which quarter?", first.agent.subject)
    ]
    other = stage.submit()
    assert state(other) == "running"
    stage.caller.CancelTask(task_id=other.task_id)

    with refused("INVALID_INPUT", "Q1"):
        stage.caller.Answer(task_id=task.task_id, answer_json='"Q5"')
    with refused("NOT_WAITING"):
        stage.admin.Decide(task_id=task.task_id, approve=True)
    assert state(stage.caller.Answer(task_id=task.task_id, answer_json='"Q2"').task) == "running"
    assert first.agent.GetTask(task_id=asked.task_id).task.output_json == '"Q2"'
    assert stage.caller.subject in stage.audited(task_id=asked.task_id)[0].detail

    second = stage.attach()
    first.hang_up()
    again = second.agent.Submit(parent_token=second.next().dispatch_token, question=QUARTER).task
    assert (again.task_id, again.output_json) == (asked.task_id, '"Q2"')


def test_a_question_that_nobody_answers_expires(stage):
    stage.allow()
    link = stage.attach()
    task = stage.submit()
    token = link.next().dispatch_token
    asked = link.agent.Submit(parent_token=token, question=QUARTER, timeout_ms=100).task
    assert stage.ended(asked).error.reason == "NO_ANSWER"
    assert state(stage.now(task)) == "running"
    with refused("INVALID_ARGUMENT", "parent_token"):
        stage.caller.Submit(question=QUARTER)
