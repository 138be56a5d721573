"""A chain as a skill: its data, its order, its rights and its errors."""

import json
import threading
from dataclasses import dataclass
from typing import TypedDict

import pydantic
import pytest

from agent_reach_sdk import Progress, ReachError
from reach_executor.engine import MAX_WAITS_SHOWN
from tests.chains.kit import approval_of, finished
from tests.support.client import refused
from tests.support.stage import name, state
from tests.support.waiting import until

READ = {"scope": "read_only"}


@pytest.fixture
def echo(kit):
    @kit.offer(**READ)
    def echo(**payload):
        return payload


class AsDict(TypedDict):
    total: int


@dataclass
class AsClass:
    total: int


class AsModel(pydantic.BaseModel):
    total: int


@pytest.mark.parametrize("hint", [AsDict, AsClass, AsModel])
def test_a_return_hint_lets_a_field_map_by_itself(kit, hint):
    @kit.offer(**READ)
    def count(region: str) -> hint:
        return hint(total=len(region))

    @kit.offer()
    def report(region: str, total: int):
        return f"{region}: {total}"

    kit.chain("@count", "@report", inputs={"region": {"type": "string", "default": "华南"}})
    task = kit.run()
    assert task.wait_result() == "华南: 2"
    assert [event.message for event in task.events() if isinstance(event, Progress)] == [
        "count started",
        "count succeeded; report started",
        "report succeeded",
    ]


def test_values_pass_exactly_and_steps_are_audited_under_the_caller(kit, echo):
    given = {"n": 10**30, "text": "你好\0!", "small": 2**53}
    kit.chain(
        {"name": "a", "skill": "@echo", "inputs": {"all": "input"}, "reason": "to copy it"},
        result={"copy": "steps.a.all", "next": "steps.a.all.small + 1"},
    )
    task = kit.run(given)
    assert task.wait_result() == {"copy": given, "next": 2**53 + 1}
    records = kit.audited(2, trace_id=task.trace_id, kind="call")
    step, chain = sorted(records, key=lambda record: not record.parent_task_id)
    assert (step.parent_task_id, step.reason) == (chain.task_id, "to copy it")
    assert step.caller == chain.caller == kit.user.agent_id


def test_independent_steps_run_together_and_a_false_condition_skips(kit, echo):
    both = threading.Barrier(2, timeout=30)

    @kit.offer(**READ)
    def meet():
        return both.wait()

    kit.chain(
        {"name": "a", "skill": "@meet"},
        {"name": "b", "skill": "@meet"},
        {"name": "never", "skill": "@echo", "when": "steps.a == steps.b"},
        {"skill": "@echo", "inputs": {"sum": "steps.a + steps.b", "skipped": "steps.never"}},
    )
    assert kit.run().wait_result() == {"sum": 1, "skipped": None}
    assert kit.called == ["meet", "meet", "echo"]


def test_a_fan_out_keeps_order_and_both_of_its_bounds(kit):
    running, most = set(), []

    @kit.offer(**READ)
    def double(ctx, n: int):
        running.add(ctx.task_id)
        most.append(len(running))
        threading.Event().wait(0.01 * (5 - n))
        running.remove(ctx.task_id)
        return 2 * n

    limits = {"max_items": 6, "max_parallel": 2}
    kit.chain({"skill": "@double", "for_each": "input.ns", "inputs": {"n": "item"}, **limits})
    assert kit.run({"ns": [1, 4, 1, 2, 3]}).wait_result() == [2, 8, 2, 4, 6]
    assert max(most) <= 2
    assert kit.run({"ns": []}).wait_result() == []
    error = kit.run({"ns": [1] * 7}).error
    assert (error.reason, len(kit.calls)) == ("MAPPING_FAILED", 5)
    assert "7 items, and max_items is 6" in error.message


def test_a_mapping_that_would_take_too_much_memory_fails_its_chain_alone(kit, echo):
    kit.chain({"skill": "@echo", "inputs": {"x": f"[{','.join(['input.x'] * 400)}]"}})
    assert kit.run({"x": "a" * 1_000_000}).error.reason == "TOO_LARGE"
    assert kit.run({"x": "a"}).wait_result() == {"x": ["a"] * 400}


def test_a_chain_grants_nothing_and_fails_with_its_partial_results(kit, echo):
    @kit.offer()
    def pay():
        return 1

    kit.sequence("@echo", "@pay")
    kit.document("policy", target_skill=kit.named("@pay"), effect="deny")
    task = kit.run()
    assert (task.error.reason, task.error.details["step"]) == ("POLICY_DENIED", "pay")
    assert (task.partial, task.rollback_task_id, kit.called) == ({"echo": {}}, None, ["echo"])
    with refused("POLICY_DENIED", "read_only mode"):
        kit.start(context={"mode": "read_only"})


