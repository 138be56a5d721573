"""A call waits for the one provider that it may use, while others are online."""

import pytest

from tests.support.client import refused
from tests.support.stage import name, state


def leave(agent):
    agent.Deregister(instance_id=agent.instance_id)


def only(*callers):
    return {"allowed_callers": {"callers": callers}}


def by_allowed_callers(stage, other):
    return only(stage.caller.subject), only("somebody_else")


def by_version(stage, other):
    stage.document("route", effect="deny", version=">=2")
    return {"version": "1.0.0"}, {"version": "2.0.0"}


def by_label(stage, other):
    stage.allow(condition="provider.labels.region == 'eu'")
    return tuple({"agent": {"metadata": {"region": region}}} for region in ("eu", "us"))


def by_selector(stage, other):
    stage.allow(labels={"region": "eu"})
    return tuple({"agent": {"metadata": {"region": region}}} for region in ("eu", "us"))


def by_policy(stage, other):
    stage.document("policy", effect="deny", condition=f"provider.id == '{other}'")
    return {}, {}


@pytest.mark.parametrize(
    "tell_apart", [by_allowed_callers, by_version, by_label, by_selector, by_policy]
)
def test_restarting_the_only_provider_that_a_caller_may_use_fails_no_call(stage, tell_apart):
    stage.allow()
    mine, other = name("mine"), name("other")
    usable, forbidden = tell_apart(stage, other)
    stage.attach(other, input_schema_json='{"required": ["pin"]}', **forbidden)
    leave(stage.register(mine, **usable))
    assert "would wait" in stage.caller.Preview(skill=stage.skill).explanation

    task = stage.submit()
    assert state(task) == "pending"
    link = stage.attach(mine, **usable)
    link.finish(link.next())
    ended = stage.ended(task)
    assert (state(ended), ended.agent_id) == ("succeeded", mine)


def test_a_provider_is_awaited_though_another_left_after_it_and_came_back_first(stage):
    leave(stage.register(**only(stage.caller.subject)))
    leave(stage.register(other := name("other"), **only("somebody_else")))
    stage.register(other, **only("somebody_else"))
    assert state(stage.submit()) == "pending"


@pytest.mark.parametrize(
    ("tell_apart", "one_id"), [(by_policy, False), (by_label, False), (by_label, True)]
)
def test_providers_that_declare_the_same_are_awaited_each_for_itself(stage, tell_apart, one_id):
    stage.allow()
    usable, forbidden = tell_apart(stage, other := name("other"))
    leave(stage.register(other if one_id else name("mine"), **usable))
    leave(stage.register(other, **forbidden))
    stage.register(other, **forbidden)
    assert state(stage.submit()) == "pending"


def test_a_provider_that_left_is_not_revealed_to_those_who_could_not_call_it(stage):
    stage.register(**only("one"))
    leave(stage.register(**only("another")))
    with refused("UNKNOWN_SKILL"):
        stage.submit()


@pytest.mark.parametrize("version", ["1.0.0", "2.0.0"])
def test_a_provider_that_comes_back_without_a_caller_is_not_awaited_by_it(stage, version):
    agent = name("agent")
    leave(stage.register(agent, version="1.0.0", **only(stage.caller.subject)))
    stage.register(agent, version=version, **only("somebody_else"))
    with refused("UNKNOWN_SKILL"):
        stage.submit()
