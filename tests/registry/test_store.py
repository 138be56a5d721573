"""One contract, for etcd and for its stand-in."""

import asyncio

import pytest
from aetcd import rpc

from reach_registry.catalog import Catalog
from reach_registry.feed import Feed
from reach_registry.mirror import Mirror
from reach_registry.store import MAX_OPERATIONS, MAX_WRITE_BYTES, Write, embedded, unavailable
from reach_registry.store import etcd as etcd_store
from reach_registry.sweeper import sweep
from tests.support.client import refused
from tests.support.waiting import eventually, running


@pytest.fixture
async def mirror(store):
    seen = {}
    mirror = Mirror(store, lambda _, changes: seen.update(changes), lambda stale: None)
    mirror.seen = seen
    async with running(mirror.follow()):
        await mirror.loaded.wait()
        yield mirror


async def values(store):
    return {key: item.value for key, item in (await store.snapshot())[1].items()}


async def test_a_write_happens_only_while_its_guards_hold(store):
    revision = await store.commit({"a": 0}, Write({"a": b"1", "名": b""}))
    assert await store.commit({"a": 0}, Write({"a": b"2", "c": b"2"})) is None
    assert await store.commit({"a": 0}, Write()) is None
    assert await store.commit({"a": revision}, Write({"a": None, "b": b"3"})) > revision
    assert await values(store) == {"名": b"", "b": b"3"}


async def test_one_of_many_racing_writers_wins(store):
    racers = (store.commit({"a": 0}, Write({"a": b"%d" % n})) for n in range(20))
    winners = [n for n, revision in enumerate(await asyncio.gather(*racers)) if revision]
    assert [b"%d" % n for n in winners] == [(await values(store))["a"]]


async def test_a_watch_reports_each_later_revision_whole_and_in_order(store):
    before = await store.commit({}, Write({"old": b""}))
    one = await store.commit({}, Write({"a": b"1", "b": b"1"}))
    seen = []
    async with running(store.watch(before, lambda *change: seen.append(change))):
        two = await store.commit({}, Write({"a": None, "absent": None}))
        await eventually(lambda: len(seen) == 2)
    assert seen == [(one, {"a": (b"1", one, 0), "b": (b"1", one, 0)}), (two, {"a": None})]


async def test_a_watch_from_a_compacted_revision_fails(store):
    start = await store.commit({}, Write({"a": b""}))
    writes = (store.commit({}, Write({"a": b""})) for _ in range(embedded.HISTORY_REVISIONS + 1))
    newest = max(await asyncio.gather(*writes))
    if isinstance(store, etcd_store.EtcdStore):
        await store._members[0].kv.Compact(rpc.CompactionRequest(revision=newest))
    with refused("STORE_UNAVAILABLE", "compaction"):
        await store.watch(start, print)


async def test_a_snapshot_spans_pages(store, monkeypatch):
    monkeypatch.setattr(etcd_store, "PAGE_KEYS", 7)
    wanted = {f"k{n}": b"%d" % n for n in range(MAX_OPERATIONS)}
    await store.commit({}, Write(dict(wanted)))
    assert await values(store) == wanted


async def test_a_write_past_either_limit_is_refused(store):
    with refused("TOO_LARGE"):
        await store.commit({}, Write({f"k{n}": b"" for n in range(MAX_OPERATIONS + 1)}))
    with refused("TOO_LARGE"):
        await store.commit({}, Write({"k": b"x" * MAX_WRITE_BYTES}))


async def test_a_lease_lasts_while_it_is_renewed_and_cannot_be_revived(store):
    kept, dropped = await store.grant(5), await store.grant(1)
    assert (kept.ttl_s, dropped.ttl_s) == (5, 2)
    await store.commit({}, Write({"a": b"", "b": b""}, {"a": kept.id, "b": dropped.id}))

    async def only_the_renewed_is_left():
        assert await asyncio.gather(store.renew(kept.id), store.renew(kept.id)) == [True, True]
        return await values(store) == {"a": b""}

    await eventually(only_the_renewed_is_left)
    assert not await store.renew(dropped.id)
    with refused("LEASE_LOST"):
        await store.commit({}, Write({"b": b""}, {"b": dropped.id}))


async def test_a_write_beyond_one_transaction_commits_whole_and_leaves_no_garbage(store, mirror):
    large = {f"k{n}": bytes([n + 1]) * 200_000 for n in range(20)}
    await mirror.transact(["k0"], lambda write: write.values.update(large))
    assert {key: item.value for key, item in mirror.seen.items()} == large
    assert len({item.revision for item in mirror.seen.values()}) == 1

    stored = await values(store)
    await sweep(mirror, Catalog(Feed()), 2**62)
    assert await values(store) == stored
    await mirror.transact([], lambda write: write.values.update(dict.fromkeys(large)))
    await sweep(mirror, Catalog(Feed()), 0)
    assert await values(store) == {}


async def test_a_commit_whose_reply_is_lost_is_not_made_twice(store, mirror, monkeypatch):
    real_commit, decisions = store.commit, []

    async def lose_the_first_reply(guards, write):
        monkeypatch.setattr(store, "commit", real_commit)
        await real_commit(guards, write)
        raise unavailable("the reply was lost")

    def count(write):
        decisions.append(1)
        write.values["count"] = b"%d" % len(decisions)

    monkeypatch.setattr(store, "commit", lose_the_first_reply)
    await mirror.transact(["count"], count)
    assert await values(store) == {"count": b"1"}


async def test_the_stand_in_keeps_all_but_leased_keys_and_admits_one_process(tmp_path):
    store = embedded.EmbeddedStore(tmp_path)
    async with running(store.run()):
        lease = await store.grant(60)
        revision = await store.commit({}, Write({"a": b"1", "b": b""}, {"b": lease.id}))
    with refused("INVALID_ARGUMENT", "another registry"):
        embedded.EmbeddedStore(tmp_path)
    await store.close()
    reopened = embedded.EmbeddedStore(tmp_path)
    assert await reopened.snapshot() == (revision, {"a": (b"1", revision, 0)})
    await reopened.close()
