"""Many requests at once for tasks that are only in the store, as after an executor's death."""

import asyncio

import pytest

from agentreach.wire.errors import ReachError
from reach_executor.store.loader import KEYS_PER_READ, Loader
from reach_server.sql import Database


@pytest.fixture
def database(tmp_path):
    yield (database := Database(f"sqlite:///{tmp_path}/empty.db"))
    database.close()


async def test_a_crowd_shares_reads_and_each_gets_its_own_answer(database):
    reads = []

    def doubled(_, keys):
        reads.append(keys)
        return {key: 2 * key for key in keys if key % 3}

    loader, keys = Loader(database, doubled), range(10 * KEYS_PER_READ)
    asking = [asyncio.create_task(loader.get(key)) for key in keys]
    await asyncio.sleep(0)
    asking[0].cancel()
    assert await asyncio.gather(*asking[1:]) == [2 * key if key % 3 else None for key in keys[1:]]
    assert len(reads) == 10


async def test_a_failed_read_fails_those_who_shared_it_and_no_later_one(database):
    def query(connection, keys):
        if "bad" in keys:
            connection.exec_driver_sql("SELECT * FROM nowhere")
        return dict.fromkeys(keys, "found")

    loader = Loader(database, query)
    failures = await asyncio.gather(loader.get("bad"), loader.get("good"), return_exceptions=True)
    assert [(type(each), each.reason) for each in failures] == [
        (ReachError, "STORE_UNAVAILABLE")
    ] * 2
    assert await loader.get("good") == "found"
