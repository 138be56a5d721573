"""What a folder of skills means: who offers each one, under which name, and to whom."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.operations import local_name, operation_name
from reach_agents.host.files import NOBODY, Sharing, read_manifest, read_sharing
from reach_agents.host.snapshot import MANIFESTS, SHARING, Snapshot
from reach_model.manifest import SkillDocument

DEFAULT_MAX_ITERATIONS = 20
HANDLER = "handler.py"
_PLACES = {
    "agents": "agents/AGENT/ or agents/AGENT/tools/TOOL/",
    "tools": "tools/TOOL/",
    "toolsets": "toolsets/CATEGORY/TOOL/",
}


@dataclass(frozen=True)
class Code:
    """A handler as it is on disk now. A worker process serves one of these for life."""

    file: Path
    revision: int
    # Its manifest is a function definition, so `execute` takes (args, context).
    from_config: bool
    operations: tuple[str, ...]
    name: str


@dataclass
class Entry:
    """One folder that holds a skill."""

    folder: Path
    agent_id: str = ""  # "": an agent of its own, named after the skill
    prefix: str = ""
    name: str = ""  # "": as the manifest or class says
    is_local: bool = False
    in_group: bool = True
    sharing: Sharing | None = None
    manifest: list[SkillDocument] = field(default_factory=list)
    code: Code | None = None  # None if it is broken

    def declare(self, operation: str, signature: common_pb2.Skill, name: str) -> common_pb2.Skill:
        """The files override what the handler's signature or class says."""
        written = {each.name.removeprefix(self.manifest[0].name): each for each in self.manifest}
        suffix = operation_name("", operation)
        skill = common_pb2.Skill(normalize_output=True)
        skill.MergeFrom(signature)
        if document := written.get(suffix):
            skill = document.override(skill)
        elif self.manifest:
            skill = self.manifest[0].for_operation().override(skill)
        skill.name = f"{self.prefix}{self.name or name}{suffix}"
        skill.local_to = self.agent_id if self.is_local else ""
        if self.is_local:
            skill.ClearField("allowed_callers")
        elif self.sharing:
            skill.allowed_callers.CopyFrom(common_pb2.CallerList(callers=self.sharing.callers))
        elif self.in_group:
            # Present and empty, so that neither a route nor the manifest opens it.
            skill.allowed_callers.CopyFrom(common_pb2.CallerList())
        if self.sharing and self.sharing.max_iterations:
            skill.max_iterations = self.sharing.max_iterations
        elif self.in_group and not skill.max_iterations:
            skill.max_iterations = DEFAULT_MAX_ITERATIONS
        return skill


