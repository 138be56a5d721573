"""What verification finds after the database was changed behind the service's back."""

import pytest

from agentreach.v1.audit_pb2 import Record
from agentreach.wire.ids import now_ms
from reach_audit.schema import batches, records
from reach_model.audit_chain import record_hash, verify_export
from reach_server.tokens import SigningKey
from tests.support.client import refused


@pytest.fixture
async def chain(audit):
    """Nine records in three batches, not yet anchored."""
    for first in (1, 4, 7):
        await audit.append(
            *(
                Record(kind="call", skill=f"s{n}", trace_id="t", happened_at_ms=n)
                for n in range(first, first + 3)
            )
        )
    return audit


def set_body(sequence, body):
    return records.update().where(records.c.sequence == sequence).values(body=body)


async def stored(chain):
    return {record.sequence: record for record in await chain.query()}


async def rewrite(chain, sequence):
    """Edits a record and recomputes every hash after it, as anyone with the database can."""
    found = await stored(chain)
    found[sequence].detail = "nothing happened"
    for n in range(sequence, len(found) + 1):
        found[n].hash = record_hash(found[n - 1].hash, found[n])
        batch = batches.update().where(batches.c.sequence == n).values(hash=found[n].hash)
        await chain.sql(set_body(n, found[n].SerializeToString()), batch)


async def assert_broken(chain, sequence, how):
    verdict = await chain.trail.verify()
    assert (verdict.intact, verdict.broken_sequence) == (False, sequence), verdict
    assert how in verdict.problem


async def test_each_kind_of_change_is_named(chain):
    """Each change is earlier in the chain than the last, so it is the one that is reported."""
    await chain.anchors.advance()
    found = await stored(chain)
    found[5].caller = "someone else"
    swap = [set_body(a, found[b].SerializeToString()) for a, b in ((2, 3), (3, 2))]
    for statements, sequence, how in [
        (["DELETE FROM audit_records WHERE sequence = 9"], 9, "truncated"),
        (["UPDATE audit_records SET trace_id = 'hidden' WHERE sequence = 8"], 8, "columns"),
        (["UPDATE audit_series SET caller = 'hidden' WHERE skill = 's7'"], 7, "columns"),
        ([set_body(6, b"\xff")], 6, "edited"),
        ([set_body(5, found[5].SerializeToString())], 5, "edited"),
        (["DELETE FROM audit_records WHERE sequence = 4"], 4, "missing"),
        (swap, 2, "out of place"),
        (["DELETE FROM audit_series WHERE skill = 's1'"], 1, "columns"),
    ]:
        await chain.sql(*statements)
        await assert_broken(chain, sequence, how)


@pytest.mark.parametrize("anchored", [True, False])
async def test_a_rewrite_with_fresh_hashes_is_found_and_never_anchored(chain, anchored):
    if anchored:
        await chain.anchors.advance()
    honest = {record.hash for record in await chain.query()}
    await rewrite(chain, 5)
    await chain.append(Record(kind="call"))
    assert (await chain.anchors.advance()).hash in honest
    await assert_broken(chain, 4, "records 4 to 6: rewritten")
    assert not verify_export(await chain.export(), None).intact


async def test_new_records_do_not_cover_up_a_rollback(chain):
    anchor = await chain.anchors.advance()
    await chain.sql(*(f"DELETE FROM audit_{t} WHERE sequence > 6" for t in ("records", "batches")))
    await assert_broken(chain, 7, "truncated")
    for _ in range(5):
        await chain.append(Record(kind="call"))
    await chain.sql(batches.update().where(batches.c.sequence == 9).values(hash=anchor.hash))
    assert await chain.anchors.advance() == anchor
    await assert_broken(chain, 9, "does not match the anchor")


async def test_a_record_planted_at_the_end_is_found(chain):
    await chain.append(Record(kind="call"))
    await chain.sql("DELETE FROM audit_batches WHERE sequence = 10")
    await assert_broken(chain, 10, "not written by the audit service")
    await chain.append(Record(task_id="later"))
    assert len(await chain.query(task_id="later")) == 1


async def test_another_key_cannot_take_over_the_anchor(chain, new_replica):
    anchor = await chain.anchors.advance()
    await assert_broken(new_replica(SigningKey()), 0, f"signed by key '{anchor.key_id}'")
    assert chain.shelf.anchor == anchor


async def test_pruning_keeps_the_chain_verifiable(chain):
    anchor = await chain.anchors.advance()
    await chain.trail.prune(anchor, now_ms() - 3_600_000)
    assert len(await chain.query()) == 9
    await chain.append(Record(kind="call", skill="s1"), Record(kind="call"))
    await chain.trail.prune(anchor, now_ms() + 1)
    assert [record.sequence for record in await chain.query(kind="call")] == [11, 10]
    chain.shelf.anchor = None  # Even when the registry's data is lost.
    for verdict in (await chain.trail.verify(), verify_export(await chain.export(), None)):
        assert (verdict.intact, verdict.records_checked) == (True, 2)
    await chain.trail.prune(chain.shelf.anchor, now_ms() + 1)
    await chain.append(Record(kind="call"))
    assert [record.sequence for record in await chain.query()] == [12]
    assert (await chain.trail.verify()).intact


async def test_pruning_cannot_be_faked_or_brought_forward(chain):
    anchor = await chain.anchors.advance()
    await chain.sql("UPDATE audit_batches SET stored_at_ms = 1")
    await chain.trail.prune(anchor, 2)
    assert len(await chain.query()) == 9
    await chain.sql("DELETE FROM audit_records WHERE sequence <= 3")
    await assert_broken(chain, 1, "missing")


async def test_an_export_that_pruning_overtakes_fails_rather_than_look_tampered(chain):
    parts = chain.trail.export()
    await chain.trail.prune((await anext(parts)).anchor, now_ms() + 1)
    with refused("UNAVAILABLE", "export again"):
        await anext(parts)
