import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, SCOPE_WRITE
from reach_model.conditions import Condition
from reach_model.decision import Call, decide, explain
from reach_model.identity import Caller
from reach_model.plan import Plan
from tests.support.catalogue import ADMIN, ANN, EVERYONE, World

SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"n": {"type": "integer", "maximum": 20, "default": 7}},
    }
)


@pytest.fixture
def world():
    world = World()
    world.offer("p")
    world.route()
    return world


def test_the_highest_priority_decides_and_a_tie_goes_to_deny(world):
    world.route("z_no", effect="deny", source="a*")
    assert world.outcome() == "ROUTE_DENIED"
    assert world.outcome(caller=Caller("bob")) == ["p"]
    world.route("yes", priority=1, timeout_ms=50, fallback_action="return_error", rate_limit=2)
    world.offer("p", timeout_ms=80)
    [grant] = world.decide().grants
    assert (grant.rule, grant.timeout_ms, grant.caller_rate_limit) == ("yes", 50, 2)
    assert grant.fallback_action == "return_error"


def test_a_failed_condition_is_a_denial_that_names_the_route(world):
    world.route(condition='context.mode == "read_only"')
    assert world.outcome(context_json='{"mode":"read_only"}') == ["p"]
    for context in ("", '{"mode":"write"}'):
        refusal = world.decide(context_json=context).refusal
        assert refusal.reason == "ROUTE_DENIED"
        assert "route 'r'" in refusal.message


def test_allowed_callers_bind_their_provider_alone(world):
    world.offer("q", allowed_callers={"callers": ["bob"]})
    assert world.outcome() == ["p"]
    assert world.outcome(caller=Caller("bob")) == ["p", "q"]
    assert world.outcome(caller=Caller("main", roles=("orchestrator",))) == ["p", "q"]


def test_a_write_needs_a_grant_and_denials_bind_admins(world):
    world.offer("p", scope=SCOPE_WRITE)
    world.policy("require_approval", approval_timeout_ms=5)
    assert world.outcome() == "POLICY_DENIED"
    assert world.outcome(caller=ADMIN) == ["p"]
    assert world.outcome(caller=ADMIN, read_only=True) == "POLICY_DENIED"
    world.policy("allow")
    [grant] = world.decide().grants
    assert (grant.policy, grant.approval_policy) == ("allow", "require_approval")
    assert grant.approval_timeout_ms == 5
    world.policy("deny")
    assert world.outcome() == world.outcome(caller=ADMIN) == "POLICY_DENIED"


@pytest.mark.parametrize(
    ("condition", "payload"),
    [
        ("payload.missing > 1", {}),
        ("payload.flag", {"flag": "true"}),
        ("payload.n > 1", {"n": 2**70}),
        ('payload.to.endsWith("@ok.org")', {"to": "a@ok.org\0@bad.org"}),
        ("payload.all.map(x, x).size() > 0", {"all": [0] * 1001}),
    ],
)
def test_a_condition_that_errors_never_helps_the_caller(world, condition, payload):
    call = {"payload_json": json.dumps(payload)}
    world.offer("p", scope=SCOPE_WRITE)
    world.policy("allow", condition=condition)
    assert "could not be evaluated" in world.decide(**call).refusal.message
    world.policy("allow")
    world.policy("require_approval", condition=condition)
    assert world.decide(**call).grants[0].approval_policy == "require_approval"
    world.policy("deny", condition=condition)
    assert world.outcome(**call) == "POLICY_DENIED"


@pytest.mark.parametrize(
    "condition",
    [
        'payload["a"] == 1 && payload.size() == 2',
        "payload.exists(k, k == 'b') && has(payload.a)",
        "r'\\d' != '//' && payload.b == 2 // it's payload.c",
        '"a\\"" != \'"\' && payload\n.b == 2',
        "caller.id == 'ann' && origin.kind == 'human' && 'admin' in origin.roles",
        "provider.id == 'p' && provider.labels.zone == 'eu' && skill.scope == 'read_only'",
    ],
)
def test_a_condition_sees_all_that_it_refers_to(world, condition):
    world.offer("p", labels={"zone": "eu"})
    world.route(condition=condition)
    assert world.outcome(payload_json='{"a":1,"b":2}', origin=ADMIN) == ["p"]


def test_duplicate_keys_are_refused_where_a_condition_reads_them(world):
    twice = '{"n":99,"n":1}'
    assert world.outcome(payload_json=twice) == ["p"]
    world.policy("deny", condition="payload.n > 5")
    assert world.outcome(payload_json=twice) == "INVALID_ARGUMENT"


