"""The checks of `reach apply`, without a mesh."""

import pytest

from reach_model import documents
from reach_model.chain_compile import compile_chain
from reach_model.files import parse_documents
from tests.support.client import refused

MANIFESTS = """
skill:
  - name: find
    scope: read_only
    inputs: {region: {type: string, required: true}, limit: integer}
    outputs:
      total: {type: integer, required: true}
      城市: string
      rows: {type: array, items: {type: object, properties: {to: string}}}
  - name: mail
    inputs: {to: {type: string, required: true}, total: number, 城市: string}
    outputs: {id: string}
  - {name: unmail, inputs: {id: {type: string, required: true}}}
  - {name: unlock, inputs: {pin: {type: string, secret: true}}}
"""
SKILLS = {d.name: documents.parse(d).to_skill() for d in parse_documents(MANIFESTS, "m.yaml")}
INPUTS = "inputs: {region: {type: string, required: true}, to: {type: string, required: true}}"


def compiled(steps, more=INPUTS, **options):
    [document] = parse_documents(f"chain: {{name: c, steps: [{steps}], {more}}}", "c.yaml")
    return compile_chain(documents.parse(document), lambda name, _: SKILLS.get(name), **options)


def test_same_name_and_type_mappings_are_written_out_once():
    chain = compiled("{skill: find}, {skill: mail}")
    find, mail = chain.steps
    assert find.inputs == {"region": "input.region"}
    assert mail.inputs == {
        "to": "input.to",
        "total": "steps.find.total",
        "城市": 'steps.find["城市"]',
    }
    assert (mail.optional, mail.needs, chain.scope) == (("城市",), {"find"}, "write")
    stored = documents.to_document("chain", chain)
    again = compile_chain(documents.parse(stored), lambda name, _: SKILLS[name])
    assert documents.to_document("chain", again) == stored


def test_an_items_own_field_comes_before_the_chains_input():
    chain = compiled("{skill: find}, {skill: mail, for_each: steps.find.rows}")
    assert chain.steps[1].inputs["to"] == "item.to"


def test_a_chain_of_reads_is_read_only():
    assert compiled("{skill: find}").scope == "read_only"


def test_text_and_loop_variables_are_not_references():
    text = "'steps.no' + steps.find.rows.map(item, item.to)[0] // steps.nor"
    chain = compiled(f'{{skill: find}}, {{skill: mail, inputs: {{to: "{text}"}}}}')
    assert chain.steps[1].needs == {"find"}


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("{skill: fnd}", "unknown skill 'fnd'"),
        ("{skill: c}", "cannot call itself"),
        ("{skill: find}, {skill: find}", "two steps have this name"),
        ("{skill: find, after: [mail]}, {skill: mail}", "form a cycle"),
        ("{skill: find}, {skill: mail, after: [fnid]}", "unknown step 'fnid'; did you mean 'find'"),
        ("{skill: find}, {skill: mail, when: steps.find.totl > 1}", "did you mean 'total'"),
        ("{skill: find, inputs: {regoin: input.region}}", "did you mean 'region'"),
        ("{skill: find, inputs: {limit: input.region}}", "expected integer, but `input.region`"),
        ("{skill: find, inputs: {region: size(input.to)}}", "expected string, but .* integer"),
        ("{skill: find, values: {limit: 1.5}}", "expected integer, but its value is number"),
        ("{skill: find, inputs: {region: south}}", "c.yaml:1: .*undeclared reference to 'south'"),
        ("{skill: find, inputs: {region: item}}", "unknown variable 'item'"),
        ("{skill: find, when: input.region}", "`when` must be boolean"),
        ("{skill: find, for_each: input.region}", "`for_each` must be array"),
        ("{skill: find, for_each: '[1]', max_items: 1001}", "max_items"),
        ("{skill: find, when: size(steps) > 0}", "steps.NAME"),
        ("{skill: unmail}", "nothing gives the required 'id'"),
        ("{skill: mail}, {skill: mail, name: b}, {skill: unmail}", "steps.mail.id or steps.b.id"),
        ("{skill: mail, when: 'false'}, {skill: unmail}", "may be skipped"),
        ("{skill: find, compensate: unmail}", "compensate: nothing gives the required 'id'"),
        ("{skill: mail, compensate: {skill: unmail, inputs: {id: output.di}}}", "field 'di'"),
        ("{skill: unlock, inputs: {pin: input.to}}", "declare input.to with `secret: true`"),
    ],
)
def test_a_wrong_chain_is_refused_with_its_cause(steps, cause):
    with refused("INVALID_DOCUMENT", cause):
        compiled(steps)


def test_a_chain_cannot_claim_to_be_read_only():
    with refused("INVALID_DOCUMENT", "'mail' writes"):
        compiled("{skill: mail}", f"scope: read_only, {INPUTS}")


def test_one_message_lists_several_problems():
    with refused("INVALID_DOCUMENT", "step 'find': .*limt.*; step 'unmail': nothing gives"):
        compiled("{skill: find, values: {limt: 1}}, {skill: unmail}")


def test_only_an_applied_chain_may_loop():
    steps = "{skill: find, when: '[1].all(n, n > 0)'}"
    compiled(steps)
    with refused("INVALID_DOCUMENT", "only an applied chain"):
        compiled(steps, trusted=False)