class Tree:
    def __init__(self, root: Path, files: Snapshot, tools_id: str) -> None:
        self.problems: list[str] = []
        self._root = root
        # By lower-case name: a denying Callable.json must not go unnoticed.
        self._files: dict[Path, dict[str, Path]] = {}
        for path in sorted(files):
            self._files.setdefault(path.parent, {})[path.name.lower()] = path
        self._used: set[Path] = set()
        self.entries = list(self._find(tools_id))
        revisions = _revisions(files, {entry.folder for entry in self.entries})
        for entry in self.entries:
            try:
                self._read(entry, revisions[entry.folder])
            except ReachError as error:
                self.problems.append(error.message)
        for folder, names in self._files.items():
            if SHARING in names and folder not in self._used and not self._is_hidden(folder):
                self.problems.append(f"{names[SHARING]}: it has no effect in this folder")

    @property
    def codes(self) -> list[Code]:
        return [entry.code for entry in self.entries if entry.code]

    def _is_hidden(self, folder: Path) -> bool:
        return any(part.startswith("_") for part in folder.relative_to(self._root).parts)

    def _find(self, tools_id: str) -> Iterator[Entry]:
        found: list[Path] = []
        for folder in sorted(self._files):
            names = self._files[folder].keys()
            if self._is_hidden(folder) or names.isdisjoint((*MANIFESTS, HANDLER)):
                continue
            match _place(folder.relative_to(self._root)):
                case ("agents", agent):
                    yield Entry(folder, agent, "call_", agent, sharing=self._sharing(folder))
                case ("agents", agent, "tools", _):
                    yield Entry(folder, agent, local_name(agent, ""), is_local=True)
                case ("tools", _):
                    yield Entry(folder, tools_id, sharing=self._sharing(folder.parent, folder))
                case ("toolsets", category, _):
                    sharing = self._sharing(folder.parent, folder)
                    yield Entry(folder, tools_id, f"{category}.", sharing=sharing)
                case ("agents" | "tools" | "toolsets" as group, _, *_):
                    # Served on its own, it would escape the callable.json above it.
                    if HANDLER in names and not names.isdisjoint(MANIFESTS):
                        where = f"a skill in {group}/ belongs in {_PLACES[group]}"
                        self.problems.append(f"{folder}: not served, since {where}")
                case parts if self._stands_alone(folder, parts, found):
                    found.append(folder)
                    yield Entry(folder, in_group=False, sharing=self._sharing(folder))

    def _stands_alone(self, folder: Path, parts: tuple[str, ...], others: list[Path]) -> bool:
        """Beside the three groups, a config.json may be anything, such as a chat command's."""
        names = self._files[folder].keys()
        if not names.isdisjoint(MANIFESTS[:2]):
            return True
        inside_another = bool(others) and folder.is_relative_to(others[-1])
        return HANDLER in names and len(parts) <= 1 and not inside_another

    def _sharing(self, *folders: Path) -> Sharing | None:
        """The first folder that has the file decides, even if the file is malformed."""
        self._used.update(folders)
        for folder in folders:
            if file := self._files.get(folder, {}).get(SHARING):
                try:
                    return read_sharing(file)
                except ReachError as error:
                    self.problems.append(f"{error.message}; it grants nothing")
                    return NOBODY
        return None

    def _read(self, entry: Entry, revision: int) -> None:
        files = self._files[entry.folder]
        manifests = [files[name] for name in MANIFESTS if name in files]
        if len(manifests) > 1:
            self.problems.append(f"{manifests[1]}: not read, since {manifests[0].name} is there")
        if manifests:
            entry.manifest = read_manifest(manifests[0])
        if HANDLER not in files:
            raise ReachError("INVALID_DOCUMENT", f"{entry.folder / HANDLER}: there is no such file")
        name = entry.manifest[0].name if manifests else ""
        operations = tuple(each.name.removeprefix(f"{name}/") for each in entry.manifest[1:])
        from_config = bool(manifests) and manifests[0].suffix.lower() == ".json"
        entry.code = Code(files[HANDLER], revision, from_config, operations, name)


def _place(path: Path) -> tuple[str, ...]:
    """The folders below skills/, with those whose names the layout fixes in lower case."""
    parts = path.parts[1:] if path.parts and path.parts[0].lower() == "skills" else path.parts
    fixed = (0, 2) if parts and parts[0].lower() == "agents" else (0,)
    return tuple(part.lower() if at in fixed else part for at, part in enumerate(parts))


def _revisions(files: Snapshot, folders: set[Path]) -> dict[Path, int]:
    """A Python file belongs to the nearest skill above it. One that has none belongs to all."""
    owned: dict[Path | None, list[object]] = {folder: [] for folder in (*folders, None)}
    for path, stamp in sorted(files.items()):
        if path.suffix.lower() == ".py":
            owner = next((parent for parent in path.parents if parent in folders), None)
            owned[owner].append((path, stamp))
    shared = hash(tuple(owned[None]))
    # A local tool may import what lies in its agent's folder.
    return {
        folder: hash((shared, *(tuple(owned.get(each, ())) for each in (folder, *folder.parents))))
        for folder in folders
    }
