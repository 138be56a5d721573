"""Generator handlers, and parents that forward a child's stream."""

import asyncio
import threading

import pytest

from agent_reach_sdk import ReachError
from tests.support.client import refused


def standing(events):
    """The text that a watcher is left with."""
    chunks = []
    for event in events:
        if event.kind == "chunk":
            chunks.append(event.text)
        elif event.kind == "attempt":
            chunks.clear()
        elif event.kind == "retracted":
            del chunks[-event.chunks :]
    return "".join(chunks)


def words(text: str):
    yield from text.partition(" ")


async def async_words(text: str):
    for word in text.partition(" "):
        yield word


def stumbles(ctx):
    yield "wrong "
    yield "start"
    if ctx.attempt == 1:
        raise ReachError("FLAKY", "again", retryable=True)
    yield " made good"


@pytest.mark.parametrize("handler", [words, async_words])
def test_a_generator_streams_and_its_output_is_the_joined_text(offer, caller, handler):
    events = list(caller.stream_skill(offer(handler), {"text": "你好 world"}))
    assert [event.text for event in events if event.kind == "chunk"] == ["你好", " ", "world"]
    assert events[-1].output == "你好 world"


def test_a_chunk_arrives_while_the_generator_runs_and_its_return_value_wins(offer, caller):
    seen = threading.Event()

    def handler():
        yield "first"
        assert seen.wait(30)
        return {"tokens": 1}

    for event in caller.stream_skill(offer(handler)):
        if event.kind == "chunk":
            seen.set()
    assert event.output == {"tokens": 1}


def test_a_generator_that_yields_no_text_fails_and_is_closed(offer, caller):
    closed = []

    def handler():
        try:
            yield {"a": 1}
        finally:
            closed.append(True)

    with refused("INVALID_ARGUMENT", "must be text: it is a dict"):
        caller.invoke_skill(offer(handler)).wait_result()
    assert closed


def test_a_forwarded_stream_stays_right_through_two_parents_when_the_child_starts_over(
    offer, caller
):
    child = offer(stumbles)

    async def middle(ctx):
        ctx.emit("[")
        output = await ctx.forward(child)
        ctx.emit("]")
        return output

    def top(ctx, below: str):
        yield "Answer: "
        assert ctx.forward(below) == "wrong start made good"
        yield "."

    events = list(caller.stream_skill(offer(top), {"below": offer(middle)}))
    assert [event.chunks for event in events if event.kind == "retracted"] == [2]
    assert standing(events) == events[-1].output == "Answer: [wrong start made good]."


def test_a_failed_childs_chunks_are_taken_back_but_not_the_parents_among_them(offer, caller):
    interjected = threading.Event()

    def fails():
        yield "half an ans"
        assert interjected.wait(30)
        raise ValueError("no")

    broken, sound, contexts = offer(fails), offer(words), []

    def parent(ctx):
        contexts.append(ctx)
        try:
            ctx.forward(broken)
        except ReachError:
            return ctx.forward(sound, {"text": "plan B"})

    events = []
    for event in caller.stream_skill(offer(parent)):
        events.append(event)
        if event.kind == "chunk" and not interjected.is_set():
            contexts[0].emit("(aside) ")
            interjected.set()
    assert (standing(events), events[-1].output) == ("(aside) plan B", "plan B")


def test_children_forwarded_at_once_do_not_mix(offer, caller):
    async def slowly(letter: str):
        for _ in range(5):
            yield letter
            await asyncio.sleep(0.005)

    child = offer(slowly)

    async def parent(ctx):
        await asyncio.gather(*(ctx.forward(child, {"letter": letter}) for letter in "ab"))

    assert standing(caller.stream_skill(offer(parent))) in ("aaaaabbbbb", "bbbbbaaaaa")


def test_a_handler_reads_a_childs_events(offer, caller):
    child = offer(words)

    def loud(ctx):
        return standing(ctx.stream_skill(child, {"text": "a b"})).upper()

    async def async_loud(ctx):
        return standing([e async for e in ctx.stream_skill(child, {"text": "a b"})]).upper()

    assert [caller.invoke_skill(offer(f)).wait_result() for f in (loud, async_loud)] == ["A B"] * 2
