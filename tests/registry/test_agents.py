import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentreach.v1.registry_pb2 import Removal
from agentreach.wire.errors import ReachError
from tests.registry.watching import Watch
from tests.support.client import refused
from tests.support.waiting import until


def offering(agent_id, *names, instance_id="one", **skill):
    skills = [{"name": name, **skill} for name in names]
    return {"agent_id": agent_id, "instance_id": instance_id, "skills": skills}


def outcomes(client, agent_id, count):
    def found():
        records = client.Query(agent_id=agent_id).records
        return len(records) >= count and sorted(record.outcome for record in records)

    return until(found)


def test_any_replica_renews_and_deregisters(first, second, watch, unique):
    name = unique("agent")
    granted = first.Register(agent=offering(name, name, instance_id=""))
    assert (granted.heartbeat_interval_ms, granted.lease_ms) == (15_000, 45_000)
    ids = {"agent_id": name, "instance_id": granted.instance_id}
    second.Heartbeat(**ids)
    until(lambda: name in watch.agents())
    second.Deregister(**ids)
    first.Deregister(**ids)
    with refused("LEASE_LOST"):
        first.Heartbeat(**ids)
    until(lambda: name not in watch.agents())
    assert not watch.news(f"agents/{name}")[-1].expired
    assert outcomes(first, name, 2) == ["deregistered", "registered"]


def test_a_silent_agent_expires_once_and_its_skill_stays_known(first, watch, unique):
    name = unique("agent")
    granted = first.Register(agent=offering(name, name) | {"heartbeat_interval_ms": 100})
    assert granted.lease_ms == 2000
    until(lambda: any(isinstance(news, Removal) for news in watch.news(name)))
    assert watch.news(f"agents/{name}")[-1].expired
    assert outcomes(first, name, 2) == ["expired", "registered"]
    assert name in watch.known()
    first.DeleteDocument(kind="skill", name=name)
    until(lambda: name not in watch.known())
    first.Register(agent=offering(name, name))
    first.Deregister(agent_id=name, instance_id="one")
    until(lambda: name in watch.known() and name not in watch.agents())


def test_registering_the_same_again_makes_no_noise(first, second, watch, unique):
    name = unique("agent")
    for client in (first, second, first):
        client.Register(agent=offering(name, name))
    first.Register(agent=offering(name, name) | {"not_ready": True})
    until(lambda: any(agent.not_ready for agent in watch.all("agent") if agent.agent_id == name))
    assert len(watch.news(f"agents/{name}")) == 2
    assert outcomes(first, name, 2) == ["registered", "updated"]


def test_a_token_limits_the_name_and_the_skills(first, holder, unique):
    name = unique("agent")
    agent = holder(name, provides=[f"{name}.*"])
    agent.Register(agent=offering(name, f"{name}.a"))
    with refused("PERMISSION_DENIED", "may not provide the skill 'other'"):
        agent.Register(agent=offering(name, "other"))
    with refused("PERMISSION_DENIED", "belongs to"):
        agent.Register(agent=offering("other"))
    with refused("PERMISSION_DENIED"):
        holder("other").Deregister(agent_id=name, instance_id="one")
    assert outcomes(first, name, 4) == ["refused"] * 3 + ["registered"]


def test_only_another_agent_with_the_same_version_conflicts(first, holder, unique):
    old, new, skill = unique("old"), unique("new"), unique("skill")
    text, number = ({"input_schema_json": json.dumps({"type": t})} for t in ("string", "number"))
    first.Register(agent=offering(old, skill, **text))
    with refused("SKILL_CONFLICT") as caught:
        holder(new, provides=[skill]).Register(agent=offering(new, skill, **number))
    assert old not in caught.value.message
    with refused("SKILL_CONFLICT", old):
        first.Register(agent=offering(new, skill, scope="SCOPE_READ_ONLY", **text))
    first.Register(agent=offering(new, skill, version="2.0.0", **number))
    first.Register(agent=offering(old, skill, instance_id="upgraded", **number))


def test_rivals_racing_through_two_replicas_cannot_both_register(first, second, unique):
    def register(client, skill, scope):
        try:
            client.Register(agent=offering(unique("racer"), skill, scope=scope))
        except ReachError as error:
            return error.reason
        return "OK"

    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            skill = [unique("skill")] * 2
            results = pool.map(register, (first, second), skill, ("SCOPE_READ_ONLY", "SCOPE_WRITE"))
            assert sorted(results) == ["OK", "SKILL_CONFLICT"]


