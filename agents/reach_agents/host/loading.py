"""Imports a handler.py, in a worker, and finds the function behind each operation."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from agentreach.wire import jsontext
from agentreach.wire.operations import DEFAULT_OPERATION
from agentreach.wire.signatures import signature_of

if TYPE_CHECKING:
    from agent_reach_sdk._handlers import Handler

PACKAGE = "hosted"
ENTRY_POINTS = (DEFAULT_OPERATION, "execute", "handler", "handle")

_added_paths: list[str] = []


class Execute:
    """A function of (args, context), in the place of the SDK's `Handler`."""

    takes_context = True

    def __init__(self, function: Callable[..., Any]) -> None:
        signature_of(function).bind(None, None)
        self._function = function
        streams_async = inspect.isasyncgenfunction(function)
        self._streams = streams_async or inspect.isgeneratorfunction(function)
        self.is_async = streams_async or inspect.iscoroutinefunction(function)

    def call(self, context: Any, payload_json: str) -> Any:
        result = self._function(jsontext.loads(payload_json or "{}", "payload"), context)
        return context._stream(result) if self._streams else result


type Runnable = Handler | Execute


def declaration(runnable: Runnable) -> bytes:
    """A serialised `Skill`."""
    if isinstance(runnable, Execute):
        return b""
    return runnable.capability.to_proto().SerializeToString()


def _by_signature(function: Callable[..., Any], name: str, fields: dict[str, Any]) -> Handler:
    # Late: the SDK takes longer to import than all the rest of a worker.
    from agent_reach_sdk._handlers import Handler

    return Handler(function, name, fields)


def load(
    root: Path, file: Path, name: str, operations: Sequence[str], from_config: bool
) -> tuple[str, dict[str, Runnable]]:
    """The skill's name, and its operations. `name` and `operations` are the manifest's, if any."""
    module = _import(root, file)
    if (skill_class := _skill_class(module, name)) is not None:
        from agent_reach_sdk._base_skill import offerings

        skill = skill_class()
        name = name or getattr(skill, "name", "") or file.parent.name
        listed = getattr(skill, "operations", ())
        if operations:
            own = listed if isinstance(listed, dict) else {each: {} for each in listed}
            skill.operations = {each: {} for each in operations} | own
        return name, {
            called.removeprefix(name).removeprefix("/") or DEFAULT_OPERATION: _by_signature(
                method, called, fields
            )
            for called, (method, fields) in offerings(skill, name).items()
        }
    name = name or file.parent.name
    functions = {each: getattr(module, each, None) for each in operations}
    if (main := _main_function(module, name, operations, from_config)) or not operations:
        functions[DEFAULT_OPERATION] = main
    found: dict[str, Runnable] = {}
    for operation, function in functions.items():
        if not callable(function):
            wanted = "execute(args, context)" if from_config else f"{operation}(…)"
            raise TypeError(f"it defines no function {wanted}, nor a BaseSkill subclass")
        by_position = list(signature_of(function).parameters) == ["args", "context"] or (
            from_config and function is getattr(module, "execute", None)
        )
        found[operation] = Execute(function) if by_position else _by_signature(function, name, {})
    return name, found


def forget(root: Path) -> None:
    """Lets the next folder import a `helpers.py` of its own."""
    sys.path[:] = [each for each in sys.path if each not in _added_paths]
    _added_paths.clear()
    installed = tuple(f"{each}/" for each in sys.path if each.startswith(f"{root}/"))
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        # The tree may also hold the virtual environment, or a checkout that is installed in it.
        in_tree = file.startswith(f"{root}/") and not file.startswith(installed)
        if name.partition(".")[0] == PACKAGE or in_tree:
            del sys.modules[name]


def _import(root: Path, file: Path) -> ModuleType:
    """Each folder above it is a package, so that relative imports work."""
    name, folder = PACKAGE, root
    for part in ("", *file.parent.relative_to(root).parts):
        name, folder = f"{name}.{part.replace('.', '_')}".rstrip("."), folder / part
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(folder)]
    # Last, so that a tool's folder called `base64` does not hide the standard module.
    _added_paths.extend((str(file.parent), str(root)))
    sys.path.extend(_added_paths)
    importlib.invalidate_caches()
    loader = SourceFileLoader(f"{name}.handler", str(file))  # None would be found for HANDLER.PY.
    spec = importlib.util.spec_from_file_location(loader.name, file, loader=loader)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode misses an edit that keeps the size within one second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _defined_in(module: ModuleType) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }


def _skill_class(module: ModuleType, name: str) -> type | None:
    # By name, since a project may have a BaseSkill of its own.
    classes = {
        each
        for each in _defined_in(module).values()
        if inspect.isclass(each) and "BaseSkill" in [base.__name__ for base in each.__mro__[1:]]
    }
    leaves = [each for each in classes if classes.isdisjoint(each.__subclasses__())]
    named = [each for each in classes if name and getattr(each, "name", "") == name] or leaves
    if len(named) > 1:
        names = ", ".join(sorted(each.__name__ for each in named))
        raise TypeError(f"it defines several skills ({names}); give each a folder")
    return named[0] if named else None


def _main_function(
    module: ModuleType, name: str, operations: Sequence[str], from_config: bool
) -> Any:
    defined = _defined_in(module)
    # An imported `run` is more likely subprocess's, so it counts only as `execute`.
    candidates = defined | {"execute": getattr(module, "execute", None)}
    for wanted in ("execute",) * from_config + (*ENTRY_POINTS, name):
        if callable(candidates.get(wanted)) and wanted not in operations:
            return candidates[wanted]
    functions = [each for each in defined.values() if inspect.isfunction(each)]
    return functions[0] if len(functions) == 1 and not (operations or from_config) else None
