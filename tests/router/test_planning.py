import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentreach.v1 import router_pb2
from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, SCOPE_WRITE
from reach_model.decision import RESTART_MS, Call
from reach_model.identity import Caller
from reach_router.catalogue import Catalogue
from reach_router.planner import Planner
from reach_router.preview import call_of, preview
from reach_router.subscriptions import Subscriptions
from tests.support.catalogue import ADMIN, ANN, EVERYONE, World
from tests.support.client import refused


@pytest.fixture
def world():
    world = World()
    world.offer("p", "sales_analysis", allowed_callers=EVERYONE)
    return world


@pytest.mark.parametrize(
    ("asked", "match"),
    [
        ("sales_analysis", router_pb2.NAME_MATCH_EXACT),
        ("revenue", router_pb2.NAME_MATCH_ALIAS),
        ("SalesAnalysis", router_pb2.NAME_MATCH_SPELLING),
        ("sales-analytics", router_pb2.NAME_MATCH_SIMILAR),
    ],
)
def test_names_match_in_layers_and_rules_apply_to_the_resolved_name(world, asked, match):
    world.document("skill", "sales_analysis", aliases=["revenue"])
    assert (world.plan(asked).skill, world.plan(asked).match) == ("sales_analysis", match)
    world.policy("deny", target_skill="sales_analysis")
    assert world.outcome(asked) == "POLICY_DENIED"


def test_similarity_never_reaches_a_write_skill(world):
    world.offer("p", "sales_analysis", scope=SCOPE_WRITE, allowed_callers=EVERYONE)
    assert world.outcome("sales-analysis") == ["p"]
    assert "did you mean 'sales_analysis'?" in world.decide("sales_analytics").refusal.message


def test_similarity_never_picks_between_two(world):
    world.offer("q", "sale_analytics", allowed_callers=EVERYONE)
    assert set(world.plan("sales_analytics").suggestions) == {"sales_analysis", "sale_analytics"}


def test_nothing_stands_in_for_a_skill_that_is_offline_or_forbidden(world):
    known = {"name": "sales_analytics", "allowed_callers": EVERYONE}
    world.put("known", known_skill={"skill": known})
    assert world.outcome("sales_analytics") == []
    world.offer("q", "sales_analytics")
    assert world.outcome("sales_analytics") == "UNKNOWN_SKILL"


@pytest.mark.parametrize(
    "route",
    [
        {"source": "bob"},
        {"effect": "deny"},
        {"condition": "caller.kind == 'human'"},
        {"condition": "skill.name.startsWith('public')"},
    ],
)
@pytest.mark.parametrize("asked", ["payroll", "Payroll", "payrol", "wages"])
def test_a_private_skill_looks_the_same_as_none(route, asked):
    def seen():
        listing = Planner(world.catalogue, ANN, ANN).listing("payroll")
        return listing, world.plan(asked), preview(world.catalogue, asked, Call(ANN, ANN), ANN)

    world = World()
    world.route(target_skill="*", **route)
    before = seen()
    world.offer("p", "payroll")
    world.document("skill", "payroll", aliases=["wages"])
    world.policy("deny", target_skill="payroll")
    assert seen() == before


def test_only_an_operator_sees_what_is_hidden_from_the_caller(world):
    world.offer("q", "sales_analysis", allowed_callers={"callers": ["bob"]})
    world.offer("r", "payroll")

    def asked_by(asker, skill):
        return preview(world.catalogue, skill, Call(ANN, ANN), asker)

    assert [each.agent_id for each in asked_by(ANN, "sales_analysis").candidates] == ["p"]
    truth = {c.agent_id: c.left_out_because for c in asked_by(ADMIN, "sales_analysis").candidates}
    assert truth["p"] == ""
    assert "allowed_callers" in truth["q"]

    for asker in (ADMIN, Caller("ann", roles=("owner:pay*",))):
        assert "no route lets 'ann' call 'payroll'" in asked_by(asker, "payroll").explanation
        assert asked_by(asker, "payroll").refusal == world.decide("payroll").refusal.to_proto()
    assert not asked_by(Caller("ann", roles=("owner:sales*",)), "payroll").candidates


