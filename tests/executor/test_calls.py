"""One call, from submission to its audit record."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentreach.v1 import agent_pb2, executor_pb2
from agentreach.wire import limits
from tests.support.client import refused
from tests.support.stage import WRITE, name, state
from tests.support.waiting import until

AWKWARD = '{"n": 9007199254740993, "exact": 1.10, "text": "华南 🌧️ \\u0000"}'


def test_a_call_reaches_the_agent_unchanged_and_is_audited(stage):
    route = stage.allow()
    link = stage.attach()
    task = stage.submit(payload_json=AWKWARD, context_json='{"team": "a"}', reason="weekly")
    dispatch = link.next()
    assert (dispatch.payload_json, dispatch.context_json) == (AWKWARD, '{"team": "a"}')
    assert (dispatch.task_id, dispatch.caller) == (task.task_id, stage.caller.subject)

    link.report(dispatch, output_json=AWKWARD)
    assert stage.ended(task).output_json == AWKWARD
    assert link.next("acks").sequence == 1
    [record] = stage.audited(task_id=task.task_id)
    assert (record.kind, record.outcome, record.rule) == ("call", "succeeded", route)
    assert (record.caller, record.agent_id) == (stage.caller.subject, link.agent.subject)
    assert (record.input_json, record.output_json, record.reason) == (AWKWARD, AWKWARD, "weekly")
    assert record.trace_id == task.trace_id
    assert record.duration_ms > 0


def test_a_call_joins_the_callers_trace(stage):
    stage.allow()
    link = stage.attach()
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    assert stage.submit(traceparent=f"00-{trace}-00f067aa0ba902b7-01").trace_id == trace
    assert link.next().traceparent.startswith(f"00-{trace}-")


def test_a_refusal_starts_nothing_and_is_audited(stage):
    link = stage.attach(scope=WRITE)
    with refused("UNKNOWN_SKILL", "route"):
        stage.submit()
    stage.document("route")
    with refused("POLICY_DENIED", "policy"):
        stage.submit()
    stage.allow()
    with refused("POLICY_DENIED", "read_only"):
        stage.submit(context_json='{"mode": "read_only"}', by=stage.admin)
    records = stage.audited(3, skill=stage.skill, kind="refusal")
    assert [r.error_reason for r in records] == ["UNKNOWN_SKILL", "POLICY_DENIED", "POLICY_DENIED"]
    assert link.idle()
    assert not stage.admin.ListTasks(skill=stage.skill).tasks


def test_events_resume_from_any_sequence_and_a_resent_report_counts_once(stage):
    stage.allow()
    link = stage.attach()
    task, dispatch = stage.submit(), link.next()
    link.report(dispatch, progress={"fraction": 0.5, "message": "half"})
    for number in range(200):
        link.report(dispatch, chunk=f"{number} " * 20)
    link.report(dispatch, sequence=7, chunk="again")
    link.finish(dispatch, "done")

    events = stage.events(task)
    assert [event.sequence for event in events] == list(range(1, 204))
    assert events[0].attempt.agent_id == link.agent.subject
    assert events[1].progress.message == "half"
    assert [event.chunk for event in events[2:-1]] == [f"{n} " * 20 for n in range(200)]
    assert events[-1].state.output_json == '"done"'
    for after in (1, 100, 202, 203):
        assert stage.events(task, after) == events[after:]
    with refused("INVALID_ARGUMENT", "203 events"):
        stage.events(task, 204)


def test_one_key_gives_one_task_even_in_a_race(stage):
    stage.allow()
    link = stage.attach()
    with ThreadPoolExecutor(8) as threads:
        racing = threads.map(
            lambda _: stage.submit({"a": 1, "b": 2}, idempotency_key="k"), range(16)
        )
        [task_id] = {task.task_id for task in racing}
    link.finish(link.next(), 3)
    link.agent.Deregister(instance_id=link.agent.instance_id)
    stage.document("route", effect="deny", priority=9)

    again = stage.submit({"b": 2, "a": 1}, idempotency_key="k", wait_ms=10_000)
    assert (again.task_id, again.output_json) == (task_id, "3")
    assert link.idle()
    with refused("IDEMPOTENCY_CONFLICT", "another payload"):
        stage.submit({"a": True, "b": 2}, idempotency_key="k")


def test_keys_belong_to_their_caller(stage):
    stage.allow()
    stage.attach()
    other = stage.client(name("other"))
    first, second = (stage.submit(idempotency_key="k", by=by) for by in (stage.caller, other))
    assert first.task_id != second.task_id


def test_cancel_ends_running_and_queued_tasks_and_a_late_result_is_only_audited(stage):
    stage.allow()
    link = stage.attach(scope=WRITE, agent={"max_concurrency": 1})
    running, queued = stage.submit(), stage.submit()
    dispatch = link.next()

    never_ran = stage.caller.CancelTask(task_id=queued.task_id).task
    assert (state(never_ran), never_ran.outcome_unknown) == ("cancelled", False)
    stopped = stage.caller.CancelTask(task_id=running.task_id, reason="enough").task
    assert (state(stopped), stopped.outcome_unknown) == ("cancelled", True)
    assert "enough" in stopped.error.message
    assert link.next("cancels").task_id == running.task_id

    link.finish(dispatch, "too late")
    [late] = stage.audited(task_id=running.task_id, kind="late_result")
    assert late.output_json == '"too late"'
    assert stage.caller.CancelTask(task_id=running.task_id).task == stopped


def test_tasks_go_to_the_least_loaded_agent_within_its_limit(stage):
    stage.allow()
    links = [stage.attach(agent={"max_concurrency": 2}) for _ in range(2)]
    tasks = [stage.submit() for _ in range(5)]
    agents = [task.agent_id for task in tasks]
    assert set(agents[:2]) == set(agents[2:4]) == {link.agent.subject for link in links}
    assert state(tasks[4]) == "pending"

    links[1].finish(links[1].next())
    assert stage.reaches(tasks[4], "running").agent_id == links[1].agent.subject


def test_a_busy_refusal_waits_until_the_agent_has_room(stage):
    stage.allow(fallback_action="return_error")
    link = stage.attach(scope=WRITE)
    task = stage.submit()
    link.report(link.next(), refusal=agent_pb2.REFUSAL_BUSY)
    stage.reaches(task, "pending")
    assert link.idle()
    link.send(has_room=True)
    link.finish(link.next())
    assert state(stage.ended(task)) == "succeeded"


def test_a_flood_from_one_caller_does_not_starve_another(stage):
    stage.allow()
    link = stage.attach(agent={"max_concurrency": 1})
    for _ in range(20):
        stage.submit()
    modest = stage.client(name("modest"))
    stage.submit(by=modest)
    served = []
    for _ in range(3):
        served.append((dispatch := link.next()).caller)
        link.finish(dispatch)
    assert modest.subject in served


def test_a_skill_that_forbids_parallel_runs_has_one_task_at_a_time(stage):
    stage.allow()
    links = {
        link.agent.subject: link for link in [stage.attach(allow_parallel=False) for _ in "ab"]
    }
    first, second = stage.submit(), stage.submit()
    assert (state(first), state(second)) == ("running", "pending")
    links[first.agent_id].finish(links[first.agent_id].next())
    stage.reaches(second, "running")


def test_a_rate_limit_refuses_with_a_retry_after(stage):
    stage.allow()
    stage.attach(rate_limit=0.01)
    first = stage.submit(idempotency_key="first")
    with refused("RATE_LIMITED") as caught:
        stage.submit()
    assert 30_000 < caught.value.retry_after_ms <= 100_000
    assert stage.submit(idempotency_key="first").task_id == first.task_id


def operations(stage, *declared):
    """The skill, two of its operations and a neighbour. Returns their provider and names."""
    names = [stage.skill + end for end in ("", "/erase", "/list", "_too")]
    skills = [
        {"name": each, "allowed_callers": {"callers": ["*"]}, **own}
        for each, own in zip(names, declared, strict=True)
    ]
    return stage.attach(skills=skills), names


def test_the_operations_of_a_skill_that_forbids_parallel_runs_take_turns(stage):
    alone = {"allow_parallel": False}
    link, names = operations(stage, alone, alone, {"allow_parallel": True}, alone)
    tasks = [stage.submit(skill=each) for each in names]
    assert list(map(state, tasks)) == ["running", "pending", "running", "running"]
    link.finish(link.next())
    stage.reaches(tasks[1], "running")
    assert state(stage.submit()) == "pending"


def test_operations_share_their_skills_rate_limit_unless_they_have_another(stage):
    slow = {"rate_limit": 0.01}
    _, (_, erase, own, neighbour) = operations(stage, slow, slow, {"rate_limit": 0.02}, slow)
    for each in (stage.skill, own, neighbour):
        assert state(stage.submit(skill=each)) == "running"
    for each in (erase, own):
        with refused("RATE_LIMITED", f"skill {stage.skill!r} allows"):
            stage.submit(skill=each)


def test_a_new_rule_or_a_revoked_token_reaches_queued_tasks(stage):
    stage.allow()
    stage.attach(agent={"max_concurrency": 1})
    doomed = stage.client(name("doomed"))
    running, denied, revoked = stage.submit(), stage.submit(), stage.submit(by=doomed)
    stage.document("policy", source=stage.caller.subject, effect="deny")
    assert stage.ended(denied).error.reason == "POLICY_DENIED"
    stage.admin.RevokeToken(subject=doomed.subject)
    assert stage.ended(revoked).error.reason == "UNAUTHENTICATED"
    assert state(stage.now(running)) == "running"


def test_a_task_is_visible_only_to_its_caller_owner_admin_and_auditor(stage):
    stage.allow()
    link = stage.attach()
    task = stage.submit()
    owner = stage.client("o", kind="human", roles=[f"owner:{stage.skill[:-2]}*"])
    auditor = stage.client("a", kind="human", roles=["auditor"])
    for viewer in (stage.caller, owner, auditor, stage.admin):
        assert viewer.GetTask(task_id=task.task_id).task.skill == stage.skill
        assert [t.task_id for t in viewer.ListTasks(skill=stage.skill).tasks] == [task.task_id]
    others = [stage.client("x", kind="human", roles=["approver", "owner:billing.*"]), link.agent]
    for viewer in others:
        assert not viewer.ListTasks(skill=stage.skill).tasks
        for rpc in (viewer.GetTask, viewer.ReadEvents, viewer.WatchTask, viewer.CancelTask):
            with refused("NOT_FOUND"):
                rpc(task_id=task.task_id)
    with refused("PERMISSION_DENIED"):
        auditor.CancelTask(task_id=task.task_id)


def test_another_agent_cannot_answer_for_a_task(stage):
    stage.allow()
    link = stage.attach()
    task, dispatch = stage.submit(), link.next()
    impostor = stage.client(name("impostor"))
    impostor.instance_id = link.agent.instance_id
    stage.link(impostor).finish(dispatch, "forged")
    link.report(dispatch, progress={"fraction": 0.1})
    until(lambda: stage.now(task).progress.fraction)
    link.finish(dispatch, "real")
    assert stage.ended(task).output_json == '"real"'


def test_lists_are_filtered_and_paged_newest_first(stage):
    stage.allow()
    stage.attach(agent={"max_concurrency": 2})
    ids = [stage.submit().task_id for _ in range(5)][::-1]
    first = stage.caller.ListTasks(page_size=3)
    rest = stage.caller.ListTasks(page_size=3, page_token=first.next_page_token)
    assert [task.task_id for task in (*first.tasks, *rest.tasks)] == ids
    assert not rest.next_page_token
    pending = stage.caller.ListTasks(state=executor_pb2.TASK_STATE_PENDING).tasks
    assert [task.task_id for task in pending] == ids[:3]


@pytest.mark.parametrize(
    ("fields", "reason", "cause"),
    [
        ({"payload_json": "{oops"}, "INVALID_ARGUMENT", "payload is not valid JSON"),
        ({"payload_json": "[" * 101 + "]" * 101}, "TOO_LARGE", "100 levels"),
        ({"payload_json": '{"b":1e400}'}, "INVALID_ARGUMENT", "out of range"),
        ({"context_json": '{"mode":"READ-ONLY"}'}, "INVALID_ARGUMENT", "forbid writes"),
        ({"context_json": "[]"}, "INVALID_ARGUMENT", "must be a JSON object"),
        ({"context_json": json.dumps({"a": "x" * 65_536})}, "TOO_LARGE", "context"),
        ({"idempotency_key": "k" * 257}, "TOO_LARGE", "key"),
        ({"skill": ""}, "INVALID_ARGUMENT", "needs a skill"),
        ({"skill": "nul\0name"}, "UNKNOWN_SKILL", "nul"),
        ({"version": "not a range"}, "INVALID_ARGUMENT", "range"),
        ({"parent_token": "nonsense"}, "STALE_ATTEMPT", "ended"),
    ],
)
def test_a_bad_request_names_its_cause(stage, fields, reason, cause):
    stage.allow()
    stage.attach()
    with refused(reason, cause):
        stage.submit(**fields)


def test_the_largest_payload_and_output_pass_and_one_more_byte_does_not(stage):
    stage.allow()
    link = stage.attach()
    largest = '"' + "x" * (limits.MAX_PAYLOAD_BYTES - 2) + '"'
    with refused("TOO_LARGE", "16,777,217 bytes"):
        stage.submit(payload_json=largest + " ")
    task = stage.submit(payload_json=largest)
    dispatch = link.next()
    link.report(dispatch, output_json=dispatch.payload_json)
    assert stage.ended(task).output_json == largest
    assert stage.audited(task_id=task.task_id)[0].outcome == "succeeded"

    task = stage.submit()
    link.report(link.next(), output_json=largest + " ")
    assert stage.ended(task).error.reason == "TOO_LARGE"


@pytest.mark.parametrize(("output", "cause"), [("{oops", "not valid JSON"), ('{"n": "1"}', "'n'")])
def test_an_unusable_output_fails_the_task(stage, output, cause):
    stage.allow()
    link = stage.attach(output_schema_json='{"properties": {"n": {"type": "integer"}}}')
    task = stage.submit()
    link.report(link.next(), output_json=output)
    error = stage.ended(task).error
    assert error.reason == "INVALID_OUTPUT"
    assert cause in error.message


def test_an_inexact_name_shows_in_the_task_and_its_record(stage):
    stage.allow()
    link = stage.attach()
    task = stage.submit(skill=stage.skill.upper())
    assert (task.skill, task.requested_skill) == (stage.skill, stage.skill.upper())
    link.finish(link.next())
    assert stage.audited(task_id=task.task_id)[0].requested_skill == stage.skill.upper()


def test_a_refused_call_leaves_no_secret_in_the_audit(stage):
    stage.attach(scope=WRITE, input_schema_json='{"properties": {"pin": {"secret": true}}}')
    for reason in ("UNKNOWN_SKILL", "POLICY_DENIED"):
        with refused(reason):
            stage.submit({"pin": "271828", "to": "finance"})
        stage.document("route")
    unknown, denied = stage.audited(2, skill=stage.skill, kind="refusal")
    assert "271828" not in f"{unknown}{denied}"
    assert "finance" in denied.input_json
