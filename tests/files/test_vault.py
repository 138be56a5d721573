"""Storing and pruning, on a folder with SQLite and on a bucket with PostgreSQL."""

import hashlib
from functools import partial

import pytest
from obstore.store import S3Store

from agentreach.v1.files_pb2 import UploadRequest
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import FILE_CHUNK_BYTES, FILE_PART_BYTES
from reach_executor.core.task import File
from reach_executor.files import ledger
from reach_executor.files.vault import Vault
from reach_executor.store import schema, upkeep
from reach_server.sql import Database
from tests.support.client import refused

CONTENT = bytes(range(251)) * (FILE_PART_BYTES // 251 + 9)
LATER = 2 * ledger.KEEP_MS


class Store:
    def __init__(self, database, location, listing):
        self.database, self.listing = database, listing
        self.vault = Vault(database, location, len(CONTENT))

    async def put(self, content=b"small", *, complete=True):
        async def requests():
            for start in range(0, len(content), FILE_CHUNK_BYTES - 1):
                yield UploadRequest(data=content[start : start + FILE_CHUNK_BYTES - 1])
            if complete:
                yield UploadRequest(sha256=hashlib.sha256(content).hexdigest())

        async def on_stored(_):
            pass

        return await self.vault.store(len(content), "me", requests(), on_stored)

    async def task_with(self, file):
        row = dict.fromkeys(("caller", "skill", "owner"), "x")
        row |= {"id": new_id(), "state": 5, "ended_at_ms": 1, "snapshot": b""}
        await self.hold(file, row["id"])
        await self.database.write(lambda c: c.execute(schema.tasks.insert().values(row)))
        return row["id"]

    async def hold(self, file, task_id):
        hold = partial(ledger.hold, task_id=task_id, file_ids=[file.id], now_ms=now_ms())
        await self.database.write(hold)

    async def left_after_sweep(self, in_ms):
        await self.vault.sweep(now_ms() + in_ms)
        return {path.split("/")[0] for path in self.listing()}


@pytest.fixture(params=["folder", "bucket"])
async def store(request, tmp_path):
    if request.param == "folder":
        url, folder = f"sqlite:///{tmp_path}/db", tmp_path / "files"
        location, listing = str(folder), lambda: [path.name for path in folder.iterdir()]
    else:
        url = request.getfixturevalue("postgres").create_database()
        location = request.getfixturevalue("bucket")
        listing = lambda: [o["path"] for o in S3Store.from_url(location).list().collect()]  # noqa: E731
    database = Database(url)
    await database.migrate(schema.MIGRATIONS, schema.VERSION_TABLE)
    yield Store(database, location, listing)
    database.close()


async def test_a_file_is_read_from_any_offset(store):
    file = await store.put(CONTENT)
    for offset in (0, FILE_PART_BYTES - 1, FILE_PART_BYTES, len(CONTENT)):
        assert b"".join([c async for c in store.vault.read(file, offset)]) == CONTENT[offset:]


async def test_a_file_goes_with_the_last_task_that_holds_it(store):
    shared, unused, of_refused_call = await store.put(), await store.put(), await store.put()
    await store.hold(of_refused_call, new_id())
    tasks = [await store.task_with(shared), await store.task_with(shared)]
    assert await store.left_after_sweep(0) == {shared.id, unused.id, of_refused_call.id}
    for task_id in tasks:
        assert await store.left_after_sweep(LATER) == {shared.id}
        await store.database.write(partial(upkeep.prune, ids=[task_id]))
    assert await store.left_after_sweep(LATER) == set()
    with refused("NOT_FOUND"):
        await store.hold(shared, new_id())
    for table in (schema.files, schema.file_holds):
        assert not await store.database.read(lambda c, t=table: c.execute(t.select()).all())


async def test_a_file_that_is_passed_on_during_a_sweep_stays(store):
    file, later = await store.put(), now_ms() + LATER
    ids = await store.database.read(partial(ledger.unwanted, now_ms=later))
    await store.database.write(partial(ledger.hold, task_id="t", file_ids=ids, now_ms=later))
    condemned = await store.database.write(partial(ledger.condemn, file_ids=ids, now_ms=later))
    assert (ids, condemned) == ([file.id], [])


async def test_an_interrupted_upload_leaves_nothing(store):
    with refused("INVALID_ARGUMENT", "without its sha256"):
        await store.put(CONTENT, complete=False)
    assert store.listing() == []

    # As an executor leaves it when it dies.
    file = File("", len(CONTENT), "", new_id())
    await store.database.write(lambda c: ledger.begin(c, file, "me", file.size, now_ms()))
    await store.vault._blobs.put(file.id, 0, b"part")
    assert await store.left_after_sweep(0) == {file.id}
    assert await store.left_after_sweep(LATER) == set()


async def test_unused_uploads_are_bounded(store):
    with refused("TOO_LARGE"):
        await store.put(CONTENT + b"!")
    files = [await store.put(CONTENT) for _ in range(5)]
    with refused("OVERLOADED", "no task uses"):
        await store.put()
    await store.task_with(files[0])
    await store.put()


async def test_a_store_that_cannot_be_used_says_so(tmp_path, bucket, monkeypatch):
    database = Database(f"sqlite:///{tmp_path}/db")
    await database.migrate(schema.MIGRATIONS, schema.VERSION_TABLE)
    for location in ("ftp://127.0.0.1/x", str(tmp_path / "db")):
        with refused("INVALID_ARGUMENT", "REACH_FILE_STORE"):
            Vault(database, location, 1)
    with refused("INVALID_ARGUMENT", "need REACH_FILE_STORE"):
        await Store(database, "", None).put()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with refused("STORE_UNAVAILABLE", "the file store failed"):
        await Store(database, bucket, None).put()
    database.close()
