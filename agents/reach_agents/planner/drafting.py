"""What the model is asked, and how its answers become a chain that passes the checks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_agents.planner.model import Unusable
from reach_model.chain import Chain
from reach_model.chain_compile import compile_chain
from reach_model.chain_expressions import path_text
from reach_model.documents import parse

MAX_STEPS = 8
MAX_REASON_CHARS = 200

ORDERING = """\
You turn a request into steps. Each step runs one of the given skills.
Use as few steps as will do. If a skill marked ready_made does the whole request, use it alone.
For each step give: skill; reason, one short sentence; text, the exact words of the request that \
this step is about; uses, the numbers of earlier steps whose results it needs (the first step is 1).
If no skill fits the request, give no steps. If there are errors, they are from your last try."""

EXTRACTING = """\
You fill in the arguments of one skill from a short text.
Under values, give the arguments that the text states. Do not invent any.
Under inputs, name for each argument that comes from an earlier step which result it is.
If there are errors, they are from the last try."""

REPAIRING = """\
A call to a skill was refused because of its arguments. Correct them so that they fit the schema.
Change as little as you can, and keep their meaning."""


@dataclass(frozen=True)
class Offered:
    name: str
    description: str = ""
    scope: str = "write"
    ready_made: bool = False
    input_schema: Any = None
    output_schema: Any = None

    def to_skill(self) -> common_pb2.Skill:
        return common_pb2.Skill(
            name=self.name,
            scope=common_pb2.SCOPE_READ_ONLY
            if self.scope == "read_only"
            else common_pb2.SCOPE_WRITE,
            input_schema_json=jsontext.dumps(self.input_schema) if self.input_schema else "",
            output_schema_json=jsontext.dumps(self.output_schema) if self.output_schema else "",
        )


class _Chosen(msgspec.Struct):
    skill: str
    reason: str
    text: str = ""
    uses: list[int] = []


class _Order(msgspec.Struct):
    steps: list[_Chosen]


class _Arguments(msgspec.Struct):
    values: dict[str, Any] = {}
    inputs: dict[str, str] = {}


@dataclass(frozen=True)
class Step:
    name: str
    skill: Offered
    reason: str
    text: str
    uses: tuple[Step, ...]

    @property
    def takes_arguments(self) -> bool:
        schema = self.skill.input_schema
        return bool(_properties(schema)) or not isinstance(schema, dict)

    @property
    def sources(self) -> list[str]:
        """The earlier results that an argument may come from."""
        return [
            path_text("steps", used.name, *field)
            for used in self.uses
            for field in [(), *((name,) for name in _properties(used.skill.output_schema))]
        ]


def ordering_facts(request: str, skills: Sequence[Offered]) -> dict[str, Any]:
    def summary(skill: Offered) -> dict[str, Any]:
        return {
            "name": skill.name,
            "description": skill.description,
            "takes": list(_properties(skill.input_schema)),
            "gives": list(_properties(skill.output_schema)),
            **({"ready_made": True} if skill.ready_made else {}),
        }

    return {"skills": [summary(skill) for skill in skills], "request": request}


def ordering_schema(request: str, skills: Sequence[Offered]) -> dict[str, Any]:
    """Everything has a bound, since a small model may otherwise never stop."""
    most = min(MAX_STEPS, 2 * len(skills))
    step = {
        "skill": {"enum": [skill.name for skill in skills]},
        "reason": {"type": "string", "maxLength": MAX_REASON_CHARS},
        "text": {"type": "string", "maxLength": min(len(request), 1_000)},
        "uses": {"type": "array", "items": {"enum": [*range(1, most)]}, "maxItems": most - 1},
    }
    steps = {"type": "array", "items": _object(step, required=True), "maxItems": most}
    return _object({"steps": steps}, required=True)


def read_order(answer: Any, request: str, skills: Sequence[Offered]) -> list[Step]:
    offered = {skill.name: skill for skill in skills}
    chosen_steps = _shaped(answer, _Order).steps
    if len(chosen_steps) > MAX_STEPS:
        raise Unusable(f"a plan has at most {MAX_STEPS} steps")
    steps: list[Step] = []
    for number, chosen in enumerate(chosen_steps, 1):
        if chosen.skill not in offered:
            raise Unusable(f"step {number}: {chosen.skill[:100]!r} is not one of the skills")
        if wrong := [used for used in chosen.uses if not 0 < used < number]:
            raise Unusable(f"step {number} uses step {wrong[0]}, which does not come before it")
        name = f"s{number}_{re.sub('[^A-Za-z0-9]+', '_', chosen.skill)[:40]}"
        # Words that the model made up must not become arguments.
        text = chosen.text if chosen.text and chosen.text.lower() in request.lower() else request
        uses = tuple(steps[used - 1] for used in sorted(set(chosen.uses)))
        steps.append(
            Step(name, offered[chosen.skill], chosen.reason[:MAX_REASON_CHARS], text, uses)
        )
    return steps


def extracting_facts(step: Step) -> dict[str, Any]:
    earlier = {used.name: used.skill.description for used in step.uses}
    return {
        "skill": step.skill.name,
        "description": step.skill.description,
        "arguments": step.skill.input_schema,
        **({"earlier_steps": earlier} if earlier else {}),
        "text": step.text,
    }


def extracting_schema(step: Step) -> dict[str, Any]:
    declared = step.skill.input_schema
    fields, source = _properties(declared), {"enum": step.sources}
    parts: dict[str, Any] = {"values": _object(fields) if fields else {"type": "object"}}
    if step.uses:
        anything = {"type": "object", "additionalProperties": source}
        parts["inputs"] = _object(dict.fromkeys(fields, source)) if fields else anything
    elif fields:
        parts["values"]["required"] = declared.get("required", [])
    return _with_definitions(_object(parts, required=True), declared)


def repairing_schema(input_schema: Any) -> dict[str, Any]:
    return _with_definitions(_object({"payload": input_schema or {}}, required=True), input_schema)


def to_chain(steps: Sequence[Step], answers: Sequence[Any]) -> dict[str, Any]:
    """The compiled steps. A write waits for all before it, and all after it wait for the write."""
    written = []
    for number, (step, answer) in enumerate(zip(steps, answers, strict=True)):
        arguments = _shaped(answer, _Arguments)
        if foreign := set(arguments.inputs.values()).difference(step.sources):
            raise Unusable(f"step {number + 1}: {min(foreign)[:100]!r} is not an earlier result")
        after = [
            earlier.name
            for earlier in steps[:number]
            if earlier in step.uses or "write" in (step.skill.scope, earlier.skill.scope)
        ]
        values = {
            name: each for name, each in arguments.values.items() if name not in arguments.inputs
        }
        fields = {"name": step.name, "skill": step.skill.name, "reason": step.reason}
        written.append(fields | {"after": after, "values": values, "inputs": arguments.inputs})
    skills = {step.skill.name: step.skill.to_skill() for step in steps}
    try:
        body = jsontext.dumps({"name": "plan", "steps": written})
        chain = parse(common_pb2.Document(kind="chain", name="plan", body_json=body))
        assert isinstance(chain, Chain)
        compiled = compile_chain(chain, lambda name, version: skills.get(name), trusted=False)
    except ReachError as error:
        raise Unusable(error.message) from None
    flow: dict[str, Any] = jsontext.loads(compiled.flow_json())
    return flow


def _shaped[T](answer: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(answer, shape)
    except msgspec.ValidationError as error:
        raise Unusable(f"the answer does not fit its schema: {error}") from None


def _properties(schema: Any) -> Mapping[str, Any]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _object(properties: Mapping[str, Any], *, required: bool = False) -> dict[str, Any]:
    needed = list(properties) if required else []
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": dict(properties), "required": needed}


def _with_definitions(schema: dict[str, Any], source: Any) -> dict[str, Any]:
    """References are relative to the root, so what they name must stay there."""
    kept = source.keys() & {"$defs", "definitions"} if isinstance(source, dict) else ()
    return schema | {keyword: source[keyword] for keyword in kept}
