"""What users test their handlers with."""

import pytest

from agent_reach_sdk import ReachError
from agent_reach_sdk.testing import AsyncRecordingContext, ChildCall, ChildResult, RecordingContext
from tests.support.client import refused


def test_it_records_what_a_handler_does_and_plays_its_children():
    def report(ctx, region):
        quarter = ctx.ask("Which quarter?", schema=int)
        ctx.progress(0.5, "summing")
        total = ctx.invoke_skill("sales", {"region": region, "quarter": quarter}).wait_result()
        ctx.checkpoint({"total": total})
        ctx.emit("Dear ")
        return ctx.forward("write", {"total": total})

    def write(total):
        yield from ("total: ", str(total))

    skills = {"sales": lambda region, quarter: 2**53 + quarter, "write": write}
    ctx = RecordingContext(skills=skills, answers=[1])
    assert report(ctx, "南") == "total: 9007199254740993"
    assert ctx.questions == ["Which quarter?"]
    assert ctx.calls[0] == ChildCall("sales", {"region": "南", "quarter": 1})
    assert ctx.progress_reports == [(0.5, "summing")]
    assert ctx.checkpoints == [{"total": 2**53 + 1}]
    assert ctx.chunks == ["Dear ", "total: ", "9007199254740993"]


async def test_an_async_handler_gets_its_history_checkpoint_and_failing_children():
    async def slow(**_):
        return "late"

    ctx = AsyncRecordingContext(
        skills={"down": ReachError("NO_STOCK", "none"), "slow": slow, "fixed": [1]},
        history=[("hi", "hello")],
        checkpoint=3,
        caller="ada",
    )
    assert (ctx.caller, ctx.last_checkpoint, ctx.history[0].output) == ("ada", 3, "hello")
    assert await (await ctx.invoke_skill("slow")).wait_result() == "late"
    assert await (await ctx.invoke_skill("fixed")).wait_result() == [1]
    failed = await ctx.invoke_skill("down")
    with refused("NO_STOCK"):
        await failed.wait_result()
    with refused("UNKNOWN_SKILL", "fake skills"):
        await ctx.invoke_skill("other")
    with refused("NO_ANSWER"):
        await ctx.ask("Sure?")


def test_a_handler_meets_the_real_checks():
    def fake(**payload):
        raise AssertionError("the fake's own check")

    ctx = RecordingContext(skills={"child": fake})
    with refused("INVALID_ARGUMENT", "JSON"):
        ctx.invoke_skill("child", {"when": object()})
    with pytest.raises(AssertionError, match="own check"):
        ctx.invoke_skill("child")
    ctx.cancel()
    with refused("CANCELLED"):
        ctx.progress(1)


def test_a_handler_reads_passes_and_attaches_files(tmp_path):
    def publish(ctx):
        source = ctx.download("../in.csv")
        (made := tmp_path / "upper.csv").write_bytes(source.read_bytes().upper())
        ctx.attach(made)
        child = ctx.invoke_skill("zip", files=[made, ctx.files["../in.csv"]])
        made.unlink()
        ctx.attach(child.files["all.zip"], "out.zip")
        return source.name, child.cancel().wait_result(), child.download("all.zip").read_bytes()

    ctx = RecordingContext(
        files={"../in.csv": b"a,b"}, skills={"zip": ChildResult(2, {"all.zip": b"PK"})}
    )
    assert publish(ctx) == ("_in.csv", 2, b"PK")
    assert ctx.attached == {"upper.csv": b"A,B", "out.zip": b"PK"}
    assert ctx.attachments["out.zip"].size == 2
    assert ctx.calls == [ChildCall("zip", {}, {"upper.csv": b"A,B", "../in.csv": b"a,b"})]
    with refused("NOT_FOUND", "in.csv"):
        ctx.download("other")
    with pytest.raises(FileNotFoundError):
        ctx.attach(tmp_path / "missing")
