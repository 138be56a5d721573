"""Skills written as classes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_reach_sdk._capability import FIELD_NAMES
from agent_reach_sdk._handlers import Handler
from agentreach.wire.errors import ReachError
from agentreach.wire.operations import DEFAULT_OPERATION, SHARED_BY_OPERATIONS, operation_name

Offering = tuple[Callable[..., Any], dict[str, Any]]


class BaseSkill:
    """Set `name` and write `run`, as `def` or `async def`. Its parameters are the inputs.

    Any other field of a `Capability` may be an attribute too, or stand in a dict `policy`.
    `operations` names further methods, each called as `NAME/METHOD`; as a dict, it also gives each
    one fields of its own.
    """

    name: str = ""
    description: str = ""
    usage_hint: str = ""
    tags: Sequence[str] = ()
    operations: Sequence[str] | Mapping[str, Mapping[str, Any]] = ()
    run: Callable[..., Any]

    @classmethod
    def manifest(cls) -> dict[str, Any]:
        """What `run` declares, with the JSON Schema of its inputs as `parameters`."""
        function, fields = offerings(cls.__new__(cls))[cls.name]
        declared = dict(Handler(function, cls.name, fields).capability.fields)
        return {
            "name": cls.name,
            "description": cls.description,
            "usage_hint": cls.usage_hint,
            "tags": list(cls.tags),
            "parameters": declared.pop("input_schema", {"type": "object"}),
            **declared,
        }


def offerings(skill: object, name: str = "") -> dict[str, Offering]:
    """Each operation's method and fields, by the name that it is called with."""
    what = type(skill).__name__
    if inspect.isclass(skill):
        raise ReachError("INVALID_ARGUMENT", f"pass an instance: {skill.__name__}()")
    if not (name := name or getattr(skill, "name", "")):
        raise ReachError("INVALID_ARGUMENT", f"{what} needs a `name`")
    stated = {key: getattr(skill, key, None) for key in FIELD_NAMES if key != "name"}
    if isinstance(policy := getattr(skill, "policy", None), Mapping):
        stated |= policy
    fields = {"normalize_output": True} | {
        key: value for key, value in stated.items() if value not in (None, "")
    }
    shared = {key: value for key, value in fields.items() if key in SHARED_BY_OPERATIONS}
    listed = getattr(skill, "operations", ())
    operations = dict(listed) if isinstance(listed, Mapping) else {each: {} for each in listed}
    if hasattr(skill, DEFAULT_OPERATION) or not operations:
        operations[DEFAULT_OPERATION] = fields | dict(operations.get(DEFAULT_OPERATION, {}))
    found: dict[str, Offering] = {}
    for operation, own in operations.items():
        method = getattr(skill, operation, None)
        if not callable(method):
            raise ReachError("INVALID_ARGUMENT", f"{what} has no method {operation!r}")
        found[operation_name(name, operation)] = (method, shared | dict(own))
    return found
