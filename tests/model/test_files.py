import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentreach.v1.common_pb2 import SCOPE_READ_ONLY, SCOPE_WRITE, Document, Skill
from agentreach.wire.errors import ReachError
from reach_model.documents import canonical, concerns, parse
from reach_model.files import load_documents, parse_documents
from tests.support.client import refused

ROUTE = """route:
  name: reads
  description: 周报 📦
  source: reporter
  target_skill: forecast
  fallback_action: return_error
  timeout_ms: 10000
"""
SKILL = """name: track
version: 1.10
scope: read_only
aliases: [trace]
metadata: {tags: [parcel], read_timeout: 1.5}
inputs:
  code: {type: string, required: yes}
  country: {type: string, enum: [no, 1.10, 007], default: no}
  days: {type: integer, default: "3", minimum: "1"}
  address:
    type: object
    properties:
      street: {type: string, required: true}
policy: {allow_parallel: no, timeout_ms: 3000}
"""
ISSUER = """issuer:
  name: cluster
  issuer: https://id.example
  audience: reach
  jwks_url: https://id.example/keys
  algorithms: [rs256]
  identities:
    - {match: "system:serviceaccount:billing:*", roles: ["owner:billing.*"]}
"""


def one(text):
    [document] = parse_documents(text, "f.yaml")
    return document


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + ROUTE,
        ROUTE.replace("\n", "\r\n"),
        "---\n\n" + ROUTE + "\n---\n",
        ROUTE.replace("route", "Route").replace("target_skill", "targetSkill"),
        ROUTE.replace("return_error", "Return-Error").replace("source", "SOURCE"),
        ROUTE.replace("10000", '"10000"').replace("reporter", '" reporter "'),
        ROUTE.replace("source: reporter", "<<: {source: reporter, name: other}"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(saved, tmp_path):
    (tmp_path / "f.yaml").write_bytes(saved.encode())
    assert load_documents(tmp_path / "f.yaml") == [one(ROUTE)]


def test_json_with_tabs_and_escaped_emoji_equals_its_yaml():
    text = json.dumps([{"route": json.loads(one(ROUTE).body_json)}], indent="\t")
    assert parse_documents(text, "f.json") == [one(ROUTE)]


def test_a_directory_gives_its_visible_files_in_order(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.yaml").write_text(ROUTE + "---\nsettings: {strict_dictionary: yes}", "utf-8")
    (tmp_path / "sub" / "b.YML").write_text(SKILL)
    (tmp_path / ".hidden.yaml").write_text("{")
    (tmp_path / "notes.txt").write_text("{")
    assert [each.name for each in load_documents(tmp_path)] == ["reads", "mesh", "track"]

    (tmp_path / "c.yaml").write_text(ROUTE, "utf-8")
    with refused("INVALID_DOCUMENT", r"c.yaml:1: duplicate route 'reads', first at .*a.yaml:1"):
        load_documents(tmp_path)


def test_unreadable_files_are_named(tmp_path):
    with refused("INVALID_DOCUMENT", "gone.yaml: No such file"):
        load_documents(tmp_path / "gone.yaml")
    (tmp_path / "old.yaml").write_bytes(ROUTE.encode("gb18030"))
    with refused("INVALID_DOCUMENT", "old.yaml:3: it is not UTF-8"):
        load_documents(tmp_path)
    with refused("INVALID_DOCUMENT", "f.json:2: malformed JSON"):
        parse_documents('{"route":\n{,}}', "f.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROUTE + "  priorty: 1", ":8: .*did you mean 'priority'"),
        (ROUTE + "  source: other", ":8: duplicate key 'source', first on line 4"),
        (ROUTE + "  Source: other", ":8: .*given twice"),
        (ROUTE + ROUTE, ":8: duplicate key 'route'.*---"),
        (ROUTE + "  condition: context.mode ==", ":8: .*does not compile"),
        (ROUTE + "  condition: caller.name == 'a'", ":8: .*the variables are caller.id"),
        (ROUTE + "  condition: 1 + 1", ":8: .*not true or false"),
        (ROUTE + "  condition: ! has(payload.x)", ":8: put quotes"),
        (ROUTE + "  condition:", ":8: .*no value"),
        (ROUTE + "  effect: alow", ":8: .*did you mean 'allow'"),
        (ROUTE + "  version: latest", ":8: .*not a version range"),
        (ROUTE + "  versions: {1: 0}", ":8: .*above 0"),
        (ROUTE + "  priority: true", ":8: .*whole number"),
        (ROUTE + "\tpriority: 1", ":8: .*not tabs"),
        (ROUTE.replace("10000", "10.000"), ":7: .*whole number, not 10.000"),
        (ROUTE.replace(" reporter", ""), ":4: .*no value"),
        (ROUTE.replace("reporter", "*"), ":4: .*put quotes"),
        (ROUTE.replace("source: ", "source:\xa0"), ":[45]: .*plain space"),
        (ROUTE.replace("  ", ""), ":1: put these fields, indented"),
        (ROUTE.replace("route:", "routes:"), ":1: .*did you mean 'route'"),
        ("policy: {name: p, target_skill: s}", ":1: .*'effect' is missing"),
        (SKILL.replace("minimum", "minimun"), ":9: .*did you mean 'minimum'"),
        (SKILL.replace('"3"', "0"), ":9: .*default does not fit"),
        (SKILL + "allowed_callers:", ":15: .*no value"),
        ("name: s\ninput_schema: {$ref: 'other.json'}", ":2: .*not a usable JSON Schema"),
        (ISSUER.replace("rs256", "HS256"), ":6: .*unknown value 'HS256'"),
        (ISSUER.replace("https://id.example/", "http://id.example/"), ":5: .*https"),
        (ISSUER.replace("owner:", "root:"), ":8: .*unknown role"),
        ("[" * 60 + "]" * 60, ":1: it is nested over"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), ".*aliases"),
        ("# nothing", ": there are no documents"),
    ],
    ids=range(31),
)
def test_a_fault_is_named_with_its_line(text, message):
    with refused("INVALID_DOCUMENT", "f.yaml" + message):
        parse_documents(text, "f.yaml")


