"""Whose input schema may refuse a call, and what a refusal tells its caller to do."""

import json

import pytest

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, SCOPE_WRITE
from reach_model.decision import RESTART_MS, Call, decide, explain
from reach_model.identity import Caller
from reach_model.plan import Plan
from reach_router.preview import preview
from tests.support.catalogue import ADMIN, ANN, World

NEEDS_N, NEEDS_PIN = (json.dumps({"required": [field]}) for field in ("n", "pin"))


@pytest.fixture
def world():
    world = World()
    world.route()
    return world


def left(world, agent_id, labels=None, **declared):
    skill = {"name": "s", "version": "1.0.0", "scope": SCOPE_READ_ONLY, **declared}
    departed = {"agent_id": agent_id, "metadata": labels, "skills": [skill]}
    world.put("known", known_skill={"skill": skill, "departed": [departed]})


@pytest.mark.parametrize(
    ("effect", "condition"),
    [
        ("allow", "provider.id == 'mine'"),
        ("allow", "provider.id == 'mine' && payload.n < 5"),
        ("deny", "provider.id == 'other' || payload.n > context.most"),
    ],
)
def test_the_schema_of_a_provider_that_may_not_run_neither_decides_nor_shows(
    world, effect, condition
):
    def answer(payload, **call):
        call |= {"payload_json": payload, "context_json": '{"most":5}'}
        assert "pin" not in str(explain(Plan(world.plan()), Call(ANN, ANN, **call)))
        return world.outcome(**call)

    world.policy("allow")
    world.policy(effect, condition=condition)
    world.offer("other", scope=SCOPE_WRITE, input_schema_json=NEEDS_PIN)
    assert answer('{"n":1}') == answer('{"n":1,"pin":1}') == "POLICY_DENIED"

    left(world, "mine", scope=SCOPE_WRITE, input_schema_json=NEEDS_N)
    assert answer('{"n":1}') == []
    assert answer("{}") == answer('{"pin":1}') == "INVALID_INPUT"
    assert answer('{"n":1}', made_at_ms=RESTART_MS) == "POLICY_DENIED"

    world.offer("mine", scope=SCOPE_WRITE, input_schema_json=NEEDS_N)
    assert answer('{"n":1}') == ["mine"]
    assert answer("{}") == answer('{"pin":1}') == "INVALID_INPUT"


def test_the_schema_of_a_provider_that_a_route_does_not_select_decides_nothing(world):
    world.route(labels={"zone": "eu"})
    world.offer("us", input_schema_json=NEEDS_PIN)
    assert world.outcome() == []
    world.offer("eu", labels={"zone": "eu"}, input_schema_json=NEEDS_N)
    left(world, "asia", {"zone": "asia"})
    assert world.outcome() == "INVALID_INPUT"


def test_the_last_known_schema_refuses_only_if_no_rule_asks_whose_it_is(world):
    left(world, "other", input_schema_json=NEEDS_PIN)
    assert world.outcome() == "INVALID_INPUT"
    world.policy("deny", condition="provider.id == 'other'")
    assert world.outcome() == []


def test_an_input_for_a_restarting_version_waits_unless_its_agent_was_upgraded(world):
    world.offer("new", version="2.0.0", input_schema_json=NEEDS_PIN)
    left(world, "old", input_schema_json=NEEDS_N)
    assert world.outcome(payload_json='{"n":1}') == []
    assert "pin" in world.decide().refusal.message
    world.offer("old", version="2.0.0", input_schema_json=NEEDS_PIN)
    assert world.outcome(payload_json='{"n":1}') == "INVALID_INPUT"


def test_a_policy_on_the_payload_does_not_hide_what_is_wrong_with_it(world):
    world.offer("p", scope=SCOPE_WRITE, input_schema_json=NEEDS_N)
    world.offer("q", scope=SCOPE_WRITE, input_schema_json=NEEDS_PIN, version="2")
    world.policy("allow", condition="context.on && payload.n < 5")
    plan = Plan(world.plan())
    refusals = [
        decide(plan, Call(ANN, ANN, json.dumps({"on": on}), payload)).refusal
        for on, payload in ((False, '{"n":1}'), (True, "{}"), (True, '{"n":9}'), (True, '{"n":1}'))
    ]
    reasons = [each and each.reason for each in refusals]
    assert reasons == ["POLICY_DENIED", "INVALID_INPUT", "POLICY_DENIED", None]


@pytest.mark.parametrize("route", [None, {}, {"effect": "deny"}, {"condition": "false"}])
def test_a_caller_that_allowed_callers_leaves_out_is_told_of_that_list(route):
    world = World()
    if route is not None:
        world.route(**route)
    if_there_were_none = world.decide().refusal.message
    world.offer("p", allowed_callers={"callers": ["bob"]})
    assert world.decide().refusal.message == if_there_were_none
    assert "allowed_callers (callable.json), that list must name 'ann'" in if_there_were_none
    for_operator = preview(world.catalogue, "s", Call(ANN, ANN), ADMIN).explanation
    assert "add it to that list (callable.json" in for_operator


def test_a_caller_that_no_list_binds_is_not_told_of_one():
    main = Caller("main", roles=("orchestrator",))
    assert "allowed_callers" not in World().decide(caller=main).refusal.message


@pytest.mark.parametrize(
    "condition",
    [
        "has(payload.n)",
        "payload != null && type(payload) == map",
        "'n' in payload && payload.exists(key, key == 'n')",
        "has(context.on) && payload.size() == 1",
        "(has(payload.n) ? provider.id : '') == 'p'",
    ],
)
def test_asking_about_any_payload_refuses_no_call_that_its_own_payload_allows(world, condition):
    world.offer("p", scope=SCOPE_WRITE)
    world.policy("allow", condition=condition)
    world.policy("deny", condition=f"!({condition})")
    assert world.outcome(payload_json='{"n":1}', context_json='{"on":1}') == ["p"]