def test_input_is_checked_and_filled_before_policies_see_it(world):
    world.offer("p", input_schema_json=SCHEMA)
    for sent, filled in [
        (" { } ", ' { "n":7}'),
        ('{"x":1.10,"big":9007199254740993}', '{"x":1.10,"big":9007199254740993,"n":7}'),
        ('{"n": 1}', '{"n": 1}'),
    ]:
        assert world.decide(payload_json=sent).grants[0].payload_json == filled
    world.policy("deny", condition="has(payload.n) && payload.n > 5")
    assert world.outcome(payload_json="{}") == "POLICY_DENIED"
    refusal = world.decide(payload_json='{"n":"hunter2"}').refusal
    assert refusal.reason == "INVALID_INPUT"
    assert refusal.message.endswith("""field 'n': the value is not of type "integer\"""")


def test_a_policy_on_payload_and_context_sees_each_calls_own(world):
    world.policy("deny", condition="payload.n > context.limit")
    plan = Plan(world.plan())
    allowed = [
        decide(plan, Call(ANN, ANN, f'{{"limit":{limit}}}', f'{{"n":{n}}}')).refusal is None
        for limit, n in ((9, 5), (1, 5), (1, 0), (9, 5), (9, 10))
    ]
    assert allowed == [True, False, True, True, False]


def test_a_default_that_only_some_inputs_rule_out_is_filled_in(world):
    schema = {
        "properties": {"mode": {"type": "string"}, "n": {"default": 10}},
        "if": {"properties": {"mode": {"const": "fast"}}},
        "then": {"properties": {"n": {"maximum": 5}}},
    }
    world.offer("p", input_schema_json=json.dumps(schema))
    [grant] = world.decide(payload_json='{"mode":"slow"}').grants
    assert grant.payload_json == '{"mode":"slow","n":10}'


def test_conditions_below_the_deciding_route_cost_nothing_for_each_provider(world, monkeypatch):
    for number in range(50):
        world.offer(f"p{number}")
    world.route("top", priority=9)
    world.route("low", condition="payload.owner == provider.id")
    plan, evaluated = Plan(world.plan()), []
    monkeypatch.setattr(Condition, "outcome", lambda self, values: evaluated.append(self.text))
    assert decide(plan, Call(ANN, ANN)).rule == "top"
    assert evaluated == []


def test_secret_fields_are_found_at_any_depth(world):
    properties = {
        "key": {"anyOf": [{"$ref": "#/$defs/key"}, {"type": "null"}]},
        "login": {"properties": {"pin": {"secret": True}, "user": {}}},
    }
    inputs = json.dumps({"properties": properties, "$defs": {"key": {"format": "password"}}})
    world.offer("p", version="1", input_schema_json=inputs)
    assert Plan(world.plan()).secret_fields == ("key", "pin")


def test_callers_and_routes_pin_versions(world):
    world.offer("p", version="1.10.0")
    world.offer("q", version="2.0.0")
    assert world.outcome() == ["p", "q"]
    assert world.outcome(version=">= 1.9, <2") == ["p"]
    assert world.outcome(version="^3") == "NO_PROVIDER"
    assert world.outcome(version="newest") == "INVALID_ARGUMENT"
    world.route("pin", version="^2")
    assert world.outcome() == ["q"]
    assert world.outcome(version="1") == "NO_PROVIDER"
    world.put("route/pin")
    world.route("recall", effect="deny", version="2.0.0")
    assert world.outcome() == ["p"]


def test_a_canary_splits_by_weight_falls_back_and_rolls_back(world):
    world.offer("p", version="1.0.0")
    world.offer("q", version="2.0.0")
    world.route(versions={"1": 90, "2": 10})
    assert Counter(world.outcome(roll=n / 100)[0] for n in range(100)) == {"p": 90, "q": 10}
    world.offer("q", version="2.0.0", not_ready=True)
    assert world.outcome(roll=0.95) == ["p"]
    world.offer("q", version="2.0.0")
    world.route(versions={"1": 100, "2": 0})
    assert [grant.terms.version for grant in world.decide(roll=0.999).grants] == ["1.0.0"]


def test_sticky_callers_keep_their_version_as_the_canary_grows(world):
    world.offer("p", version="1.0.0")
    world.offer("q", version="2.0.0")

    def on_canary(weight, roll):
        world.route(versions={"1": 100 - weight, "2": weight}, sticky=True)
        return {n for n in range(100) if world.outcome("s", Caller(f"c{n}"), roll=roll) == ["q"]}

    assert set() < on_canary(20, 0.0) == on_canary(20, 0.99) < on_canary(60, 0.5)


