"""The `chain` document: a skill that is a graph of calls to other skills."""

import re
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.limits import KIB
from agentreach.wire.names import CHAIN_AGENT
from reach_model.chain_expressions import compile_expression
from reach_model.fields import (
    FieldError,
    Milliseconds,
    Model,
    Name,
    RangeText,
    Text,
    Whole,
    accepted_by,
)
from reach_model.manifest import SkillDocument

CHAIN_ENDPOINT = "chain:"
MAX_STEPS = 100
MAX_ITEMS = 1_000
MAX_FLOW_BYTES = 64 * KIB

_STEP_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


def _check_step_name(name: str) -> str:
    if not _STEP_NAME.fullmatch(name):
        raise ValueError(
            "a step's name is up to 64 ASCII letters, digits and _, with no digit first"
        )
    return name


StepName = Annotated[Text, AfterValidator(_check_step_name)]
ExpressionText = Annotated[Text, accepted_by(compile_expression)]


class Call(Model):
    """A skill, and where each of its inputs comes from."""

    skill: Name
    version: RangeText = ""
    inputs: dict[Text, ExpressionText] = Field(default_factory=dict)
    values: dict[Text, Any] = Field(default_factory=dict)
    timeout_ms: Milliseconds = 0

    @model_validator(mode="after")
    def _check_once(self) -> Self:
        for field in self.inputs.keys() & self.values.keys():
            raise FieldError(("values", field), "this field is also under `inputs`")
        return self


def _as_call(given: Any) -> Any:
    return {"skill": given} if isinstance(given, str) else given


class Step(Call):
    # Compiling fills it in from the skill's name.
    name: StepName = ""
    reason: Text = ""
    after: tuple[StepName, ...] = ()
    when: ExpressionText = ""
    for_each: ExpressionText = ""
    max_items: Annotated[Whole, Field(ge=1, le=MAX_ITEMS)] = 100
    max_parallel: Annotated[Whole, Field(ge=1, le=MAX_ITEMS)] = 16
    # Inputs that are left out when what they name is absent.
    optional: tuple[Text, ...] = ()
    compensate: Annotated[Call, BeforeValidator(_as_call)] | None = None

    @property
    def expressions(self) -> list[str]:
        return [text for text in (self.when, self.for_each, *self.inputs.values()) if text]

    @property
    def needs(self) -> frozenset[str]:
        """The steps that must end first."""
        read = (compile_expression(text).steps for text in self.expressions)
        return frozenset(self.after).union(*read)


Steps = Annotated[tuple[Step, ...], Field(min_length=1, max_length=MAX_STEPS)]
Result = dict[Text, ExpressionText] | None


class Flow(Model):
    """What the executor needs of a compiled chain."""

    steps: Steps
    result: Result = None
    optional: tuple[Text, ...] = ()


class Chain(SkillDocument):
    # The skill's name, where several documents offer versions of one skill.
    offers: Name | None = None
    steps: Steps
    # The fields of the output. None: the output of the last step.
    result: Result = None
    # Those of them that are left out when what they name is absent.
    optional: tuple[Text, ...] = ()

    @model_validator(mode="after")
    def _check_chain(self) -> Self:
        if self.aliases:
            raise FieldError(("aliases",), "give a chain its aliases in a `skill` document")
        return self

    @property
    def skill_name(self) -> str:
        return self.offers or self.name

    @property
    def called_skills(self) -> list[str]:
        calls = [call for step in self.steps for call in (step, step.compensate) if call]
        return list(dict.fromkeys(call.skill for call in calls))

    def flow_json(self) -> str:
        flow = self.model_dump(mode="json", exclude_unset=True, include=set(Flow.model_fields))
        return jsontext.dumps(flow, "chain")

    def to_skill(self) -> common_pb2.Skill:
        skill = super().to_skill()
        skill.name, skill.chain_json = self.skill_name, self.flow_json()
        return skill


def chain_provider(document_name: str) -> common_pb2.Agent:
    return common_pb2.Agent(
        agent_id=CHAIN_AGENT, instance_id=document_name, endpoint=CHAIN_ENDPOINT
    )


@lru_cache(maxsize=1024)
def read_flow(flow_json: str) -> Flow:
    return Flow.model_validate(jsontext.loads(flow_json))
