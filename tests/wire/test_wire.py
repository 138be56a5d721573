"""What both ends of every connection share."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentreach.wire import jsontext
from agentreach.wire.batcher import Batcher
from agentreach.wire.limits import BATCH_BYTES, check_size
from reach_model.patterns import matches
from tests.support.client import refused


@given(st.lists(st.integers(0, 15), min_size=1, max_size=40))
def test_batches_keep_the_order_and_the_bounds(sizes):
    async def drain():
        batcher, batches, done = Batcher(max_items=4), [], asyncio.Event()
        for item in enumerate(sizes):
            batcher.put(item, item[1] * BATCH_BYTES // 10)

        async def send(batch):
            batches.append(batch)
            if not batcher:
                done.set()

        running = asyncio.create_task(batcher.run(send))
        await done.wait()
        running.cancel()
        return batches

    batches = asyncio.run(drain())
    assert [item for batch in batches for item in batch] == list(enumerate(sizes))
    for batch in batches:
        assert len(batch) == 1 or (len(batch) <= 4 and sum(size for _, size in batch) <= 10)


def test_a_batch_is_whole_by_its_items_or_its_bytes():
    for sizes, whole in (([0, 0], False), ([0, 0, 0], True), ([BATCH_BYTES], True)):
        batcher = Batcher(max_items=3)
        for size in sizes:
            batcher.put(None, size)
        assert batcher.has_whole_batch == whole


async def test_a_producer_waits_for_room():
    batcher = Batcher(max_items=1)
    for item in range(5):
        batcher.put(item)
    room = asyncio.create_task(batcher.room())
    await asyncio.sleep(0)
    assert not room.done()
    running = asyncio.create_task(batcher.run(lambda batch: asyncio.sleep(0)))
    await room
    running.cancel()


def test_values_survive_json_exactly():
    @dataclass
    class Row:
        day: date

    value = {"n": 2**53 + 1, "huge": 10**30, "text": "华南 🌧️", "row": Row(date(2027, 1, 2))}
    assert jsontext.loads(jsontext.dumps(value)) == {**value, "row": {"day": "2027-01-02"}}


@pytest.mark.parametrize("value", [float("nan"), object(), "\ud800", {(1, 2): 3}])
def test_a_value_without_a_json_form_is_refused(value):
    with refused("INVALID_ARGUMENT", "cannot be sent as JSON"):
        jsontext.dumps([value])


@pytest.mark.parametrize("text", ["", "{", "[1,]", "NaN", "1 2", '"\n"', "{'a': 1}", '"\\x"'])
def test_text_that_is_not_json_is_refused(text):
    with refused("INVALID_ARGUMENT", "not valid JSON"):
        jsontext.check(text, "payload")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (r'"\ud800"', r"\\ud800 is half of a surrogate pair"),
        (r'{"a": "\\\uD83D."}', r"\\uD83D is half"),
        (r'["\ud83d\ude00", "\udc00", "and more"]', r"\\udc00 is half"),
        (r'{"\ud800\u0041": 1}', r"\\ud800 is half"),
        (r'["\\ud800"', "truncated"),
        (r'["\ud83d\ude00"', "truncated"),
        (r'"\ud83d\ude', "truncated"),
    ],
)
def test_half_a_surrogate_pair_is_told_from_text_that_was_cut_off(text, cause):
    for read in (jsontext.check, jsontext.loads):
        with refused("INVALID_ARGUMENT", cause):
            read(text, "payload")


@pytest.mark.parametrize(
    "text", ['{"b":1e400}', "[-1e400]", "9" * 5000], ids=["big", "low", "long"]
)
def test_a_number_that_could_not_be_read_later_is_refused_now(text):
    with refused("INVALID_ARGUMENT", "out of range"):
        jsontext.check(text, "payload")


def test_depth_is_limited_and_brackets_in_strings_do_not_count():
    jsontext.check("[" * 100 + json.dumps('\\"[{' * 500) + "]" * 100, "payload")
    with refused("TOO_LARGE", "100 levels"):
        jsontext.check('{"a":' * 101 + "1" + "}" * 101, "payload")
    with refused("TOO_LARGE", "100 levels"):
        jsontext.check("[" * 1_000_000, "payload")


def test_an_unclosed_string_is_refused_without_rescanning_it():
    with refused("INVALID_ARGUMENT"):
        jsontext.check("[]" * 101 + '"' + '\\"' * 2_000_000, "payload")


def test_sizes_are_counted_in_bytes():
    check_size("payload", "华" * 3, 9)
    with refused("TOO_LARGE", "12 bytes"):
        check_size("payload", "华" * 4, 9)


@given(st.text("ab*", max_size=6), st.text("ab", max_size=6))
def test_patterns_agree_with_the_shell(pattern, name):
    assert matches(pattern, name) == fnmatchcase(name, pattern)
