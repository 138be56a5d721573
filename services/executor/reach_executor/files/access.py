"""Who may read a file. Whoever may read one may pass it on, and nobody else."""

from collections.abc import Iterable
from functools import partial

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from reach_executor.api.lookup import Asker, Lookup
from reach_executor.core import approvals
from reach_executor.core.files import no_such_file
from reach_executor.core.task import File, Task
from reach_executor.files import ledger
from reach_server.sql import Database


class FileAccess:
    def __init__(self, lookup: Lookup, database: Database) -> None:
        self._lookup = lookup
        self._database = database

    async def readable(self, task_id: str, file_id: str, asker: Asker) -> tuple[File, Task | None]:
        """With the task that holds it. No `task_id` means an upload of the asker's."""
        if not (file_id.isascii() and file_id.isalnum()):  # PostgreSQL fails on some text.
            raise no_such_file(file_id)
        if not task_id:
            subject = asker.caller.subject
            query = partial(ledger.upload, file_id=file_id, uploader=subject, now_ms=now_ms())
            if upload := await self._lookup.read(asker, query):
                return upload, None
        elif found := await self._lookup.find(task_id):
            task = found.task
            for file in (*task.files, *task.attachments):
                if file.id == file_id and await self._may_read(task, asker):
                    return file, task
        raise no_such_file(file_id)

    async def pass_to(self, task_id: str, files: Iterable[common_pb2.File], asker: Asker) -> None:
        """Checks the references, and keeps their files for as long as that task is kept."""
        ids = []
        for given in files:
            file, _ = await self.readable(given.task_id, given.file_id, asker)
            if (file.size, file.sha256) != (given.size, given.sha256):
                message = f"the file passed as {given.name!r} has another size or sha256"
                raise ReachError("INVALID_ARGUMENT", message)
            ids.append(file.id)
        hold = partial(ledger.hold, task_id=task_id, file_ids=ids, now_ms=now_ms())
        await self._database.write(hold)

    async def _may_read(self, task: Task, asker: Asker) -> bool:
        person, attempt, wait = asker.caller, task.running_attempt, task.own_wait
        return (
            person.may_see_call(task.request.caller.subject, task.skill)
            or bool(attempt and attempt.worker[0] == person.subject)
            or bool(wait and approvals.may_see(task, wait, person))
            or await self._lookup.is_caller(task, asker)
        )