def test_a_chain_is_listed_searched_and_versioned_like_any_skill(kit, echo):
    for version in ("1.0.0", "2.0.0"):
        step = {"skill": "@echo", "values": {"v": version}}
        about = {"offers": "@chain", "version": version, "description": "Waters the zucchini."}
        kit.chain(step, name=f"@chain-{version}", **about)
    assert kit.run(version="^1").wait_result() == {"v": "1.0.0"}
    assert kit.run(version="^2").wait_result() == {"v": "2.0.0"}
    assert kit.caller.Search(query="zucchini").skills[0].name == kit.named("@chain")
    listing = kit.caller.DescribeSkill(name=kit.named("@chain")).listing
    assert (listing.versions, listing.skill.chain_json) == (["1.0.0", "2.0.0"], "")
    kit.admin.DeleteDocument(kind="chain", name=kit.named("@chain-1.0.0"))
    assert kit.caller.DescribeSkill(name=kit.named("@chain")).listing.versions == ["2.0.0"]


def test_nobody_gets_a_callers_rights_through_a_chain_or_a_compensation(kit, echo):
    kit.chain("@echo")
    mine = name("mine")
    owner = kit.client(name("owner"), roles=[f"owner:{mine}*"], provides=[f"{mine}*"])
    with refused("PERMISSION_DENIED"):
        owner.apply(f'{{"chain": {kit.body("@echo", name=mine)}}}')
    with refused("PERMISSION_DENIED"):
        owner.apply(kit.named(f"{{name: {mine}, compensate: '@echo'}}"))
    agent = {"agent_id": owner.subject}
    with refused("PERMISSION_DENIED"):
        owner.Register(agent=agent | {"skills": [{"name": mine, "compensate": kit.named("@echo")}]})
    with refused("INVALID_ARGUMENT", "by the mesh alone"):
        owner.Register(agent=agent | {"skills": [{"name": mine, "chain_json": kit.body("@echo")}]})
    with refused("SKILL_CONFLICT"):
        kit.register(skills=[{"name": kit.named("@chain")}])


def test_chains_cannot_call_each_other_in_a_cycle(kit, echo):
    kit.chain("@echo", name="@inner")
    kit.chain("@inner")
    with refused("INVALID_DOCUMENT", "cycle"):
        kit.chain("@chain", name="@inner")


def test_a_step_waits_for_approval_with_the_definition_that_it_started_with(kit, echo):
    @kit.offer(require_permission=True)
    def send():
        return "sent"

    kit.chain("@send", {"skill": "@echo", "inputs": {"first": "steps.send"}})
    task = kit.start()
    assert approval_of(task).skill == kit.named("@send")
    kit.chain("@echo")
    kit.admin.Decide(task_id=task.task_id, approve=True)
    assert task.wait_result(30) == {"first": "sent"}


def test_a_rate_limit_delays_steps_and_fails_none(kit):
    @kit.offer(rate_limit=20, **READ)
    def slow(n: int):
        return n

    kit.chain({"skill": "@slow", "for_each": "input.ns", "inputs": {"n": "item"}})
    assert kit.run({"ns": list(range(30))}).wait_result() == list(range(30))


def test_a_secret_stays_out_of_the_audit_trail_under_any_name(kit, echo):
    inputs = {"code": {"type": "string", "secret": True}}
    step = {"skill": "@echo", "inputs": {"other": "input.code"}}
    kit.chain(step, inputs=inputs, result={"third": "steps.echo.other"})
    task = kit.run({"code": "7x9q"})
    assert task.wait_result() == {"third": "7x9q"}
    assert "7x9q" not in str(kit.audited(2, trace_id=task.trace_id))


def test_invalid_arguments_are_repaired_once_if_a_planner_is_online(kit, echo):
    @kit.offer()
    def order(units: int):
        """Orders units."""
        if units > 10:
            raise ReachError("INVALID_INPUT", "too many")
        return units

    kit.chain("@echo", {"skill": "@order", "after": ["echo"], "inputs": {"units": "input.n"}})
    assert kit.run({"n": "3"}).error.reason == "INVALID_INPUT"
    planner, asked = kit.connected(), []

    @planner.skill("planner.repair", allowed_callers=[kit.user.agent_id], **READ)
    def repair(**request):
        asked.append(request)
        return {"payload": {"units": int(request["payload"]["units"])}}

    planner.register()
    kit.calls.clear()
    assert kit.run({"n": "3"}).wait_result() == 3
    assert kit.called == ["echo", "order"]
    assert asked[0]["description"] == "Orders units."
    assert asked[0]["input_schema"]["required"] == ["units"]
    assert "units" in asked[0]["error"]
    assert "too many" in kit.run({"n": "11"}).error.message
    assert len(asked) == 2


