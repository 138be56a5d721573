"""Reads a function's signature into a manifest and a way to call it."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from agent_reach_sdk._capability import Capability
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.signatures import signature_of


class Handler:
    def __init__(self, function: Callable[..., Any], name: str, fields: Mapping[str, Any]) -> None:
        self._function = function
        self._parse: Callable[[str], Any] = _any_object
        self._context_name = ""
        self._context_first = False
        bodies = (function, type(function).__call__)
        streams_async = any(map(inspect.isasyncgenfunction, bodies))
        self.streams = streams_async or any(map(inspect.isgeneratorfunction, bodies))
        self.is_async = streams_async or any(map(inspect.iscoroutinefunction, bodies))
        try:
            schema = self._read_signature()
        except (TypeError, ValueError, NameError, AttributeError) as error:
            raise ReachError("INVALID_ARGUMENT", f"the handler of {name!r}: {error}") from None
        described = {"description": inspect.getdoc(function) if inspect.isroutine(function) else ""}
        if "input_schema_json" not in fields:
            described["input_schema"] = schema
        if not (self.streams or {"output_schema", "output_schema_json"} & fields.keys()):
            described["output_schema"] = _declared_output(function)
        self.capability = Capability(name, **{**described, **fields})

    @property
    def takes_context(self) -> bool:
        return self.streams or bool(self._context_name)

    def call(self, context: Any, payload_json: str) -> Any:
        """A generator is run to its end by the context, which streams what it yields."""
        result = self._start(context, self._parse(payload_json or "{}"))
        return context._stream(result) if self.streams else result

    def _start(self, context: object, arguments: Any) -> Any:
        if not self._context_name:
            return self._function(**arguments)
        if self._context_first:
            return self._function(context, **arguments)
        return self._function(**arguments, **{self._context_name: context})

    def _read_signature(self) -> Any:
        """Returns the input schema, or None if any input will do."""
        function = self._function
        named: list[inspect.Parameter] = []
        open_ended = False
        for position, parameter in enumerate(signature_of(function).parameters.values()):
            if parameter.kind is parameter.VAR_KEYWORD:
                open_ended = True
            elif _is_context(parameter) and not self._context_name:
                self._context_name = parameter.name
                self._context_first = position == 0 and parameter.kind is not parameter.KEYWORD_ONLY
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"{parameter.name!r} cannot be passed by name, as inputs are")
            else:
                named.append(parameter)
        if open_ended and not named:
            return None

        from agent_reach_sdk._schemas import Arguments

        # Only these hints are resolved: the others may name types that exist for checkers alone.
        written = {p.name: Any if p.annotation is p.empty else p.annotation for p in named}
        hints = _resolved(function, written)
        arguments = Arguments(hints, {p.name: p.default for p in named}, open_ended=open_ended)
        self._parse = arguments.parse
        return arguments.schema


def _resolved(function: Callable[..., Any], written: Mapping[str, Any]) -> dict[str, Any]:
    scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
    holder = SimpleNamespace(__annotations__=written)
    return typing.get_type_hints(holder, scope, include_extras=True)


def _declared_output(function: Callable[..., Any]) -> Any:
    """The schema of a return hint that names its fields, if it has one."""
    try:
        hint = _resolved(function, {"hint": signature_of(function).return_annotation})["hint"]
    except NameError, TypeError, AttributeError:  # The hint is for checkers alone.
        return None
    is_typed_dict = hasattr(hint, "__required_keys__")
    if not (is_typed_dict or dataclasses.is_dataclass(hint) or hasattr(hint, "model_fields")):
        return None

    from agent_reach_sdk._schemas import returned_schema

    return returned_schema(hint)


def _is_context(parameter: inspect.Parameter) -> bool:
    written = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    hint = getattr(written, "__name__", str(written))
    named = hint.strip("'\"").rpartition(".")[2]
    return parameter.name == "ctx" or named in ("TaskContext", "AsyncTaskContext")


def _any_object(payload_json: str) -> Any:
    payload = jsontext.loads(payload_json, "payload")
    if type(payload) is not dict:
        raise ReachError("INVALID_INPUT", "the payload must be a JSON object")
    return payload
