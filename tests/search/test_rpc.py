"""Search and DescribeSkill on the shared mesh, which has no model."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentreach.v1.router_pb2 import SEARCH_MODE_LEXICAL
from reach_cli.main import run
from tests.support.client import refused
from tests.support.stage import name


def found(client, query, **fields):
    return [skill.name for skill in client.Search(query=query, **fields).skills]


def publish(stage, skill, description, **fields):
    fields.setdefault("allowed_callers", [stage.caller.subject])
    stage.admin.apply(json.dumps({"skill": {"name": skill, "description": description, **fields}}))


def test_an_applied_manifest_is_found_offline_and_then_online(stage):
    publish(stage, stage.skill, "Tunes zithers", inputs={"pitch": "number"})

    answer = stage.caller.Search(query="tuning a zither")
    assert [(each.name, each.online) for each in answer.skills] == [(stage.skill, False)]
    assert (answer.mode, answer.indexing) == (SEARCH_MODE_LEXICAL, False)
    assert answer.notice == "searched by words alone: REACH_SEARCH_MODEL is off"
    assert "pitch" in stage.caller.DescribeSkill(name=stage.skill).listing.skill.input_schema_json

    stage.register()
    assert stage.caller.Search(query="zither").skills[0].online


def test_rights_take_effect_at_the_next_search(stage):
    stage.register(description="Polishes theremins")
    assert found(stage.caller, "theremin") == []
    route = stage.allow(source=stage.caller.subject)
    assert found(stage.caller, "theremin") == [stage.skill]
    assert found(stage.admin, "theremin", source=stage.caller.subject) == [stage.skill]
    stage.admin.DeleteDocument(kind="route", name=route)
    assert found(stage.caller, "theremin") == []
    for skill in (stage.skill, name("absent")):
        with refused("UNKNOWN_SKILL", "can find no skill named"):
            stage.caller.DescribeSkill(name=skill)


def test_hidden_skills_change_nothing_in_an_answer(stage):
    """Denies the caller what other tests have opened to everyone."""
    me = stage.caller.subject
    stage.document("route", name=name("deny"), source=me, target_skill="*", effect="deny")
    stage.document(
        "route", name=name("own"), source=me, target_skill=f"{stage.skill}*", priority=1000
    )
    publish(stage, f"{stage.skill}_a", "Counts ocelots and wombats")
    publish(stage, f"{stage.skill}_b", "Feeds ocelots")
    before = stage.caller.Search(query="ocelot wombat merger")
    assert len(before.skills) == 2

    for _ in range(4):
        publish(stage, name("hidden"), "The secret wombat merger " * 9, allowed_callers=[])

    assert stage.caller.Search(query="ocelot wombat merger") == before


def test_a_local_tool_is_found_by_its_agent_alone_under_the_name_it_calls(stage):
    owner = name("owner")
    local = {"name": f"{owner}:{stage.skill}", "local_to": owner, "description": "Oils gondolas"}
    stage.register(description="Rents gondolas", allowed_callers={"callers": [owner]})
    agent = stage.register(owner, skills=[local])

    results = agent.Search(query="gondola").skills
    assert [(each.name, each.description) for each in results] == [(stage.skill, "Oils gondolas")]
    assert found(stage.caller, "gondola") == []


def test_many_new_callers_at_once_are_all_answered(stage):
    prefix = name("crowd")
    skills = [{"name": name("filler"), "description": "Herds yaks"} for _ in range(200)]
    skills[0]["allowed_callers"] = {"callers": [f"{prefix}*"]}
    stage.register(skills=skills)
    callers = [stage.client(f"{prefix}{number}") for number in range(20)]
    with ThreadPoolExecutor(len(callers)) as pool:
        answers = list(pool.map(lambda caller: found(caller, "yak"), callers))
    assert answers == [[skills[0]["name"]]] * len(callers)


def test_a_private_providers_text_is_not_matched(stage):
    mine = {"callers": [stage.caller.subject]}
    stage.register(version="1.0.0", description="Waxes kayaks", allowed_callers=mine)
    stage.register(version="2.0.0", description="Hides doubloons", allowed_callers={"callers": []})

    assert found(stage.caller, "doubloons") == []
    assert [each.version for each in stage.caller.Search(query="kayak").skills] == ["1.0.0"]
    assert found(stage.admin, "doubloons") == [stage.skill]


@pytest.mark.parametrize(
    ("request_fields", "reason", "cause"),
    [
        ({"query": " \n"}, "INVALID_ARGUMENT", "empty"),
        ({"query": "a" * 4001}, "TOO_LARGE", "4,000"),
        ({"query": "a", "top_k": 101}, "INVALID_ARGUMENT", "100"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(admin, request_fields, reason, cause):
    with refused(reason, cause):
        admin.Search(**request_fields)


def test_the_command_prints_a_table_or_json(stage, mesh, monkeypatch, capsys):
    for number in range(7):
        publish(stage, f"{stage.skill}_{number}", "Shears alpacas \x1b[31m")
    for variable, value in mesh.env.items():
        monkeypatch.setenv(variable, value)

    assert run(["search", "shear", "an", "alpaca", "--as", stage.caller.subject]) == 0
    out, err = capsys.readouterr()
    assert (out.count(stage.skill), out.count("offline"), "\x1b" in out) == (5, 5, False)
    assert "words alone" in err

    assert run(["search", "alpaca", "-k", "7", "--json"]) == 0
    assert [each["online"] for each in json.loads(capsys.readouterr().out)] == [False] * 7