@pytest.mark.parametrize("slip", ["nested call", "checkpoint"])
def test_a_write_that_slips_halfway_is_not_repaired_and_run_again(kit, slip):
    @kit.offer()
    def pay(ctx):
        if slip == "checkpoint":
            ctx.checkpoint(object())
        ctx.invoke_skill(kit.named("@receipt"), {"n": "one"}).wait_result()

    def receipt(n: int):
        return n

    other, repair = kit.connected(), {"allowed_callers": [kit.user.agent_id], **READ}
    other.skill(kit.named("@receipt"))(receipt)
    other.skill("planner.repair", **repair)(lambda **_: {"payload": {}})
    other.register()
    kit.chain("@pay")
    assert kit.run().error.reason in ("INVALID_INPUT", "INVALID_ARGUMENT")
    assert kit.called == ["pay"]


def test_a_chain_shows_a_bounded_number_of_its_approvals_and_then_the_rest(kit):
    @kit.offer(require_permission=True)
    def pay(n: int):
        return n

    numbers = list(range(MAX_WAITS_SHOWN + 3))
    kit.chain(
        {"skill": "@pay", "for_each": "input.ns", "inputs": {"n": "item"}, "max_parallel": 99}
    )
    task = kit.start({"ns": numbers})
    until(lambda: len(task.refresh().approvals) >= MAX_WAITS_SHOWN)
    for _ in numbers:
        assert len(task.refresh().approvals) <= MAX_WAITS_SHOWN
        kit.admin.Decide(task_id=approval_of(task).task_id, approve=True)
    assert task.wait_result(30) == numbers


def test_an_inline_chain_is_checked_keyed_and_resumed_like_an_applied_one(kit, echo):
    @kit.offer()
    def flaky(**payload):
        if kit.called.count("flaky") == 1:
            raise ReachError("DOWN", "try later")
        return payload

    kit.agent.register()
    body = kit.body("@echo", {"skill": "@flaky", "inputs": {"a": "steps.echo", "n": "input.n"}})
    inline = {"skill": "", "chain_json": body, "idempotency_key": "k"}
    task = kit.ended(kit.submit({"n": 1}, **inline))
    assert (task.skill, task.error.reason) == ("reach.chain", "DOWN")
    assert kit.submit({"n": 1}, **inline).task_id == task.task_id
    with refused("IDEMPOTENCY_CONFLICT"):
        kit.submit({"n": 1}, **inline | {"chain_json": kit.body("@echo")})
    resumed = kit.ended(kit.submit(skill="", resume_task_id=task.task_id))
    assert (state(resumed), json.loads(resumed.output_json)) == ("succeeded", {"a": {}, "n": 1})
    assert kit.called == ["echo", "flaky", "flaky"]
    with refused("POLICY_DENIED"):
        kit.submit(skill="", chain_json=body, context_json='{"mode": "read_only"}')
    kit.register()  # Nothing lets the caller find this one.
    with refused("INVALID_DOCUMENT", "unknown skill"):
        kit.submit(skill="", chain_json=kit.body(kit.skill))


def test_no_step_starts_after_the_callers_token_is_revoked(kit, echo):
    link = kit.attach(skills=[{"name": kit.named("@held")}])
    kit.sequence("@held", "@echo")
    caller = kit.client(name("caller"))
    task = kit.submit(skill=kit.named("@chain"), by=caller)
    dispatch = link.next()
    kit.admin.RevokeToken(subject=caller.subject)

    def is_refused():
        try:
            caller.GetTask(task_id=task.task_id)
        except ReachError:
            return True

    caller = kit.enter_context(type(caller)(kit.mesh["executor"].address, caller.token))
    until(is_refused)
    link.finish(dispatch)
    assert (kit.ended(task).error.reason, kit.calls) == ("UNAUTHENTICATED", [])


def test_cancelling_a_step_fails_its_chain(kit):
    link = kit.attach(skills=[{"name": kit.named("@held"), "scope": "SCOPE_READ_ONLY"}])
    kit.agent = None
    kit.chain("@held")
    task = kit.start()
    kit.user.cancel(link.next().task_id)
    assert (finished(task).status, task.error.reason) == ("failed", "CANCELLED")


@pytest.mark.parametrize(
    ("step", "payload"),
    [
        ({"for_each": "[type(1)]", "inputs": {"x": "[item]"}}, "{}"),
        ({"inputs": {"x": "1.0 / 0.0"}}, "{}"),
        ({"inputs": {"x": "input.text + '!'"}}, '{"text": "a\\u0000b"}'),
        ({"when": "input.absent"}, "[]"),
    ],
)
def test_a_value_that_cannot_be_mapped_fails_the_chain_before_any_call(kit, echo, step, payload):
    kit.agent.register()
    body = kit.body({"skill": "@echo", **step})
    task = kit.ended(kit.submit(skill="", chain_json=body, payload_json=payload))
    assert task.error.reason in ("MAPPING_FAILED", "INVALID_ARGUMENT")
    assert not kit.calls
