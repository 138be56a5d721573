"""The `skill` document: a manifest that overrides what providers declare."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from agentreach.v1 import common_pb2
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MAX_TIMEOUT_MS
from agentreach.wire.operations import DEFAULT_OPERATION, SHARED_BY_OPERATIONS, operation_name
from reach_model.fields import (
    Amount,
    FieldError,
    Location,
    Milliseconds,
    Model,
    Name,
    Pattern,
    Text,
    VersionText,
    Whole,
    as_text,
    fold,
    one_of,
    unknown,
    with_known_keys,
)
from reach_model.outputs import MIN_OUTPUT_LEN
from reach_model.schemas import compile_schema

_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_KEYWORDS = (
    *("type", "description", "title", "required", "default", "enum", "const", "examples"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "items", "minItems", "maxItems"),
    *("uniqueItems", "properties", "additionalProperties", "minProperties", "maxProperties"),
    *("anyOf", "oneOf", "allOf", "not", "secret", "writeOnly", "readOnly", "deprecated"),
)
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _clean_field(given: Any, at: Location) -> dict[str, Any]:
    """One field of the short form: JSON Schema, plus `required: true`."""
    if not isinstance(given, dict | str):
        raise FieldError(at, "expected a type, or fields such as `type: string`")
    try:
        field = with_known_keys({"type": given} if isinstance(given, str) else given, _KEYWORDS)
    except FieldError as error:
        raise FieldError(at + error.location, str(error)) from None
    if isinstance(field.get("type"), str):
        field["type"] = fold(field["type"])
        if field["type"] not in _TYPES:
            raise FieldError((*at, "type"), unknown("type", field["type"], _TYPES))
    flags = ["required", "secret", "writeOnly", "uniqueItems"]
    texts = ["description", "title", "pattern"]
    numbers = [keyword for keyword in field if keyword.startswith(("min", "max", "excl", "mult"))]
    if field.get("type") == "boolean":
        flags.append("default")
    elif field.get("type") in ("integer", "number"):
        numbers.append("default")
    elif field.get("type") == "string":
        texts += ["default", "const"]
        if isinstance(field.get("enum"), list):
            field["enum"] = [as_text(choice) for choice in field["enum"]]
    for keyword, value in field.items():
        if keyword in texts:
            field[keyword] = as_text(value)
        elif keyword in numbers and isinstance(value, str):
            with suppress(ReachError):  # Left as text, it is refused below.
                field[keyword] = jsontext.loads(value)
        elif keyword == "required" and isinstance(value, list):
            if field.get("type") != "object" or not all(isinstance(each, str) for each in value):
                raise FieldError((*at, keyword), "expected true, false or an object's field names")
        elif keyword in flags:
            if (flag := _FLAGS.get(str(value).lower())) is None:
                raise FieldError((*at, keyword), f"expected true or false, not {value!r}")
            field[keyword] = flag
        elif keyword == "properties" and isinstance(value, dict):
            field[keyword] = _clean_fields(value, (*at, keyword))
        elif keyword == "items":
            field[keyword] = _clean_field(value, (*at, keyword))
    try:
        schema = compile_schema(jsontext.dumps(_expand(field)))
    except ValueError as error:
        raise FieldError(at, str(error)) from None
    if "default" in field and (problem := schema.problem(field["default"])):
        raise FieldError((*at, "default"), f"the default does not fit: {problem}")
    return field


def _clean_fields(fields: dict[str, Any], at: Location = ()) -> dict[str, Any]:
    return {name: _clean_field(field, (*at, name)) for name, field in fields.items()}


def _expand(field: dict[str, Any]) -> dict[str, Any]:
    schema = dict(field)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if "items" in field:
        schema["items"] = _expand(field["items"])
    if isinstance(properties := field.get("properties"), dict):
        schema["properties"] = {name: _expand(each) for name, each in properties.items()}
        if required := [name for name, each in properties.items() if each.get("required") is True]:
            schema["required"] = sorted({*schema.get("required", ()), *required})
    return schema


def _clean_schema(schema: dict[str, Any]) -> dict[str, Any]:
    compile_schema(jsontext.dumps(schema))
    return schema


ShortSchema = Annotated[dict[str, Any], AfterValidator(_clean_fields)]
RawSchema = Annotated[dict[str, Any], AfterValidator(_clean_schema)]


Iterations = Annotated[Whole, Field(ge=1, le=1_000_000)]


class SkillExample(Model):
    description: Text = ""
    input: dict[str, Any] | None = None
    output: Any = None

    def to_proto(self) -> common_pb2.SkillExample:
        values = {"input_json": self.input, "output_json": self.output}
        texts = {key: jsontext.dumps(value) for key, value in values.items() if value is not None}
        return common_pb2.SkillExample(description=self.description, **texts)


def _as_example(given: Any) -> Any:
    return {"description": given} if isinstance(given, str) else given


class SkillMetadata(Model):
    may_be_blank = ("author", "category", "tags")

    author: Text | None = None
    category: Text | None = None
    tags: tuple[Pattern, ...] | None = None
    # In seconds.
    read_timeout: Annotated[Amount, Field(le=MAX_TIMEOUT_MS // 1000)] | None = None


class SkillPolicy(Model):
    allow_parallel: bool | None = None
    require_permission: bool | None = None
    rate_limit: Amount | None = None
    timeout_ms: Milliseconds | None = None


class SkillDocument(Model):
    """A field that is None was not stated, and is left to each provider."""

    may_be_blank = ("description", "usage_hint", "avoid_when", "metadata", "inputs", "outputs")

    name: Name
    version: VersionText | None = None
    description: Text | None = None
    usage_hint: Text | None = None
    avoid_when: Text | None = None
    scope: Annotated[Literal["read_only", "write"], one_of("read_only", "write")] | None = None
    idempotent: bool | None = None
    compensate: Name | None = None
    aliases: tuple[Name, ...] = ()
    allowed_callers: tuple[Pattern, ...] | None = None
    metadata: SkillMetadata = Field(default_factory=SkillMetadata)
    inputs: ShortSchema | None = None
    outputs: ShortSchema | None = None
    input_schema: RawSchema | None = None
    output_schema: RawSchema | None = None
    policy: SkillPolicy = Field(default_factory=SkillPolicy)
    depends_on: tuple[Name, ...] | None = None
    examples: tuple[Annotated[SkillExample, BeforeValidator(_as_example)], ...] | None = None
    max_output_len: Annotated[Whole, Field(ge=MIN_OUTPUT_LEN, le=MAX_PAYLOAD_BYTES)] | None = None
    normalize_output: bool | None = None
    max_iterations: Iterations | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for short, raw in (("inputs", "input_schema"), ("outputs", "output_schema")):
            if {short, raw} <= self.model_fields_set:
                raise FieldError((raw,), f"give {short} or {raw}, not both")
        if len({self.name, *self.aliases}) <= len(self.aliases):
            raise FieldError(("aliases",), "an alias repeats the name or another alias")
        if self.examples and (inputs := _schema_text(self.inputs, self.input_schema)):
            for at, example in enumerate(self.examples):
                if example.input is None:
                    continue
                if problem := compile_schema(inputs).problem(example.input):
                    raise FieldError(("examples", at, "input"), f"it does not fit: {problem}")
        return self

    def for_operation(self) -> Self:
        """What holds for an operation that the manifest does not list."""
        shared = {key: value for key, value in self if key in SHARED_BY_OPERATIONS}
        return self.model_construct(name=self.name, **shared)

    def to_skill(self) -> common_pb2.Skill:
        return self.override(common_pb2.Skill(name=self.name, scope=common_pb2.SCOPE_WRITE))

    def override(self, declared: common_pb2.Skill) -> common_pb2.Skill:
        """A provider keeps its own version, so that versions can still run side by side."""
        seconds = self.metadata.read_timeout
        callers = self.allowed_callers
        stated: dict[str, Any] = {
            "version": declared.version or self.version,
            "description": self.description,
            "usage_hint": self.usage_hint,
            "avoid_when": self.avoid_when,
            "scope": self.scope and f"SCOPE_{self.scope.upper()}",
            "idempotent": self.idempotent,
            "compensate": self.compensate,
            "allowed_callers": None if callers is None else {"callers": callers},
            "input_schema_json": _schema_text(self.inputs, self.input_schema),
            "output_schema_json": _schema_text(self.outputs, self.output_schema),
            "read_timeout_ms": None if seconds is None else round(seconds * 1000),
            "author": self.metadata.author,
            "category": self.metadata.category,
            "tags": self.metadata.tags,
            "depends_on": self.depends_on,
            "examples": self.examples and [example.to_proto() for example in self.examples],
            "max_output_len": self.max_output_len,
            "normalize_output": self.normalize_output,
            "max_iterations": self.max_iterations,
            **dict(self.policy),
        }
        kept = {field.name: value for field, value in declared.ListFields()}
        return common_pb2.Skill(**kept | {k: v for k, v in stated.items() if v is not None})


def split_operations(body: Any) -> list[tuple[Location, Any]]:
    """A manifest with `operations` is one document for each. Says where each was written."""
    if not isinstance(body, dict):
        return [((), body)]
    known = list(SkillDocument.model_fields)
    skill = with_known_keys(body, [*known, "operations"])
    operations = skill.pop("operations", None) or {}
    if not isinstance(operations, dict):
        raise FieldError(("operations",), "expected each operation's name, with its fields")
    shared = {key: value for key, value in skill.items() if key in SHARED_BY_OPERATIONS}
    split: dict[str, tuple[Location, Any]] = {DEFAULT_OPERATION: ((), skill)}
    for operation, given in operations.items():
        at = ("operations", operation)
        if not operation.isidentifier() or not isinstance(given, dict | None):
            raise FieldError(at, "an operation is one word, such as `forecast:`, and its fields")
        try:
            own = with_known_keys(given or {}, [key for key in known if key != "name"])
        except FieldError as error:
            raise FieldError(at + error.location, str(error)) from None
        base = skill if operation == DEFAULT_OPERATION else shared
        for group in ("metadata", "policy"):
            # Stating one limit must not drop the skill's others, such as require_permission.
            if isinstance(base.get(group), dict) and isinstance(own.get(group), dict):
                restated = set(map(fold, own[group]))
                own[group] |= {k: v for k, v in base[group].items() if fold(k) not in restated}
        name = operation_name(str(as_text(skill.get("name", ""))).strip(), operation)
        split[operation] = (at, base | own | {"name": name})
    return list(split.values())


def from_function(definition: Any) -> dict[str, Any]:
    """The manifest in an OpenAI function definition. Manifest fields may stand beside its own."""
    if not isinstance(definition, dict):
        raise FieldError((), "expected an object with `name`, `description` and `parameters`")
    known = [*SkillDocument.model_fields, "operations", "parameters", "strict", "type"]
    fields = with_known_keys(definition, [*known, "function"])
    function = fields.pop("function", {})
    if not isinstance(function, dict):
        raise FieldError(("function",), "`function` must hold `name` and `parameters`")
    fields |= with_known_keys(function, known)
    if fold(str(fields.pop("type", "function"))) != "function":
        raise FieldError(("type",), 'the `type` must be "function"')
    fields.pop("strict", None)
    if (parameters := fields.pop("parameters", None)) is not None:
        fields["input_schema"] = parameters
    return fields


def _schema_text(short: dict[str, Any] | None, raw: dict[str, Any] | None) -> str | None:
    schema = raw if short is None else _expand({"type": "object", "properties": short})
    return None if schema is None else jsontext.dumps(schema)
