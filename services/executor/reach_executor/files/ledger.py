"""Which files exist and which tasks hold them.

A file's row is written before its first byte and deleted after its last, so nothing is ever stored
that a sweep cannot find. A file stays until `keep_until_ms`, and after that while a task holds it.
"""

from collections.abc import Collection

import sqlalchemy as sa

from agentreach.wire.errors import ReachError
from reach_executor.core.files import no_such_file
from reach_executor.core.task import File
from reach_executor.store.schema import file_holds, files, tasks
from reach_server.sql import lock

UPLOADING, UPLOADED, USED, DISCARDED = range(4)
KEEP_MS = 3600 * 1000
MAX_UNUSED_FILES = 1_000  # of one uploader
SWEEP_BATCH = 200

_HELD = sa.exists().where(file_holds.c.file_id == files.c.id, tasks.c.id == file_holds.c.task_id)


def begin(
    connection: sa.Connection, file: File, uploader: str, max_unused_bytes: int, now_ms: int
) -> None:
    lock(connection, f"uploads of {uploader}")
    unused = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(files.c.size), 0)).where(
        files.c.uploader == uploader, files.c.state <= UPLOADED, files.c.keep_until_ms > now_ms
    )
    count, size = connection.execute(unused).one()
    if count >= MAX_UNUSED_FILES or size + file.size > max_unused_bytes:
        limits = f"{MAX_UNUSED_FILES:,} files and {max_unused_bytes:,} bytes"
        message = f"your uploads that no task uses may take {limits}; each lapses after an hour"
        raise ReachError("OVERLOADED", message, retryable=True)
    row = {"id": file.id, "uploader": uploader, "size": file.size, "sha256": ""}
    connection.execute(
        files.insert().values(**row, state=UPLOADING, keep_until_ms=now_ms + KEEP_MS)
    )


def renew(connection: sa.Connection, file_id: str, now_ms: int, sha256: str = "") -> None:
    """With a hash, the upload is complete."""
    renewed = files.update().where(files.c.id == file_id, files.c.state == UPLOADING)
    values = {"state": UPLOADED if sha256 else UPLOADING, "keep_until_ms": now_ms + KEEP_MS}
    if not connection.execute(renewed.values(**values, sha256=sha256)).rowcount:
        raise ReachError("TIMEOUT", "the upload stood still for too long; start it again")


def discard(connection: sa.Connection, file_id: str) -> None:
    connection.execute(files.update().where(files.c.id == file_id).values(state=DISCARDED))


def upload(connection: sa.Connection, file_id: str, uploader: str, now_ms: int) -> File | None:
    """Without a name, which only a task gives it."""
    query = sa.select(files.c.size, files.c.sha256).where(
        files.c.id == file_id,
        files.c.uploader == uploader,
        files.c.state.in_((UPLOADED, USED)),
        files.c.keep_until_ms > now_ms,
    )
    row = connection.execute(query).first()
    return row and File("", row.size, row.sha256, file_id)


def hold(connection: sa.Connection, task_id: str, file_ids: Collection[str], now_ms: int) -> None:
    """Comes before the task's own commit; the renewed time keeps the files until then."""
    for file_id in sorted(set(file_ids)):  # in one order, or two holds could deadlock
        usable = files.update().where(files.c.id == file_id, files.c.state.in_((UPLOADED, USED)))
        used = usable.values(state=USED, keep_until_ms=now_ms + KEEP_MS)
        if not connection.execute(used).rowcount:
            raise no_such_file(file_id)
        pair = {"file_id": file_id, "task_id": task_id}
        if not connection.execute(file_holds.select().filter_by(**pair)).first():
            connection.execute(file_holds.insert().values(pair))


def unwanted(connection: sa.Connection, now_ms: int) -> list[str]:
    query = sa.select(files.c.id).where(files.c.keep_until_ms <= now_ms, ~_HELD)
    return list(connection.scalars(query.limit(SWEEP_BATCH)))


def condemn(connection: sa.Connection, file_ids: list[str], now_ms: int) -> list[str]:
    """Returns those that no `hold` has renewed meanwhile, and that none can from now on."""
    lapsed = files.update().where(files.c.id.in_(file_ids), files.c.keep_until_ms <= now_ms)
    return list(connection.scalars(lapsed.values(state=DISCARDED).returning(files.c.id)))


def forget(connection: sa.Connection, file_ids: list[str]) -> None:
    connection.execute(files.delete().where(files.c.id.in_(file_ids)))
    connection.execute(file_holds.delete().where(file_holds.c.file_id.in_(file_ids)))
