"""The task store, on SQLite and on PostgreSQL."""

import asyncio
import random
import sys
from functools import partial
from itertools import product

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from reach_executor.core import inputs
from reach_executor.core.task import FAILED, PENDING, SUCCEEDED, Origin
from reach_executor.core.transitions import step
from reach_executor.store import owners, queries, schema, upkeep
from reach_executor.store.writer import Commit, Fenced, Write
from reach_model.identity import Caller
from reach_server.sql import Database
from tests.support.writes import accepted


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/tasks.db"
    return request.getfixturevalue("postgres").create_database()


async def opened(url):
    database = Database(url)
    await database.migrate(schema.MIGRATIONS, schema.VERSION_TABLE)
    for owner in "ab":
        await database.write(partial(owners.enlist, owner=owner, address=owner))
    return database


@pytest.fixture
async def database(url):
    yield (database := await opened(url))
    database.close()


async def count(database, table):
    return await database.read(lambda c: c.scalar(sa.select(sa.func.count()).select_from(table)))


async def test_the_migrations_build_the_declared_schema(database):
    def differences(connection):
        options = {"version_table": schema.VERSION_TABLE, "compare_type": False}
        return compare_metadata(
            MigrationContext.configure(connection, opts=options), schema.metadata
        )

    assert await database.read(differences) == []


async def test_a_commit_whose_reply_was_lost_is_not_applied_twice(database):
    first, repeat = accepted(inputs.Cancel("x"), idempotency_key="k"), accepted(idempotency_key="k")
    await database.write(Commit("a", 1, [first], []).run)
    commit = Commit("a", 2, [repeat, accepted(inputs.Cancel("x"))], [])
    for _ in range(2):
        await database.write(commit.run)
        assert commit.duplicates == {repeat.change.task.id}
    assert [await count(database, t) for t in (schema.tasks, schema.task_log, schema.outbox)] == [
        2
    ] * 3


async def test_an_adopted_executor_cannot_write_and_an_adoption_can_be_repeated(database):
    unfinished, ended = accepted(payload_json='"华"'), accepted(inputs.Cancel("x"))
    await database.write(Commit("a", 1, [unfinished, ended], []).run)
    stale = owners.Adoption("b", owners.Owner("a", "a", 0))
    await database.write(stale.run)
    assert stale.task_ids == []

    adoption = owners.Adoption("b", owners.Owner("a", "a", 1))
    for _ in range(2):
        await database.write(adoption.run)
        assert adoption.task_ids == [unfinished.change.task.id]
    loaded = await database.read(partial(queries.unfinished, ids=adoption.task_ids))
    assert loaded == [unfinished.change.task]
    with pytest.raises(Fenced):
        await database.write(Commit("a", 2, [accepted()], []).run)
    with pytest.raises(Fenced):
        await database.write(owners.Adoption("a", owners.Owner("b", "b", 0)).run)
    assert await count(database, schema.tasks) == 2


async def test_a_slot_goes_to_no_more_tasks_than_its_limit(database):
    writes = [accepted() for _ in range(3)]
    for write in writes:
        write.change.dispatch, write.slots = "{}", (("agent x", 2),)
    await database.write(Commit("a", 1, writes[:1], []).run)
    await database.write((second := Commit("b", 1, writes[1:], [])).run)
    assert second.denied == {writes[2].change.task.id: ("agent x", 2)}

    freed = Write(step(writes[0].change.task, inputs.Cancel("x"), 1), False, ())
    await database.write(Commit("a", 2, [freed], []).run)
    assert await database.read(partial(queries.count_slots, names=["agent x"])) == {"agent x": 1}


async def test_retention_keeps_what_runs_and_what_a_running_root_may_ask_for(database):
    root, old = accepted(), accepted(inputs.Cancel("x"))
    root_id = root.change.task.id
    child = accepted(inputs.Cancel("x"), Origin(root_id, root_id, 1, Caller("c")))
    await database.write(Commit("a", 1, [root, old, child], []).run)

    def prunable(cutoff_ms):
        return database.read(partial(upkeep.prunable, ended_before_ms=cutoff_ms, after_id=""))

    assert await prunable(now_ms() - 600_000) == []
    ids = await prunable(now_ms() + 1_000)
    assert ids == [old.change.task.id]
    await database.write(partial(upkeep.prune, ids=ids))
    assert [await count(database, table) for table in (schema.tasks, schema.task_log)] == [2, 2]


@pytest.mark.parametrize("recent", [7, 1000])
async def test_lists_hold_the_newest_tasks_that_the_viewer_may_see(database, monkeypatch, recent):
    monkeypatch.setattr(queries, "RECENT_TASKS", recent)
    dice, writes = random.Random(0), []
    for _ in range(60):
        skill = dice.choices(["a.x", "a.y", "ab", "b.x"], [5, 5, 5, 1])[0]
        write = accepted(caller=dice.choice("cde"), skill=skill)
        write.change.task.phase = dice.choice([SUCCEEDED, SUCCEEDED, FAILED, PENDING])
        writes.append(write)
    await database.write(Commit("a", 1, writes, []).run)
    stored = sorted((write.change.task for write in writes), key=lambda t: t.id, reverse=True)
    roles = [(), ("auditor",), ("owner:a.*",), ("owner:b.x", "owner:z*")]

    def check(connection):
        for held, caller, skill, state, before_id in product(
            roles, ["", "d"], ["", "a.x"], [0, SUCCEEDED, FAILED, PENDING], ["", stored[20].id]
        ):
            viewer = Caller("c", roles=held)
            expected = [
                task.id
                for task in stored
                if viewer.may_see_call(task.request.caller.subject, task.skill)
                and caller in ("", task.request.caller.subject)
                and skill in ("", task.skill)
                and state in (0, task.state)
                and task.id < (before_id or "g")
            ]
            filters = {"caller": caller, "skill": skill, "state": state, "before_id": before_id}
            listed = queries.newest(connection, viewer, **filters, limit=4)
            assert [task.id for task in listed] == expected[:4], (held, filters)

    await database.read(check)


async def test_a_failed_write_leaves_nothing_and_the_next_one_works(database):
    def fail(connection):
        Commit("a", 1, [accepted()], []).run(connection)
        connection.exec_driver_sql("SELECT * FROM no_such_table")

    with pytest.raises(ReachError, match="STORE_UNAVAILABLE"):
        await database.write(fail)
    await database.write(Commit("a", 1, [accepted()], []).run)
    assert await count(database, schema.tasks) == 1


async def test_replicas_that_start_at_once_migrate_once(url):
    script = (
        "import asyncio, sys; from reach_server.sql import Database;"
        "from reach_executor.store.schema import *;"
        "asyncio.run(Database(sys.argv[1]).migrate(MIGRATIONS, VERSION_TABLE))"
    )
    starting = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", script, url) for _ in "abc"
    ]
    assert [await process.wait() for process in starting] == [0, 0, 0]
