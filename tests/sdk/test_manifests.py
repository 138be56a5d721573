"""What signatures and declarations turn into."""

import datetime
import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from agent_reach_sdk import Agent, Capability, TaskContext
from agent_reach_sdk._handlers import Handler
from agentreach.v1.common_pb2 import SCOPE_READ_ONLY
from tests.support.client import refused


@dataclass
class Point:
    x: int
    y: int = 0


class Order(pydantic.BaseModel):
    item: str


def manifest(function, **fields):
    return Handler(function, "skill", fields).capability.to_proto()


def test_hints_defaults_and_docstring_become_the_manifest():
    def forecast(ctx: TaskContext, region: Literal["n", "s"], weeks: int = 3, note=None) -> dict:
        """Forecast sales for a region."""

    skill = manifest(forecast, scope="read_only", idempotent=True, allowed_callers=[])

    assert json.loads(skill.input_schema_json) == {
        "type": "object",
        "properties": {
            "region": {"enum": ["n", "s"], "type": "string"},
            "weeks": {"type": "integer", "default": 3},
            "note": {"default": None},
        },
        "required": ["region"],
        "additionalProperties": False,
    }
    assert skill.description == "Forecast sales for a region."
    assert (skill.scope, skill.idempotent, skill.output_schema_json) == (SCOPE_READ_ONLY, True, "")
    assert skill.HasField("allowed_callers")


def test_any_input_has_no_schema_and_nothing_else_is_assumed():
    skill = manifest(lambda **payload: payload)
    assert [field.name for field, _ in skill.ListFields()] == ["name"]


def test_declared_fields_win_over_inferred_ones():
    def order(item: str):
        """Inferred."""

    skill = manifest(
        order,
        description="Declared.",
        input_schema={"type": "object"},
        output_schema=Order,
        allow_parallel=False,
    )
    assert (skill.description, skill.input_schema_json) == ("Declared.", '{"type":"object"}')
    assert json.loads(skill.output_schema_json)["required"] == ["item"]
    assert skill.HasField("allow_parallel")


def test_arguments_arrive_as_their_hinted_types():
    def handler(
        at: "Point",  # noqa: UP037
        order: Order,
        days: list[datetime.date],
        count: int,
        limit: int = pydantic.Field(5, ge=1),
        **rest,
    ):
        return at, order, days, count, limit, rest

    payload = {
        "at": {"x": 1},
        "order": {"item": "茶"},
        "days": ["2027-01-02"],
        "count": 3.0,
        "z": 1,
    }

    result = Handler(handler, "skill", {}).call(None, json.dumps(payload))

    assert result == (Point(1), Order(item="茶"), [datetime.date(2027, 1, 2)], 3, 5, {"z": 1})
    assert type(result[3]) is int


def test_parameters_may_have_any_name_and_the_context_any_place():
    def handler(schema: str, model_config: int, _private: int, job: TaskContext, big: int):
        return schema, model_config, _private, job, big

    payload = json.dumps({"schema": "s", "model_config": 1, "_private": 2, "big": 2**70 + 1})
    assert Handler(handler, "skill", {}).call("ctx", payload) == ("s", 1, 2, "ctx", 2**70 + 1)


def test_an_argument_that_cannot_be_converted_names_its_field():
    def handler(days: list[datetime.date]):
        pass

    with refused("INVALID_INPUT", r"days\.0: .*valid date"):
        Handler(handler, "skill", {}).call(None, '{"days": ["2027-02-30"]}')


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"scope": "readonly"}, '"read_only" or "write"'),
        ({"idempotnet": True}, "the fields are .*idempotent"),
        ({"idempotent": "false"}, "idempotent='false'"),
        ({"allowed_callers": "report-agent"}, "must be a list"),
        ({"tags": "sales"}, "must be a list"),
        ({"timeout_ms": -1}, "timeout_ms=-1"),
    ],
)
def test_a_wrong_declaration_is_refused_where_it_is_written(fields, problem):
    with refused("INVALID_ARGUMENT", problem):
        Capability(name="send", **fields)


def test_the_context_and_the_result_may_have_hints_that_only_a_checker_can_resolve():
    def handler(job: sdk.TaskContext, count: int) -> Unimported:  # noqa: F821
        return job, count

    assert Handler(handler, "skill", {}).call("ctx", '{"count": 2}') == ("ctx", 2)
    assert json.loads(manifest(handler).input_schema_json)["required"] == ["count"]

    def from_a_submodule() -> json.unimported.Node:
        pass

    assert not manifest(from_a_submodule).output_schema_json


def test_a_handler_that_could_not_be_called_is_refused():
    def opaque(connection: subprocess.Popen):
        pass

    def unresolved(value: Missing):  # noqa: F821
        pass

    def from_a_submodule(value: json.unimported.Node):
        pass

    @dataclass
    class Parcel:
        content: Missing  # noqa: F821

    def with_a_field(parcel: Parcel):
        pass

    for function, problem in [
        (from_a_submodule, "unimported"),
        (with_a_field, "not imported at run time"),
        (lambda *values: None, "by name"),
        (opaque, "no JSON form"),
        (unresolved, "Missing"),
    ]:
        with refused("INVALID_ARGUMENT", problem):
            Agent("a").skill("skill")(function)


def test_the_decorator_returns_the_plain_function_and_refuses_a_second_handler():
    def double(n: int):
        return 2 * n

    agent = Agent("a")
    assert agent.skill(double) is double
    with refused("INVALID_ARGUMENT", "'double' already has a handler"):
        agent.skill("double")(double)


def test_an_endpoint_agent_takes_no_handlers():
    with refused("INVALID_ARGUMENT", "would never run"):
        Agent("legacy", endpoint="http://127.0.0.1:8301").skill("send")(lambda: None)


def test_importing_the_sdk_leaves_slow_libraries_unloaded():
    program = "import sys, agent_reach_sdk; print({'pydantic', 'uvloop'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