def test_a_document_that_cannot_be_read_denies_what_it_is_about(world):
    body = '{"target_skill": "sales_*", "effect": "deny", "from_a_later_release": 1}'
    impact = world.put("k", document={"kind": "route", "name": "r", "body_json": body})
    assert len(impact.unreadable) == 1
    assert world.outcome("sales_analysis") == "POLICY_DENIED"
    world.put("k")
    assert world.outcome("sales_analysis") == ["p"]


def test_a_change_affects_only_the_plans_that_it_is_about(world):
    subscriptions = Subscriptions(world.catalogue)
    for plan_id, name in enumerate(["sales_analysis", "weather", "sales-analytics"]):
        subscriptions.add(plan_id, ANN, name)
        assert subscriptions.changed_plan(plan_id) is not None
        assert subscriptions.changed_plan(plan_id) is None
    assert subscriptions.affected(world.offer("q", "payroll")) == set()
    assert subscriptions.affected(world.route(source="bob", target_skill="pay*")) == set()
    assert subscriptions.affected(world.put("drain", drained_agent_id="p")) == {0, 2}
    assert subscriptions.affected(world.offer("r", "Weather")) == {1}


_NAMES = ["get_contract", "get_contracts", "GetContract", "add_contact", "get_contact", "deal"]
_name, _agent = st.sampled_from(_NAMES), st.sampled_from("pqr")
_target = _name | st.sampled_from(["*", "get_*", "*_contract"])
_KEYS = [*"pqr", "drain", "known", "route/r", "policy/deny", *(f"skill/{n}" for n in _NAMES[:2])]


def _step(method, *arguments, **options):
    return st.tuples(st.just(method), st.tuples(*arguments), st.fixed_dictionaries(options))


_STEPS = st.one_of(
    _step(
        World.offer,
        _agent,
        _name,
        scope=st.sampled_from([SCOPE_READ_ONLY, SCOPE_WRITE]),
        allowed_callers=st.sampled_from([EVERYONE, None]),
    ),
    _step(World.route, target_skill=_target, effect=st.sampled_from(["allow", "deny"])),
    _step(World.policy, st.just("deny"), target_skill=_target),
    _step(
        World.document,
        st.just("skill"),
        st.sampled_from(_NAMES[:2]),
        aliases=st.lists(st.sampled_from(_NAMES[2:]), max_size=1),
    ),
    _step(World.put, st.just("drain"), drained_agent_id=_agent),
    _step(World.put, st.just("known"), known_skill=_name.map(lambda n: {"skill": {"name": n}})),
    _step(World.put, st.sampled_from(_KEYS)),
)


@settings(max_examples=100)
@given(st.lists(_STEPS, min_size=8, max_size=14))
def test_plans_kept_up_by_changes_equal_plans_made_from_nothing(steps):
    world = World()
    subscriptions = Subscriptions(world.catalogue)
    wanted = dict(enumerate((who, name) for who in (ANN, ADMIN) for name in [*_NAMES, "Deals"]))
    for plan_id, (who, name) in wanted.items():
        subscriptions.add(plan_id, who, name)
    held = {plan_id: subscriptions.changed_plan(plan_id) for plan_id in wanted}
    for method, arguments, options in steps:
        for plan_id in subscriptions.affected(method(world, *arguments, **options)):
            held[plan_id] = subscriptions.changed_plan(plan_id) or held[plan_id]
        fresh = Catalogue()
        fresh.apply((None, entry) for entry in world.entries.values())
        assert held == {n: Planner(fresh, who).plan(name) for n, (who, name) in wanted.items()}


