"""Appending and querying, on SQLite and on PostgreSQL."""

import asyncio
import os
import random

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from agentreach.v1.audit_pb2 import Record
from agentreach.wire.limits import MIB
from reach_audit import queries, schema
from reach_model.identity import Caller
from tests.support.client import refused


async def test_migrations_build_the_schema_that_the_code_uses(audit):
    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": "audit_version"})
        return compare_metadata(context, schema.metadata)

    assert await audit.store.database.read(differences) == []


async def test_replicas_keep_one_chain_and_store_a_retried_batch_once(new_replica):
    replicas = [new_replica(), new_replica()]
    for replica in replicas:
        await replica.store.migrate()
    await asyncio.gather(
        *(
            replica.append(Record(task_id=f"{n}a"), Record(task_id=f"{n}b"), batch_id=f"b{n}")
            for n in range(20)
            for replica in replicas
        )
    )
    stored = await replicas[0].query()
    assert [record.sequence for record in stored] == list(range(40, 0, -1))
    assert len({record.task_id for record in stored}) == 40
    verdict = await replicas[1].trail.verify()
    assert (verdict.intact, verdict.records_checked, verdict.anchored_sequence) == (True, 40, 40)


async def test_odd_text_is_stored_whole_and_can_be_found(audit):
    for odd in ("a\0b", os.urandom(20_000).hex(), "销售😀" * 300, "%_'\"\\"):
        names = dict.fromkeys(("kind", "skill", "task_id", "trace_id", "agent_id"), odd)
        await audit.append(
            Record(**names, caller=odd, input_json='{"token": "' + odd), batch_id=odd
        )
        for name in names:
            [found] = await audit.query(Caller(odd), **{name: odd})
            assert getattr(found, name) == odd
    assert (await audit.trail.verify()).records_checked == 4
    assert (await audit.trail.verify()).intact


async def test_a_field_from_a_newer_release_is_not_stored_outside_the_hash(audit):
    await audit.append(Record.FromString(b"\xfa\x07\x06future"))
    assert b"future" not in (await audit.query())[0].SerializeToString()


async def test_every_filter_and_caller_gets_what_a_plain_scan_gives(audit, monkeypatch):
    monkeypatch.setattr(queries, "RECENT_RECORDS", 20)
    rng = random.Random(1)
    values = {
        "kind": ["call", "call", "refusal"],
        "agent_id": ["ann", "bob", "cy"],
        "skill": ["billing.pay", "billing.list", "billings", "echo"],
        "trace_id": ["t1", "t2"],
        "task_id": ["k1", "k2", "k3"],
    }
    times = {"since_at_ms": range(1, 20), "until_at_ms": range(15, 45)}
    await audit.append(
        *(
            Record(
                **{name: rng.choice(options) for name, options in values.items()},
                caller=rng.choice(["ann", "bob", "dee"]),
                happened_at_ms=rng.randrange(1, 40),
            )
            for _ in range(200)
        )
    )
    everything = await audit.query(page_size=1000)
    everything.sort(key=lambda record: (record.happened_at_ms, record.sequence), reverse=True)
    assert len(everything) == 200
    viewers = {
        Caller("root", roles=("admin",)): lambda record: True,
        Caller("ann"): lambda record: record.caller == "ann",
        Caller("nobody", roles=("approver", "orchestrator")): lambda record: False,
        Caller("bob", roles=("owner:billing.*",)): lambda record: (
            record.caller == "bob" or record.skill in ("billing.pay", "billing.list")
        ),
    }

    def passes(record, name, value):
        if name in times:
            return (record.happened_at_ms >= value) == (name == "since_at_ms")
        return getattr(record, name) == value or (name == "agent_id" and record.caller == value)

    for viewer, sees in list(viewers.items()) * 10:
        chosen = rng.sample(sorted(values | times), rng.randrange(4))
        filters = {name: rng.choice((values | times)[name]) for name in chosen}
        expected = [
            record
            for record in everything
            if sees(record) and all(passes(record, *pair) for pair in filters.items())
        ]
        assert await audit.query(viewer, page_size=15, **filters) == expected, (viewer, filters)


async def test_many_quiet_series_are_found_behind_a_busy_one(audit, monkeypatch):
    monkeypatch.setattr(queries, "RECENT_RECORDS", 8)
    quiet = (Record(caller="ann", skill=f"s{n}", happened_at_ms=n) for n in range(1, 13))
    await audit.append(*quiet, *(Record(caller="bob", happened_at_ms=50) for _ in range(9)))
    found = await audit.query(Caller("ann"), page_size=3)
    assert [record.sequence for record in found] == list(range(12, 0, -1))


async def test_a_page_of_large_records_holds_fewer(audit):
    await audit.append(*(Record(input_json="1" * size) for size in (4 * MIB, MIB, MIB, MIB)))
    assert [[r.sequence for r in page] for page in await audit.pages()] == [[4, 3], [2], [1]]
    assert len(await audit.export()) == 5


@pytest.mark.parametrize("new_replica", ["sqlite"], indirect=True)
async def test_a_made_up_page_token_is_refused(audit):
    for token in ("next", "1:", "9" * 30 + ":1"):
        with refused("INVALID_ARGUMENT", "page_token"):
            await audit.query(page_token=token)
