import queue
from contextlib import contextmanager

import pytest

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY
from agentreach.v1.router_pb2 import NAME_MATCH_SPELLING, ResolveRequest
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from tests.support.catalogue import EVERYONE
from tests.support.client import Client, refused
from tests.support.waiting import until


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh(services=("registry", "router")) as own:
        yield own


@pytest.fixture
def router(mesh):
    with Client(mesh["router"].address, mesh.admin_token) as client:
        yield client


@pytest.fixture
def register(mesh, admin, unique):
    def register(name, **declared):
        agent_id = unique("agent")
        skills = [{"name": name, "scope": SCOPE_READ_ONLY, **declared}]
        provider = admin.using(mesh.token(agent_id, provides=["*"]))
        return provider.Register(agent={"agent_id": agent_id, "skills": skills}).instance_id

    return register


@contextmanager
def resolving(mesh, router):
    """Gives `send(**request)` and the responses."""
    requests = queue.Queue()
    metadata = router.using(mesh.token("executor", roles=["service"])).metadata
    stub = RouterServiceStub(router.channel)
    responses = stub.Resolve(iter(requests.get, None), metadata=metadata, timeout=60)
    try:
        yield lambda **fields: requests.put(ResolveRequest(**fields)), responses
    finally:
        requests.put(None)
        responses.cancel()


def plans_until(responses, sync_id):
    plans = {}
    for response in responses:
        plans.update(response.plans)
        if response.sync_id == sync_id:
            return plans
    raise AssertionError("the stream ended")


def test_a_preview_sees_what_was_just_applied(admin, router, register, unique):
    skill = unique("forecast")
    register(skill)
    assert not router.Preview(source="ann", skill=skill).allowed
    admin.apply(f"route: {{name: {skill}, source: ann, target_skill: {skill}}}")
    answer = router.Preview(source="ann", skill=skill.upper())
    assert (answer.allowed, answer.rule, answer.match) == (True, skill, NAME_MATCH_SPELLING)
    assert [(rule.name, rule.applied) for rule in answer.rules] == [(skill, True)]


def test_only_an_admin_asks_about_others_and_only_a_service_follows_plans(mesh, router):
    ann = router.using(mesh.token("ann"))
    assert ann.Preview(source="ann", skill="s").refusal.reason == "UNKNOWN_SKILL"
    for ask in (
        lambda: ann.Preview(source="bob", skill="s"),
        lambda: ann.Preview(source="ann", source_roles=["admin"], skill="s"),
        lambda: ann.ListSkills(source="bob"),
    ):
        with refused("PERMISSION_DENIED"):
            ask()
    stream = RouterServiceStub(router.channel).Resolve(iter([]), metadata=router.metadata)
    assert stream.code().name == "PERMISSION_DENIED"
    with refused("INVALID_ARGUMENT", "context must be a JSON object"):
        ann.Preview(skill="s", context_json="[]")


def test_listing_pages_through_what_the_caller_can_find(mesh, router, register, unique):
    who = unique("lister")
    names = [f"{who}.{n}" for n in range(8)]
    for name in names:
        register(name, allowed_callers={"callers": [who]}, description="x" * 200_000)
    register(f"{who}.private")
    client = router.using(mesh.token(who))
    first = client.ListSkills()
    second = client.ListSkills(page_token=first.next_page_token)
    assert first.next_page_token
    assert not second.next_page_token
    mine = [each.skill for each in [*first.skills, *second.skills] if who in each.skill.name]
    assert [skill.name for skill in mine] == names
    assert not any(skill.HasField("allowed_callers") for skill in mine)


def test_plans_follow_changes_and_arrive_before_the_sync(mesh, admin, router, register, unique):
    skill = unique("echo")
    with resolving(mesh, router) as (send, responses):
        send(subscribe=[{"plan_id": 7, "caller": {"subject": "ann"}, "skill": skill}], sync_id=1)
        assert plans_until(responses, 1)[7].skill == ""

        instance = register(skill, allowed_callers=EVERYONE)
        send(sync_id=2, ejected=[{"instance_id": instance, "skill": skill}])
        assert [p.agent.instance_id for p in plans_until(responses, 2)[7].providers] == [instance]
        assert "ejected" in router.Preview(skill=skill).candidates[0].left_out_because

        admin.apply(f"route: {{name: {skill}, source: bob, target_skill: {skill}}}")
        send(sync_id=3)
        assert plans_until(responses, 3) == {}

        admin.apply(f"policy: {{name: {skill}, target_skill: {skill}, effect: deny}}")
        assert [each.kind for each in next(responses).plans[7].documents] == ["policy"]

        send(unsubscribe=[7], sync_id=4)
        plans_until(responses, 4)
        admin.DeleteDocument(kind="policy", name=skill)
        send(sync_id=5)
        assert plans_until(responses, 5) == {}


def test_the_router_answers_from_its_last_view_while_the_registry_is_away(
    mesh, router, register, unique
):
    skill = unique("echo")
    register(skill)
    until(lambda: router.Preview(skill=skill).allowed)
    with resolving(mesh, router) as (send, responses):
        mesh["registry"].kill()
        try:
            assert next(responses).stale_for_ms > 0
            send(sync_id=1)
            assert next(responses).sync_id == 1
            assert router.Preview(skill=skill).allowed
        finally:
            mesh["registry"].start()
            mesh["registry"].wait_ready()
        assert next(responses).stale_for_ms == 0
