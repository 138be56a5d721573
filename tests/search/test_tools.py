"""Skills as a model's tools, and its calls run on the mesh."""

import json
import re
from types import SimpleNamespace

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach_sdk import Agent, AsyncAgent, SkillSummary
from agent_reach_sdk._tools import ToolCall, tool_name
from tests.support.client import refused
from tests.support.stage import name


@pytest.fixture(scope="module")
def shop(mesh):
    shop = SimpleNamespace(caller=name("caller"), skill=f"{name('shop')}.称重/quince")
    with Agent(agent_id=name("grocer")) as grocer:

        @grocer.skill(shop.skill, allowed_callers=[shop.caller], avoid_when="it is a pear")
        def weigh(count: int) -> dict:
            """Weighs quinces."""
            return {"grams": 300 * count}

        grocer.connect(mesh.address, token=mesh.admin_token).register()
        yield shop


@pytest.fixture(scope="module")
def caller(mesh, shop):
    with Agent(agent_id=shop.caller) as agent:
        yield agent.connect(mesh.address, token=mesh.admin_token)


def openai_call(tool, arguments):
    return SimpleNamespace(id="call_1", function=SimpleNamespace(name=tool, arguments=arguments))


def test_an_openai_tool_call_runs_its_skill(caller, shop):
    skills = caller.search_skills("weigh a quince", top_k=1)
    (tool,) = skills.openai_tools()
    assert (skills.mode, skills[0].name, skills[0].online) == ("lexical", shop.skill, True)
    assert tool["function"]["description"] == "Weighs quinces.\nAvoid when: it is a pear"
    assert tool["function"]["parameters"]["required"] == ["count"]

    reply = caller.run_tool_call(openai_call(tool["function"]["name"], '{"count": 2}'), skills)

    assert reply == {"role": "tool", "tool_call_id": "call_1", "content": '{"grams":600}'}
    assert caller.describe_skill(shop.skill).skill.avoid_when == "it is a pear"


async def test_an_anthropic_tool_use_runs_its_skill(mesh, shop):
    async with AsyncAgent(agent_id=shop.caller) as agent:
        await agent.connect(mesh.address, token=mesh.admin_token)
        skills = await agent.search_skills("quince")
        block = {"type": "tool_use", "id": "toolu_1", "name": skills.anthropic_tools()[0]["name"]}

        good = await agent.run_tool_call(block | {"input": {"count": 1}}, skills)
        bad = await agent.run_tool_call(block | {"input": {"count": "many"}}, skills)
        assert (await agent.describe_skill(shop.skill)).agent_ids

    reply = {"type": "tool_result", "tool_use_id": "toolu_1"}
    assert good == reply | {"content": '{"grams":300}', "is_error": False}
    assert (bad["is_error"], json.loads(bad["content"])["error"]) == (True, "INVALID_INPUT")


def test_a_models_mistakes_go_back_to_the_model(caller, shop):
    skills, tool = caller.search_skills("quince"), tool_name(shop.skill)
    broken = caller.run_tool_call(openai_call(tool, '{"count": '), skills)
    not_offered = caller.run_tool_call(openai_call(tool, '{"count": 1}'), [])

    assert "arguments" in json.loads(broken["content"])["message"]
    assert json.loads(not_offered["content"])["error"] == "UNKNOWN_SKILL"
    with refused("INVALID_ARGUMENT", "tool_use block"):
        caller.run_tool_call({"type": "text", "text": "Hello"}, skills)


@given(st.text("a._/-天", min_size=1, max_size=256), st.text("a._/-天", min_size=1))
def test_tool_names_are_legal_and_distinct(one, other):
    skills = {one, other, tool_name(one), one + "a"}
    tools = {tool_name(skill) for skill in skills}
    assert len(tools) == len(skills)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool) for tool in tools)


def test_a_skill_that_takes_no_object_gets_one_parameter():
    schema = {"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}}
    skill = SkillSummary("add", input_schema=schema)
    validator = jsonschema_rs.validator_for(skill.anthropic_tool()["input_schema"])

    assert (validator.is_valid({"input": [1]}), validator.is_valid({"input": ["1"]})) == (
        True,
        False,
    )
    call = ToolCall(openai_call("add", '{"input": [1]}'))
    assert call.skill_and_payload([skill]) == ("add", [1])
