"""Checks a chain against the skills that it calls, and makes all that it implies explicit."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from reach_model.chain import MAX_FLOW_BYTES, Call, Chain, Step
from reach_model.chain_expressions import Path, compile_expression, path_text
from reach_model.chain_shapes import Shape, shape_of_type, shape_of_value
from reach_model.fields import unknown
from reach_model.schemas import compile_schema

# The declaration of a skill, given its exact name and a version range that may be empty.
Lookup = Callable[[str, str], common_pb2.Skill | None]
MAX_PROBLEMS = 10  # in one message


class _Problem(ValueError):
    pass


def compile_chain(chain: Chain, lookup: Lookup, *, trusted: bool = True) -> Chain:
    """Raises INVALID_DOCUMENT with the problems. Compiling the result again changes nothing.

    A chain that no operator applied is not `trusted` with loops, whose cost has no useful bound.
    """
    compiler = _Compiler(chain, lookup, trusted)
    if not compiler.problems:
        compiled = compiler.compiled()
        if (size := len(compiled.flow_json().encode())) > MAX_FLOW_BYTES:
            compiler.problems.append(f"its steps take {size:,} bytes, over {MAX_FLOW_BYTES:,}")
    if compiler.problems:
        problems = "; ".join(compiler.problems[:MAX_PROBLEMS])
        raise ReachError("INVALID_DOCUMENT", f"chain {chain.name!r}: {problems}")
    return compiled


class _Compiler:
    def __init__(self, chain: Chain, lookup: Lookup, trusted: bool) -> None:
        self.problems: list[str] = []
        self._chain = chain
        self._trusted = trusted
        self._declared = chain.to_skill()
        self._input = Shape.of(self._declared.input_schema_json)
        self._steps: dict[str, Step] = {}
        self._skills: dict[tuple[str, str], common_pb2.Skill] = {}
        for number, step in enumerate(chain.steps, 1):
            name = step.name or _default_name(step.skill, number)
            with self._at(f"step {name!r}"):
                if name in self._steps:
                    raise _Problem("two steps have this name; give each its own `name`")
                self._steps[name] = step.model_copy(update={"name": name})
                for call in filter(None, (step, step.compensate)):
                    self._find(call, lookup)
        self._outputs = (
            {} if self.problems else {n: self._output(s) for n, s in self._steps.items()}
        )

    def compiled(self) -> Chain:
        steps = []
        for name, step in self._steps.items():
            with self._at(f"step {name!r}"):
                steps.append(self._step(step))
        declared_output = Shape.of(self._declared.output_schema_json)
        filled: dict[str, Any] = {"steps": tuple(steps)}
        with self._at("result"):
            if self._chain.result is not None:
                mapped = Call(skill=self._chain.name, inputs=self._chain.result)
                absent = self._check_fields(mapped, declared_output, {"input": self._input})
                if absent := absent.difference(declared_output.required):
                    filled["optional"] = tuple(sorted({*absent, *self._chain.optional}))
                _require(declared_output, {*mapped.inputs})
        if not self.problems:
            try:
                TopologicalSorter({step.name: step.needs for step in steps}).prepare()
            except CycleError as error:
                self.problems.append(f"its steps form a cycle: {' -> '.join(error.args[1])}")
        writing = [s.name for s in self._skills.values() if s.scope != common_pb2.SCOPE_READ_ONLY]
        if writing and self._chain.scope == "read_only":
            self.problems.append(f"its scope is read_only, but {writing[0]!r} writes")
        filled["scope"] = self._chain.scope or ("write" if writing else "read_only")
        return self._chain.model_copy(update=filled)

    @contextmanager
    def _at(self, place: str) -> Iterator[None]:
        """Notes a problem and goes on, so that one message lists several."""
        known = len(self.problems)
        try:
            yield
        except ValueError as error:
            self.problems.append(str(error))
        self.problems[known:] = [f"{place}: {problem}" for problem in self.problems[known:]]

    def _find(self, call: Call, lookup: Lookup) -> None:
        if call.skill == self._chain.skill_name:
            raise _Problem("a chain cannot call itself")
        if (skill := lookup(call.skill, call.version)) is None:
            what = f"{call.skill!r} {call.version}".strip()
            raise _Problem(f"unknown skill {what}; start its agent, or apply its manifest")
        self._skills[call.skill, call.version] = skill

    def _output(self, step: Step) -> Shape:
        shape = Shape.of(self._skills[step.skill, step.version].output_schema_json)
        if step.for_each:
            shape = Shape({"type": "array"}, each=shape)
        return shape._replace(may_be_absent=bool(step.when))

    def _step(self, step: Step) -> Step:
        skill, scope = self._skills[step.skill, step.version], {"input": self._input}
        wanted = Shape.of(skill.input_schema_json)
        for name in step.after:
            self._shape_at(("steps", name), scope)
        for keyword, text, kind in (
            ("when", step.when, "boolean"),
            ("for_each", step.for_each, "array"),
        ):
            if text and not (shape := self._shape(text, scope)).fits(shape_of_type(kind)):
                raise _Problem(f"`{keyword}` must be {kind}, but `{text}` is {shape.described}")
        if step.for_each:
            item = self._shape(step.for_each, scope).member(0)._replace(may_be_absent=False)
            scope |= {"item": item, "index": shape_of_type("integer")}
        given = {*step.inputs, *step.values}
        inputs = dict(step.inputs)
        for field in (field for field in wanted.fields if field not in given):
            with self._at(f"input {field!r}"):
                given.add(field)  # An ambiguous field is not also missing.
                if source := self._source(step, field, wanted.member(field), scope):
                    inputs[field] = source
                else:
                    given.remove(field)
        step = step.model_copy(update={"inputs": inputs}) if inputs else step
        absent = self._check_fields(step, wanted, scope)
        _require(wanted, given)
        for field in absent.intersection(wanted.required) if not step.when else ():
            for name in compile_expression(inputs[field]).steps:
                if self._steps[name].when:
                    raise _Problem(
                        f"it needs {field!r} from {name!r}, which may be skipped; give it a `when`"
                    )
        if optional := {*step.optional, *absent.difference(wanted.required)}:
            step = step.model_copy(update={"optional": tuple(sorted(optional))})
        self._check_secrets(step, skill)
        if step.compensate:
            with self._at("compensate"):
                self._check_compensation(step.compensate, skill)
        return step

    def _check_secrets(self, step: Step, skill: common_pb2.Skill) -> None:
        """The chain's own input is audited too."""
        marked = _secrets(self._declared.input_schema_json)
        for field in _secrets(skill.input_schema_json).intersection(step.inputs):
            for path in compile_expression(step.inputs[field]).references:
                if path[0] == "input" and marked.isdisjoint(path):
                    source = ".".join(map(str, path))
                    raise _Problem(f"{field!r} is secret, so declare {source} with `secret: true`")

    def _check_compensation(self, call: Call, undone: common_pb2.Skill) -> None:
        wanted = Shape.of(self._skills[call.skill, call.version].input_schema_json)
        payload, output = Shape.of(undone.input_schema_json), Shape.of(undone.output_schema_json)
        for text in call.inputs.values():
            if compile_expression(text).steps:
                raise _Problem(f"`{text}`: only `payload` and `output` are available here")
        self._check_fields(call, wanted, {"payload": payload, "output": output})
        if payload.fields and output.fields:
            _require(wanted, {*call.inputs, *call.values, *payload.fields, *output.fields})

    def _source(self, step: Step, field: str, wanted: Shape, scope: Mapping[str, Shape]) -> str:
        """The one value with the field's name and type; an item's own field comes first."""
        names = list(self._steps)
        earlier: list[tuple[str, ...]] = [
            ("steps", name) for name in names[: names.index(step.name)]
        ]
        for holders in ([("item",)] if step.for_each else [], [("input",), *earlier]):
            sources = [
                path_text(*holder, field)
                for holder in holders
                if field in (shape := self._shape_at(holder, scope)).fields
                and shape.member(field).fits(wanted)
            ]
            if len(sources) > 1:
                raise _Problem(f"it could be {' or '.join(sources)}; choose one under `inputs`")
            if sources:
                return sources[0]
        return ""

    def _check_fields(self, call: Call, wanted: Shape, scope: Mapping[str, Shape]) -> set[str]:
        """Returns the fields whose value may be absent."""
        absent = set()
        given: Mapping[str, Any] = call.values | call.inputs
        for field, value in given.items():
            with self._at(f"field {field!r}"):
                shape = self._shape(value, scope) if field in call.inputs else shape_of_value(value)
                if not shape.fits(target := wanted.member(field)):
                    what = f"`{value}`" if field in call.inputs else "its value"
                    raise _Problem(f"expected {target.described}, but {what} is {shape.described}")
                if shape.may_be_absent:
                    absent.add(field)
        return absent

    def _shape(self, text: str, scope: Mapping[str, Shape]) -> Shape:
        expression = compile_expression(text)
        try:
            if expression.bound and not self._trusted:
                raise _Problem("only an applied chain may use map, filter, all and exists")
            paths = (path for path in expression.references if path[0] not in expression.bound)
            shapes = [self._shape_at(path, scope) for path in paths]
        except ValueError as error:
            raise _Problem(f"`{text}`: {error}") from None
        return shapes[0] if expression.path else shape_of_type(expression.json_type)

    def _shape_at(self, path: Path, scope: Mapping[str, Shape]) -> Shape:
        what, known = "variable", scope
        if path[0] == "steps":
            what, known, path = "step", self._outputs, path[1:]
        if (shape := known.get(str(path[0]))) is None:
            raise _Problem(unknown(what, str(path[0]), known))
        for member in path[1:]:
            shape = shape.member(member)
        return shape


def _secrets(schema_json: str) -> frozenset[str]:
    return compile_schema(schema_json or "true").secret_fields


def _require(wanted: Shape, given: set[str]) -> None:
    if missing := [field for field in wanted.required if field not in given]:
        raise _Problem(f"nothing gives the required {', '.join(map(repr, missing))}")


def _default_name(skill: str, number: int) -> str:
    name = re.sub(r"[ .:/-]", "_", skill)
    return name if name.isascii() and name.isidentifier() and len(name) <= 64 else f"step{number}"
