"""Small SQLite commits wait in the inbox, and nobody can tell."""

import os
import random
import sqlite3
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from agentreach.v1 import audit_pb2
from agentreach.wire.channels import bearer, open_channel
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MIB
from reach_executor.core import inputs
from reach_executor.core.transitions import step
from reach_executor.outbox import Outbox
from reach_executor.store import inbox, owners, queries, schema, upkeep
from reach_executor.store.database import TaskDatabase
from reach_executor.store.writer import Commit, Fenced, Write
from tests.support.disks import full_disk
from tests.support.waiting import eventually, running
from tests.support.writes import accepted


@pytest.fixture
def start(tmp_path):
    """Opens the store as an executor's process does."""
    opened = []

    async def start(owner, name="tasks"):
        opened.append(database := TaskDatabase(f"sqlite:///{tmp_path}/{name}.db"))
        await database.migrate(schema.MIGRATIONS, schema.VERSION_TABLE)
        await database.write(partial(owners.enlist, owner=owner, address=owner))
        return database

    yield start
    for database in opened:
        database.close()


@pytest.fixture
def on_disk(tmp_path):
    def on_disk(table):
        with closing(sqlite3.connect(tmp_path / "tasks.db")) as connection:
            return connection.execute(f"SELECT count(*) FROM {table.name}").fetchone()[0]

    return on_disk


def small(owner, *writes, records=()):
    return Commit(owner, 0, writes, list(records), advance=False)


def everything(connection):
    rows = connection.execute(schema.tasks.select().order_by(schema.tasks.c.id)).all()
    tasks = [queries.with_payload(connection, schema.decode_task(row.snapshot)) for row in rows]
    events = [queries.events_after(connection, row.id, 0) for row in rows]
    batches = connection.scalars(sa.select(schema.outbox.c.batch).order_by(schema.outbox.c.id))
    parsed = [audit_pb2.Batch.FromString(batch) for batch in batches]
    assert len({batch.batch_id for batch in parsed} - {""}) == len(parsed)
    return rows, tasks, events, [record for batch in parsed for record in batch.records]


@pytest.mark.parametrize("seed", range(4))
async def test_the_store_holds_what_it_would_without_an_inbox(start, on_disk, monkeypatch, seed):
    monkeypatch.setattr(inbox, "MAX_BYTES", 8_000)
    dice, owner, unfinished, waited, repeats = random.Random(seed), "0", {}, 0, 0
    tested, plain = await start(owner), await start(owner, "plain")

    def some_write():
        if unfinished and dice.random() < 0.5:
            task = unfinished.pop(dice.choice(sorted(unfinished)))
            happening = dice.choice([inputs.Cancel("x"), inputs.TookAnswer(dice.randbytes(4))])
            write = Write(step(task, happening, 1), False)
        else:
            text = "华" * dice.choices([3, 12_000, 40_000], [20, 1, 1])[0]
            key = dice.choice(["", str(dice.randrange(30))])
            write = accepted(payload_json=f'"{text}"', idempotency_key=key)
        if not write.change.task.ended_at_us:
            unfinished[write.change.task.id] = write.change.task
        return write

    for turn in range(1, 120):
        writes = [some_write() for _ in range(dice.choices([0, 1, 3, 20], [1, 12, 3, 1])[0])]
        records = [audit_pb2.Record(detail=str(turn))] * dice.randrange(2)
        commit, same = (small(owner, *writes, records=records) for _ in range(2))
        await tested.commit(commit)
        await plain.write(same.run)
        assert commit.duplicates == same.duplicates
        for task_id in commit.duplicates:
            unfinished.pop(task_id, None)
        waited, repeats = max(waited, on_disk(schema.inbox)), repeats + len(commit.duplicates)
        if dice.random() < 0.04:  # The process dies, and the next one adopts its tasks.
            dead, owner = owners.Owner(owner, owner, 0), str(turn)
            tested, plain = await start(owner), await start(owner, "plain")
            for database in (tested, plain):
                await database.write(owners.Adoption(owner, dead).run)
        if dice.random() < 0.05 or turn == 119:
            *stored, audited = await tested.read(everything)
            *expected, records = await plain.read(everything)
            assert stored == expected
            assert sorted(map(str, audited)) == sorted(map(str, records))
    assert waited > 3
    assert repeats > 3


