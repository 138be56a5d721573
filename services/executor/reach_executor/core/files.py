"""The files of a task: those that it was passed, and those that its handler attached."""

from collections.abc import Iterable, Sequence

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_FILES_PER_TASK, check_file_names
from reach_executor.core.task import File, Task

SHA256_CHARS = 64


def given(references: Sequence[common_pb2.File]) -> tuple[File, ...]:
    """What a request claims, which is yet to be checked against the store."""
    check_file_names([each.name for each in references])
    if any(len(each.sha256) != SHA256_CHARS for each in references):
        raise ReachError("INVALID_ARGUMENT", "pass a file as the mesh gave it, with its sha256")
    return tuple(File(each.name, each.size, each.sha256, each.file_id) for each in references)


def contents(files: Iterable[File | common_pb2.File]) -> list[tuple[str, str]]:
    """What makes two calls the same. Not the ids, because a replay uploads its files again."""
    return sorted((file.name, file.sha256) for file in files)


def check_room(task: Task, file: File) -> None:
    if sum(other.name != file.name for other in task.attachments) >= MAX_FILES_PER_TASK:
        raise ReachError("TOO_LARGE", f"a task may attach {MAX_FILES_PER_TASK} files")


def message(file: File, task_id: str) -> common_pb2.File:
    return common_pb2.File(
        name=file.name, size=file.size, sha256=file.sha256, file_id=file.id, task_id=task_id
    )


def no_such_file(file_id: str) -> ReachError:
    return ReachError("NOT_FOUND", f"there is no file {file_id[:64]!r} that you may read")
