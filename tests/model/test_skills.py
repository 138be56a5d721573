import json

import pytest

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, SCOPE_WRITE, Agent, Skill
from reach_model.skills import check_agent, check_name, conflict, version_of
from tests.support.client import refused


@pytest.mark.parametrize(
    "name", ["库存助手", "weather/run", "ann+x@example.org", "system:serviceaccount:ns:x", "A & B"]
)
def test_ordinary_names_are_accepted(name):
    assert check_name("subject", name) is None


@pytest.mark.parametrize("name", ["", "a*", "a\nb", "a\u202eb", "a\0", " a", "a" * 257])
def test_names_that_could_mislead_are_refused(name):
    with refused("INVALID_ARGUMENT", "the subject "):
        check_name("subject", name)


@pytest.mark.parametrize(
    ("skills", "reason", "message"),
    [
        ([Skill(name="s"), Skill(name="s")], "INVALID_ARGUMENT", "declared twice"),
        ([Skill(name="s", version="new")], "INVALID_ARGUMENT", "not a version"),
        ([Skill(name="s", input_schema_json="{")], "INVALID_ARGUMENT", "input schema"),
        ([Skill(name="s", output_schema_json='{"type":1}')], "INVALID_ARGUMENT", "output schema"),
        ([Skill(name="s", rate_limit=float("nan"))], "INVALID_ARGUMENT", "rate_limit"),
        ([Skill(name="s", description="x" * 300_000)], "TOO_LARGE", "manifest of skill 's'"),
    ],
)
def test_a_bad_declaration_is_refused(skills, reason, message):
    with refused(reason, message):
        check_agent(Agent(agent_id="a", skills=skills))


def test_a_schema_cannot_refer_to_a_file(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    schema = json.dumps({"$ref": (tmp_path / "schema.json").as_uri()})
    with refused("INVALID_ARGUMENT", "input schema"):
        check_agent(Agent(agent_id="a", skills=[Skill(name="s", input_schema_json=schema)]))


def test_a_skill_has_its_own_version_else_its_agents():
    assert version_of(Agent(version="2.0.0"), Skill(version="v1.4")) == "1.4.0"
    assert version_of(Agent(version="2.0.0"), Skill()) == "2.0.0"
    assert version_of(Agent(), Skill()) == "0.0.0"


def test_only_scope_and_the_substance_of_schemas_conflict():
    def taking(**schema):
        return Skill(input_schema_json=json.dumps(schema))

    text = taking(properties={"title": {"type": "string"}}, required=["a", "b"])
    reworded = taking(required=["b", "a"], properties={"title": {"type": "string", "title": "T"}})
    assert conflict(text, reworded) is None
    assert conflict(text, Skill(scope=SCOPE_WRITE)) is None
    assert "input schemas" in conflict(text, taking(properties={}, required=["a", "b"]))
    assert "read_only" in conflict(Skill(), Skill(scope=SCOPE_READ_ONLY))