@pytest.mark.parametrize(
    ("target", "covered"),
    [
        ("notes", ["notes", "notes/erase"]),
        ("*tes", ["notes", "notes/erase"]),
        ("notes/run", ["notes"]),
        ("notes/erase", ["notes/erase"]),
    ],
)
@pytest.mark.parametrize("effect", ["route", "deny", "require_approval"])
def test_what_restricts_a_skill_restricts_its_operations(effect, target, covered):
    world, names = World(), ["notes", "notes/erase", "notes2"]
    subscriptions = Subscriptions(world.catalogue)
    for plan_id, name in enumerate(names):
        world.offer(f"p{plan_id}", name, allowed_callers=EVERYONE)
        subscriptions.add(plan_id, ANN, name)
        subscriptions.changed_plan(plan_id)
    if effect == "route":
        impact = world.route(target_skill=target, effect="deny")
    else:
        impact = world.policy(effect, target_skill=target)
    decisions = {name: world.decide(name) for name in names}
    assert [n for n, d in decisions.items() if d.refusal or d.grants[0].approval_policy] == covered
    assert [names[plan_id] for plan_id in sorted(subscriptions.affected(impact))] == covered


@pytest.mark.parametrize("target", ["notes", "notes/run"])
def test_what_allows_a_skill_does_not_allow_its_operations(world, target):
    world.offer("q", "notes")
    world.offer("r", "notes/erase")
    world.route(target_skill=target)
    assert world.outcome("notes") == ["q"]
    assert world.outcome("notes/erase") == "UNKNOWN_SKILL"


def test_a_pre_release_is_denied_with_its_release(world):
    world.offer("q", version="1.5.0-rc.1", allowed_callers=EVERYONE)
    world.offer("r", version="2.1.0-rc.1", allowed_callers=EVERYONE)
    world.route(effect="deny", version="<2")
    assert world.outcome() == ["r"]


def test_a_version_that_is_away_is_awaited_only_by_those_who_could_call_it(world):
    world.offer("q", version="2.0.0", allowed_callers=EVERYONE)
    away = {"name": "s", "version": "1.0.0", "allowed_callers": {"callers": ["ann"]}}
    world.put("known", known_skill={"skill": {"name": "s"}, "away": [away]})
    assert world.outcome(version="^1") == []
    assert world.outcome() == ["q"]
    assert world.outcome(version="^3") == "NO_PROVIDER"
    assert world.outcome("s", Caller("bob"), version="^1") == "NO_PROVIDER"
    assert not world.plan("s", Caller("bob")).away


def test_a_provider_that_left_holds_off_a_refusal_only_while_it_may_be_restarting(world):
    world.offer("q", scope=SCOPE_WRITE)
    world.route()
    skill = {"name": "s", "version": "1.0.0", "scope": SCOPE_READ_ONLY}
    departed = {"agent_id": "r", "skills": [skill], "registered_at_ms": 5}
    world.put("known", known_skill={"skill": skill, "departed": [departed]})
    assert world.outcome(made_at_ms=RESTART_MS) == []
    assert world.outcome(made_at_ms=RESTART_MS + 5) == "POLICY_DENIED"
    world.document("skill", "s", allowed_callers=["bob"])
    assert (world.plan().skill, world.plan().departed) == ("", [])


@pytest.mark.parametrize(
    "context",
    [
        *({"mode": mode} for mode in ("READ_ONLY", "read-only", "readOnly", "read_olny", "ro")),
        *({"mode": mode} for mode in (" read_only", True, 1, ["read_only"])),
        {"Mode": "read_only"},
    ],
)
def test_a_near_miss_of_read_only_mode_is_refused(context):
    with refused("INVALID_ARGUMENT", '"read_only"'):
        call_of(router_pb2.PreviewRequest(skill="s", context_json=json.dumps(context)), ANN)


@pytest.mark.parametrize("mode", ["read_only", "read_write", "write", "ready", None])
def test_other_modes_are_the_callers_own(mode):
    request = router_pb2.PreviewRequest(skill="s", context_json=json.dumps({"mode": mode}))
    assert call_of(request, ANN).read_only == (mode == "read_only")


def test_a_preview_refuses_a_role_that_does_not_exist():
    request = router_pb2.PreviewRequest(skill="s", source="ann", source_roles=["admn"])
    with refused("INVALID_ARGUMENT", "did you mean 'admin'"):
        call_of(request, ADMIN)