async def test_a_peer_sees_all_that_was_committed_before_and_after_it_started(start, on_disk):
    first, before, after = await start("a"), accepted(idempotency_key="k"), accepted()
    await first.commit(small("a", before))
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (1, 0)
    second = await start("b")
    await first.commit(small("a", after))
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (0, 2)
    await second.commit(repeat := small("b", again := accepted(idempotency_key="k")))
    assert repeat.duplicates == {again.change.task.id}


async def test_an_adopted_executor_cannot_add_to_the_inbox(start, on_disk):
    adopted, heir = await start("a"), await start("b")
    await heir.write(owners.Adoption("b", owners.Owner("a", "a", 0)).run)
    with pytest.raises(Fenced):
        await adopted.commit(small("a", accepted()))
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (0, 0)


async def test_a_beat_files_the_inbox_and_so_does_its_filling_up(start, on_disk):
    database, payload = await start("a"), f'"{"x" * 10_000}"'
    for _ in range(count := inbox.MAX_BYTES // 10_000 + 4):
        await database.commit(small("a", accepted(payload_json=payload)))
    assert 0 < on_disk(schema.inbox) < 5
    await database.commit(Commit("a", 1, [], []))
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (0, count)


async def test_a_task_that_takes_a_slot_is_counted_at_once(start):
    database, writes = await start("a"), [accepted(), accepted()]
    for write in writes:
        write.change.dispatch, write.slots = "{}", (("agent x", 1),)
        await database.commit(commit := small("a", write))
    assert commit.denied == {writes[1].change.task.id: ("agent x", 1)}


async def test_a_filing_that_fails_loses_nothing(start, on_disk):
    database, write = await start("a"), accepted(idempotency_key="k")
    await database.commit(small("a", write))
    with pytest.raises(ReachError, match="STORE_UNAVAILABLE"):
        await database.write(lambda connection: connection.exec_driver_sql("SELECT nothing_here"))
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (1, 0)
    await database.commit(repeat := small("a", again := accepted(idempotency_key="k")))
    assert repeat.duplicates == {again.change.task.id}
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (0, 1)


async def test_reads_see_the_inbox_while_the_disk_is_full(start, on_disk):
    database, write = await start("a"), accepted()
    await database.read(owners.everyone)  # The last connection to close takes the log's index.
    await database.commit(small("a", write))
    task = write.change.task
    with full_disk(os.getpid()):
        assert await database.read(partial(queries.unfinished, ids=[task.id])) == [task]
    assert (on_disk(schema.inbox), on_disk(schema.tasks)) == (1, 0)


async def test_a_record_in_the_inbox_of_a_full_disk_is_audited_once(start, on_disk, stage):
    database, mesh = await start("a"), stage.mesh
    await database.read(owners.everyone)
    async with open_channel(mesh["audit"].address, None) as channel:
        metadata = bearer(mesh["executor"].settings["REACH_TOKEN"])
        view = SimpleNamespace(peers=SimpleNamespace(pick=lambda _: channel), metadata=metadata)
        outbox = Outbox(database, view, "a", MIB, lambda: True)

        async def note(detail):
            record = audit_pb2.Record(kind="call", skill=stage.skill, detail=detail)
            await database.commit(commit := small("a", records=[record]))
            outbox.added(commit.outbox_bytes)

        await note("before")
        async with running(outbox.run()):
            with full_disk(os.getpid()):
                await eventually(outbox.problem)
            await note("after")
            await eventually(lambda: not outbox.backlog_bytes)
    assert (on_disk(schema.inbox), on_disk(schema.outbox)) == (0, 0)
    assert [record.detail for record in stage.audited(skill=stage.skill)] == ["before", "after"]


async def test_a_pruned_payload_is_nowhere_in_the_file(start, on_disk, tmp_path):
    database, ids = await start("a"), []
    for repeats in (1, 100, 1_000):
        write = accepted(inputs.Cancel("x"), payload_json=f'"{"private" * repeats}"')
        await database.commit(small("a", write))
        ids.append(write.change.task.id)
    assert on_disk(schema.inbox) == len(ids)
    await database.write(partial(upkeep.prune, ids=ids))
    await database.write(lambda connection: connection.execute(schema.outbox.delete()))
    database.close()
    assert [file.name for file in tmp_path.iterdir()] == ["tasks.db"]
    assert b"private" not in (tmp_path / "tasks.db").read_bytes()
