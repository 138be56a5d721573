"""References to files in the mesh, and the uploads that make them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from agent_reach_sdk._link import Link
from agentreach.v1 import common_pb2
from agentreach.wire.errors import CallError, ReachError
from agentreach.wire.limits import check_file_names

StrPath = str | PathLike[str]


@dataclass(frozen=True)
class File:
    """A file in the mesh. To let a skill read it, pass it in `files=`.

    In a payload or an output it is only its name, size and hash, which a replay does not change.
    """

    name: str
    size: int
    sha256: str


Source = StrPath | File
Files = Source | Iterable[Source] | Mapping[str, Source] | None


def from_proto(file: common_pb2.File) -> File:
    made = File(file.name, file.size, file.sha256)
    vars(made)["_place"] = (file.task_id, file.file_id)  # not a field, so never in its JSON
    return made


def by_name(files: Iterable[common_pb2.File]) -> dict[str, File]:
    return {file.name: from_proto(file) for file in files}


async def reference(link: Link, source: Source, name: str | None = None) -> common_pb2.File:
    """Uploads a path. A file that is in the mesh already stays where it is."""
    own_name = _name_of(source)
    check_file_names([name := own_name if name is None else name])
    if isinstance(source, File):
        return to_proto(source, name)
    with as_call():
        return await link.transfers.upload(Path(source), name)


async def references(link: Link, files: Files) -> list[common_pb2.File]:
    return [await reference(link, source, name) for name, source in with_names(files)]


def with_names(files: Files) -> list[tuple[str, Source]]:
    if isinstance(files, Mapping):
        named = list(files.items())
    else:
        several = isinstance(files, Iterable) and not isinstance(files, str | bytes)
        named = [(_name_of(each), each) for each in (files if several else [files])]  # type: ignore[union-attr]
    check_file_names([name for name, _ in named])
    return named


async def download(link: Link, wanted: str | File, among: Mapping[str, File], to: StrPath) -> Path:
    file = wanted if isinstance(wanted, File) else among.get(wanted)
    if file is None:
        known = ", ".join(map(repr, among)) or "none"
        raise ReachError("NOT_FOUND", f"the task has no file {wanted!r:.300}; it has {known:.1000}")
    with as_call():
        return await link.transfers.download(to_proto(file, file.name), to)


@contextmanager
def as_call() -> Iterator[None]:
    """That a transfer may be repeated does not mean that the handler around it may."""
    try:
        yield
    except ReachError as error:
        raise CallError.from_proto(error.to_proto()) from None


def to_proto(file: File, name: str) -> common_pb2.File:
    if "_place" not in vars(file):
        message = f"{file.name!r} only describes a file; take it from ctx.files or task.files"
        raise ReachError("INVALID_ARGUMENT", message)
    task_id, file_id = vars(file)["_place"]
    return common_pb2.File(
        name=name, size=file.size, sha256=file.sha256, task_id=task_id, file_id=file_id
    )


def _name_of(source: object) -> str:
    if isinstance(source, File):
        return source.name
    if isinstance(source, str | PathLike):
        return Path(source).name
    message = f"a file is a path or a File, not {type(source).__name__}"
    raise ReachError("INVALID_ARGUMENT", message)