def test_labels_select_providers_and_their_absence_is_a_wait(world):
    world.offer("q", labels={"zone": "eu"})
    world.route(labels={"zone": "eu"})
    assert world.outcome() == ["q"]
    world.put("q")
    assert world.outcome() == []


def test_an_offline_skill_waits_even_if_its_grant_is_about_the_provider(world):
    world.offer("p", scope=SCOPE_WRITE)
    world.offer("q", scope=SCOPE_WRITE)
    world.put("known", known_skill={"skill": {"name": "s"}})
    world.policy("allow", condition='provider.id == "q"')
    assert world.outcome() == ["q"]
    world.put("q")
    assert world.outcome() == "POLICY_DENIED"
    world.put("p")
    assert world.outcome() == []


def test_an_agent_is_never_routed_to_itself_or_to_a_drained_one(world):
    assert world.outcome(caller=Caller("p")) == "NO_PROVIDER"
    world.offer("q")
    assert world.outcome(caller=Caller("p")) == ["q"]
    world.put("drain", drained_agent_id="q")
    assert world.outcome(caller=Caller("p")) == []


def test_equal_providers_share_one_grant(world):
    for number in range(200):
        world.offer(f"p{number}", labels={"host": str(number)})
    [grant] = world.decide().grants
    assert len(grant.providers) == 201


_CONDITIONS = st.sampled_from(
    [
        "true",
        "payload.n < 5",
        "context.a == 1",
        "origin.kind == 'human'",
        "provider.id == 'p0'",
        "payload.n > context.a",
        "provider.id == 'p' + string(context.a)",
        "skill.version.startsWith(string(context.a))",
    ]
)
_ROUTES = st.fixed_dictionaries(
    {"effect": st.sampled_from(["allow", "allow", "deny"]), "priority": st.integers(0, 1)},
    optional={
        "condition": _CONDITIONS,
        "version": st.just("^1"),
        "labels": st.just({"zone": "eu"}),
    },
)
_POLICIES = st.fixed_dictionaries(
    {"effect": st.sampled_from(["allow", "deny", "require_approval"]), "condition": _CONDITIONS}
)
_OFFERS = st.fixed_dictionaries(
    {
        "scope": st.sampled_from([SCOPE_READ_ONLY, SCOPE_WRITE]),
        "version": st.sampled_from(["1", "2"]),
    },
    optional={
        "allowed_callers": st.sampled_from([EVERYONE, {}]),
        "input_schema_json": st.just(SCHEMA),
        "labels": st.just({"zone": "eu"}),
        "not_ready": st.booleans(),
    },
)
_CALLS = st.builds(
    Call,
    st.just(ANN),
    st.sampled_from([ANN, ADMIN]),
    st.sampled_from(["", '{"a":0}', '{"a":1}', '{"a":2}', '{"a":8}']),
    st.sampled_from(["{}", '{"n":1}', '{"n":9}', '{"n":99}']),
    st.sampled_from(["", "2"]),
    st.booleans(),
)
# Only calls of one asker can be taken for each other, so most calls take on the first one's.
_RUNS_OF_CALLS = st.lists(_CALLS, min_size=4, max_size=8).map(
    lambda calls: [
        *(
            replace(calls[0], context_json=call.context_json, payload_json=call.payload_json)
            for call in calls
        ),
        *calls[1:4],
    ]
)


@settings(max_examples=200)
@given(
    st.lists(_ROUTES, max_size=3),
    st.lists(_POLICIES, max_size=3),
    st.lists(_OFFERS, min_size=1, max_size=3),
    _RUNS_OF_CALLS,
)
def test_a_preview_says_what_the_call_does_whatever_was_called_before(
    routes, policies, offers, calls
):
    world = World()
    world.route("base", priority=-1)
    for kind, items in ((world.route, routes), (world.policy, policies)):
        for number, item in enumerate(items):
            kind(name=f"n{number}", **item)
    for number, offer in enumerate(offers):
        world.offer(f"p{number}", **offer)
    plan = Plan(world.plan())
    for call in calls:
        decision, preview = decide(plan, call), explain(Plan(world.plan()), call)
        assert (preview.allowed, preview.rule) == (decision.refusal is None, decision.rule)
        if decision.refusal:
            assert preview.refusal == decision.refusal.to_proto()
        usable = [grant for grant in decision.grants if grant.providers]
        assert {each.agent_id for each in preview.candidates if not each.left_out_because} == {
            provider.agent_id for grant in usable for provider in grant.providers
        }
        if usable:
            assert preview.needs_approval == bool(usable[0].approval_policy)
