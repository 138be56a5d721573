"""Manifests from files and classes, and what they ask the mesh to do with outputs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach_sdk import Agent, BaseSkill
from agent_reach_sdk._base_skill import offerings
from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from reach_agents.host.files import read_manifest, read_sharing
from reach_model.documents import parse
from reach_model.files import parse_documents
from reach_model.outputs import MIN_OUTPUT_LEN, normalized, shortened
from reach_model.schemas import compile_schema
from reach_model.skills import check_agent
from tests.host.trees import shared, tool, write
from tests.support.client import refused


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ('\ufeff {"a": [1]}\r\n', {"a": [1]}),
        ("\x1b[31mred\x1b[0m\x00\r\n\tline\rend", "red\n\tline\nend"),
        ("page\fbreak\vline", "page\nbreak\nline"),
        ("\x1b]0;title\x07\x1b]8;;file:a\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("123", 123),
        *((same, same) for same in ("1.10", "007", "1e999", "[1e999]", "NaN", "", "{no", "👩‍🔬")),
        ({"kept": "\x00\r\n"}, {"kept": "\x00\r\n"}),
    ],
)
def test_text_is_cleaned_and_parsed_without_losing_anything_visible(text, output):
    assert json.loads(normalized(jsontext.dumps(text))) == output


def test_text_stays_text_where_the_schema_wants_text():
    assert normalized('"123"', compile_schema('{"type": "string"}')) == '"123"'


def test_a_default_that_its_own_schema_refuses_is_not_filled_in():
    fields = {
        "city": {"type": "string", "default": None},
        "days": {"$ref": "#/$defs/count", "default": "5"},
        "unit": {"type": "string", "default": "C"},
    }
    schema = {"properties": fields, "required": ["id"], "$defs": {"count": {"type": "integer"}}}
    filled, text = compile_schema(json.dumps(schema)).fill({"id": 1}, '{"id": 1}')
    assert filled == json.loads(text) == {"id": 1, "unit": "C"}


LONG_TEXTS = st.text('a长"\\\n\0😀', min_size=1).map(lambda text: text * 150)


@given(LONG_TEXTS | st.tuples(LONG_TEXTS), st.integers(MIN_OUTPUT_LEN, 150))
def test_a_shortened_output_is_marked_json_within_the_limit(value, limit):
    whole = jsontext.dumps(value)
    text = shortened(whole, limit)
    cut = json.loads(text)
    assert len(text) <= limit
    assert cut["truncated"] is True
    assert (value if isinstance(value, str) else whole).startswith(cut.get("preview", ""))


def test_an_operation_keeps_its_skills_limits_but_not_its_scope():
    manifest = """
    name: notes
    scope: read_only
    depends_on: [storage]
    examples: [Show my notes]
    policy: {require_permission: true, timeout_ms: 100}
    operations:
      delete: {policy: {Timeout-Ms: 900}}
    """
    run, delete = (parse(each).to_skill() for each in parse_documents(manifest, "skill.yaml"))
    assert (run.name, run.scope, run.timeout_ms) == ("notes", common_pb2.SCOPE_READ_ONLY, 100)
    assert run.examples[0].description == "Show my notes"
    assert (delete.name, delete.scope) == ("notes/delete", common_pb2.SCOPE_WRITE)
    assert (delete.timeout_ms, delete.require_permission) == (900, True)
    assert delete.depends_on == ["storage"]


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        ("operations:\n  a:\n    scpoe: write", "yaml:4: unknown field 'scpoe'"),
        ("operations:\n  a:\n    scope: all", "yaml:4: skill.scope"),
        ("inputs: {n: integer}\nexamples:\n- input: {n: x}", "yaml:4: .*does not fit"),
        ("max_output_len: 5", "yaml:2: skill.max_output_len"),
    ],
)
def test_a_fault_in_a_manifest_names_its_line(rest, problem):
    with refused("INVALID_DOCUMENT", problem):
        parse_documents(f"name: notes\n{rest}", "skill.yaml")


def test_yaml_and_a_function_definition_give_the_same_manifest(tmp_path):
    parameters = {"type": "object", "properties": {"n": {"type": "integer"}}}
    function = {"name": "count", "description": "Counts.", "parameters": parameters}
    files = {
        "skill.yaml": "name: count\ndescription: Counts.\ninputs: {n: integer}",
        "bare.json": "\ufeff" + json.dumps(function, indent=1).replace("\n", "\r\n"),
        "wrapped.json": {"type": "function", "function": function | {"strict": True}},
    }
    write(tmp_path, files)
    skills = [read_manifest(tmp_path / name)[0].to_skill() for name in files]
    for skill in skills:
        assert (skill.name, skill.description) == ("count", "Counts.")
        assert json.loads(skill.input_schema_json) == parameters


@pytest.mark.parametrize(
    "content",
    [
        "",
        '["*"]',
        '{"enabled": false, "enabled": true, "allowed_callers": ["*"]}',
        {"enabled": 1, "allowed_callers": ["*"]},
        {"enabled": True, "allowed_callers": "*"},
        {"enabled": True, "allowed_callers": None},
        {"enabled": True, "allowed_caller": ["*"]},
        {"enabled": True},
        {"allowed_callers": ["*"]},
    ],
)
def test_a_malformed_callable_json_is_refused_by_name(tmp_path, content):
    write(tmp_path, {"callable.json": content})
    with refused("INVALID_DOCUMENT", r"callable\.json:"):
        read_sharing(tmp_path / "callable.json")


def test_nobody_can_register_a_local_tool_for_another_agent():
    for name, owner in (("bob:read", "bob"), ("bob:read", "eve"), ("read", "eve")):
        skill = common_pb2.Skill(name=name, local_to=owner)
        with refused("INVALID_ARGUMENT", "local tool"):
            check_agent(common_pb2.Agent(agent_id="eve", skills=[skill]))


def test_check_lists_what_loads_and_reports_the_rest(reach, tmp_path):
    uses_helper = "import helper\nassert helper.NAME == {!r}\ndef execute(args, context): pass"
    files = {
        **tool("tools/a_exits", "import os; os._exit(1)"),
        **tool("tools/b", uses_helper.format("b")),
        "tools/b/helper.py": "NAME = 'b'",
        **tool("tools/c", uses_helper.format("c")),
        "tools/c/helper.py": "NAME = 'c'",
        **tool("tools/d_empty", "pass"),
        **tool("tools/_draft", "pass"),
        **tool("toolsets/set/e", sharing=shared("*")),
        "toolsets/set/Callable.JSON": "{",
        "toolsets/set/deeper/g/skill.yaml": "name: g",
        "toolsets/set/deeper/g/handler.py": "def run(): pass",
        **tool("toolsets/shallow"),
        "z/skill.yaml": "name: b",
        "z/handler.py": "def run(): pass",
        **tool("skills/tools/f"),
        "commands/help/config.json": {"usage": "/help"},
    }
    write(tmp_path, files)
    result = reach("host", tmp_path, "--check", "--json", status=1)
    callers = {each["name"]: each["allowed_callers"]["callers"] for each in result.json}
    assert callers == {"b": [], "c": [], "set.e": [], "f": []}
    reported = [line.split(f"{tmp_path}/")[1].split(":")[0] for line in result.err.splitlines()]
    assert sorted(reported) == [
        "tools/a_exits/handler.py",
        "tools/d_empty/handler.py",
        "toolsets/set/Callable.JSON",
        "toolsets/set/deeper/g",
        "toolsets/shallow",
        "z",
    ]


def test_folders_and_handlers_in_another_case_mean_the_same(reach, tmp_path):
    files = {
        **tool("Tools/a", sharing=shared("*")),
        **tool("Skills/AGENTS/Bob"),
        **tool("Skills/AGENTS/Bob/Tools/pen"),
        "Toolsets/set/callable.json": {"enabled": False},
        "Toolsets/set/b/SKILL.YAML": "name: b\nallowed_callers: ['*']",
        "Toolsets/set/b/HANDLER.PY": "def run(): pass",
    }
    write(tmp_path, files)
    skills = {each["name"]: each for each in reach("host", tmp_path, "--check", "--json").json}
    assert skills.keys() == {"a", "call_Bob", "Bob:pen", "set.b"}
    assert skills["set.b"]["allowed_callers"]["callers"] == []


def test_check_reports_inputs_on_which_manifest_and_handler_disagree(reach, tmp_path):
    handlers = {
        "fits": "def run(city, days): pass",
        "takes_any": "def run(city, **rest): pass",
        "takes_fewer": "def run(city): pass",
        "needs_more": "def run(city, days, unit): pass",
    }
    inputs = "inputs: {city: {required: true}, days: {default: 1}}"
    for name, handler in handlers.items():
        files = {"skill.yaml": f"name: {name}\n{inputs}", "handler.py": handler}
        write(tmp_path / name, files)
    needs, takes = reach("host", tmp_path, "--check", status=1).err.splitlines()
    assert "needs_more/handler.py: 'needs_more' needs the input 'unit'" in needs
    assert "takes_fewer/handler.py: 'takes_fewer' has no parameter for the input 'days'" in takes


def test_a_base_skill_may_state_its_policy_as_a_manifest_does():
    class Guarded(Notes):
        policy = {"require_permission": True, "timeout_ms": 900}  # noqa: RUF012

    for _, fields in offerings(Guarded()).values():
        assert (fields["require_permission"], fields["timeout_ms"]) == (True, 900)
    Guarded.policy = {"require_permision": True}
    with refused("INVALID_ARGUMENT", "require_permision"):
        Guarded.manifest()


class Notes(BaseSkill):
    name = "jotter"
    description = "Keeps notes."
    scope = "read_only"
    operations = ("erase",)

    async def run(self, limit: int = 2) -> str:
        return json.dumps(["note"] * limit)

    def erase(self, title: str) -> dict:
        """Erases a note."""
        return {"erased": title}


def test_a_base_skill_is_offered_and_a_plain_handlers_text_is_left_alone(mesh, call, admin):
    assert Notes.manifest()["parameters"]["properties"]["limit"]["default"] == 2
    with Agent("noter").connect(mesh.address, token=mesh.admin_token) as noter:
        noter.add_skill(Notes())
        noter.skill("digits")(lambda: "123")
        noter.register()
        assert call("main", "jotter") == ["note", "note"]
        assert call("main", "jotter/erase", {"title": "a"}) == {"erased": "a"}
        assert call("main", "digits") == "123"
        erase = admin.DescribeSkill(name="jotter/erase").listing.skill
        assert erase.description == "Erases a note."
        assert erase.scope != common_pb2.SCOPE_READ_ONLY