def test_a_manifest_becomes_a_declaration_with_yaml_traps_read_as_meant():
    skill = parse(one(SKILL)).to_skill()
    assert (skill.version, skill.scope, skill.read_timeout_ms) == ("1.10.0", SCOPE_READ_ONLY, 1500)
    assert skill.HasField("allow_parallel")
    assert not skill.allow_parallel
    street = {"street": {"type": "string"}}
    assert json.loads(skill.input_schema_json) == {
        "type": "object",
        "required": ["code"],
        "properties": {
            "code": {"type": "string"},
            "country": {"type": "string", "enum": ["no", "1.10", "007"], "default": "no"},
            "days": {"type": "integer", "default": 3, "minimum": 1},
            "address": {"type": "object", "properties": street, "required": ["street"]},
        },
    }


def test_a_manifest_overrides_only_what_it_states():
    document = parse(one("skill: {name: s, version: 1, idempotent: false, allowed_callers: []}"))
    kept = {"name": "s", "version": "2.0.0", "scope": SCOPE_READ_ONLY, "tags": ["a"]}
    declared = Skill(**kept, idempotent=True, allowed_callers={"callers": ["*"]})
    assert document.override(declared) == Skill(**kept, allowed_callers={})
    assert document.to_skill().scope == SCOPE_WRITE


@pytest.mark.parametrize(
    ("text", "names"), [(ROUTE, ["forecast"]), (SKILL, ["track", "trace"]), (ISSUER, ["*"])]
)
def test_a_loaded_document_is_canonical_and_says_what_it_concerns(text, names):
    assert canonical(one(text)) == one(text)
    assert concerns(one(text)) == names


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("route", '{"name": "other", "target_skill": "s"}'),
        ("route", '{"target_skill": "a", "target_skill": "b"}'),
        ("route", "["),
        ("rout", "{}"),
    ],
)
def test_a_document_sent_without_a_file_is_checked_too(kind, body):
    with refused("INVALID_DOCUMENT", "document 'r'"):
        parse(Document(kind=kind, name="r", body_json=body))


_WORDS = st.sampled_from(
    [
        "type",
        "required",
        "properties",
        "items",
        "default",
        "enum",
        "string",
        "object",
        "inputs",
        "input_schema",
        "versions",
        "version",
        "labels",
        "condition",
        "policy",
        "metadata",
        "tags",
        "aliases",
        "minimum",
        "$ref",
        "1",
        "-",
        "identities",
    ]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(_WORDS, _VALUES)
def test_any_value_is_loaded_stably_or_refused_clearly(key, value):
    for content in (
        {"name": "s", key: value},
        {"name": "s", "inputs": {"field": {key: value}}},
        {"route": {"name": "r", "target_skill": "s", key: value}},
    ):
        try:
            [document] = parse_documents(json.dumps(content), "f.json")
        except ReachError as error:
            document, message = None, error.message
        assert canonical(document) == document if document else message.startswith("f.json:1: ")