def test_an_agent_with_thousands_of_skills_comes_and_goes(first, watch, unique):
    name = unique("large")
    names = {f"{name}.{n}" for n in range(3000)}
    first.Register(agent=offering(name, *names, description="d" * 700))
    until(lambda: name in watch.agents())
    assert names <= watch.known()
    first.Deregister(agent_id=name, instance_id="one")
    until(lambda: name not in watch.agents())
    assert names <= watch.known()


def test_an_agent_with_a_few_very_large_skills_registers(first, watch, unique):
    name = unique("large")
    first.Register(
        agent=offering(name, *(f"{name}.{n}" for n in range(8)), description="d" * 200_000)
    )
    until(lambda: name in watch.agents())
    first.Deregister(agent_id=name, instance_id="one")
    until(lambda: name not in watch.agents())


def test_a_drain_outlasts_registrations_and_needs_all_the_skills(first, second, holder, unique):
    team = unique("team")
    name, owner = f"{team}-agent", holder("owner", roles=[f"owner:{team}.*"])
    first.Register(agent=offering(name, f"{team}.a", f"{team}-private"))
    with refused("PERMISSION_DENIED"):
        owner.Drain(agent_id=name)
    assert [[s.name for s in a.skills] for a in owner.ListAgents().agents] == [[f"{team}.a"]]
    assert not holder("stranger").ListAgents().agents
    second.Register(agent=offering(name, f"{team}.a"))
    owner.Drain(agent_id=name)
    first.Deregister(agent_id=name, instance_id="one")
    first.Register(agent=offering(name, f"{team}.a", instance_id="two"))
    assert [agent.drained for agent in owner.ListAgents().agents] == [True]
    owner.Drain(agent_id=name, undo=True)
    assert [agent.drained for agent in holder(name).ListAgents().agents] == [False]
    with refused("NOT_FOUND"):
        first.Drain(agent_id=unique("typo"))


def test_agents_are_listed_in_pages(first, holder, unique):
    name = unique("paged")
    for n in range(8):
        first.Register(agent=offering(name, name, instance_id=str(n), description="d" * 200_000))
    one = holder(name).ListAgents()
    two = holder(name).ListAgents(page_token=one.next_page_token)
    assert [agent.instance_id for agent in (*one.agents, *two.agents)] == list("01234567")
    assert not two.next_page_token


def test_strict_mode_refuses_other_names_and_hints_only_at_those_on_offer(first, holder, unique):
    name = unique("agent")
    first.apply("skill: {name: sales_analysis, aliases: [revenue_review]}")
    first.apply("settings: {strict_dictionary: true}")
    try:
        for wrong in ("sales_analytics", "revenue_review"):
            with refused("NOT_IN_DICTIONARY", "did you mean 'sales_analysis'"):
                first.Register(agent=offering(name, wrong))
        narrow = holder(name, provides=["sales_analytics"])
        with refused("NOT_IN_DICTIONARY", "add a `skill` document"):
            narrow.Register(agent=offering(name, "sales_analytics"))
        first.Register(agent=offering(name, "sales_analysis"))
    finally:
        first.DeleteDocument(kind="settings", name="mesh")


def test_an_endpoint_is_checked_without_dns(pair, first, unique):
    agent = offering(unique("agent"))
    first.Register(agent=agent | {"endpoint": "http://data-agent.internal:8301"})
    with refused("ENDPOINT_FORBIDDEN", "own services"):
        first.Register(agent=agent | {"endpoint": f"grpc://{pair.second.address}"})


@pytest.mark.parametrize(
    "fields", [{"instance_id": "a/b"}, {"heartbeat_interval_ms": 2**31}, {"endpoint": "host:1"}]
)
def test_a_malformed_registration_is_refused(first, fields):
    with refused("INVALID_ARGUMENT"):
        first.Register(agent=offering("malformed") | fields)


def test_presence_carries_only_ids_and_reaches_any_revision(first, holder, unique):
    name, service = unique("agent"), holder("watcher", roles=["service"])
    with Watch(service, ["TOPIC_PRESENCE"]) as watch:
        first.Register(agent=offering(name, name))
        first.apply(f"route: {{name: {name}, target_skill: {name}}}")
        revision = service.GetRevision(topics=["TOPIC_DOCUMENTS"]).revision
        assert revision > service.GetRevision(topics=["TOPIC_AGENTS"]).revision
        until(lambda: watch.updates[-1].revision >= revision)
        (entry,) = watch.news(name)
    assert [field.name for field, _ in entry.agent.ListFields()] == ["agent_id", "instance_id"]
