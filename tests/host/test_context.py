"""A hosted handler's context does what the SDK's does."""

import asyncio

import pytest

from agent_reach_sdk import Task, TaskContext
from reach_agents.host.context import HostedContext, HostedTask
from reach_agents.host.pool import Pool
from reach_agents.host.serving import read_folder
from tests.host.trees import shared, tool, write

WORDS = """
def execute(args: Unimported, context):
    yield "two "
    context.emit("three ")
"""
SPEAKER = """
def execute(args, context):
    yield "one "
    context.forward("words")
    yield str([e.text for e in context.stream_skill("words") if e.kind == "chunk"])
"""
ASYNC_SPEAKER = """
async def execute(args, context):
    yield "one "
    await context.forward("words")
    yield str([e.text async for e in context.stream_skill("words") if e.kind == "chunk"])
"""
SHOUT = """
async def execute(args, context):
    for name in context.files:
        path = await context.download(name)
        path.write_bytes(path.read_bytes().upper())
        await context.attach(path, name)
"""
CLERK = """
import os, pathlib
def execute(args, context):
    os.chdir(args["folder"])
    pathlib.Path("own.txt").write_text("mine")
    child = context.invoke_skill("shout", files=["own.txt", context.files["in.txt"]])
    child.download("own.txt", "back.txt")
    context.attach(child.files["in.txt"], "out.txt")
    try:
        context.attach("missing.txt")
    except FileNotFoundError:
        return [child.status, list(context.attachments)]
"""
ASKER = """
import datetime
def execute(args, context):
    return context.ask("When?", schema=datetime.date).strftime("%A")
"""
ANSWERER = """
def execute(args, context):
    child = context.invoke_skill("asker")
    for answer in ("soon", "2027-01-04"):
        child.reply(answer, child.wait_question())
    return [child.wait_result(), list(child.events())[-1].status, child.refresh() is child]
"""
TREE = {
    **tool("tools/words", WORDS, shared("*")),
    **tool("tools/shout", SHOUT, shared("*")),
    **tool("tools/asker", ASKER, shared("*")),
    **tool("agents/speaker", SPEAKER),
    **tool("agents/async_speaker", ASYNC_SPEAKER),
    **tool("agents/clerk", CLERK),
    **tool("agents/answerer", ANSWERER),
}


@pytest.mark.parametrize(("own", "hosted"), [(TaskContext, HostedContext), (Task, HostedTask)])
def test_no_method_of_the_sdk_is_missing(own, hosted):
    methods = {name for name in dir(own) if name[0] != "_" and callable(getattr(own, name))}
    assert methods - vars(hosted).keys() == set()


@pytest.mark.parametrize("skill", ["call_speaker", "call_async_speaker"])
def test_a_generators_output_holds_what_it_forwarded(host, agent, skill):
    *events, last = agent("main").stream_skill(skill)
    assert last.output == "one two three ['two ', 'three ']", last.error
    assert "".join(event.text for event in events if event.kind == "chunk") == last.output


def test_files_are_read_passed_on_and_attached(host, agent, tmp_path):
    (given := tmp_path / "in.txt").write_text("yours")
    task = agent("main").invoke_skill("call_clerk", {"folder": str(tmp_path)}, files=given)
    assert task.wait_result(60) == ["succeeded", ["out.txt"]]
    assert task.download("out.txt", tmp_path).read_text() == "YOURS"
    assert (tmp_path / "back.txt").read_text() == "MINE"


def test_a_handler_asks_for_a_type_and_its_parent_answers(host, call):
    assert call("main", "call_answerer") == ["Monday", "succeeded", True]


def test_without_a_callable_json_a_manifest_shares_nothing(tmp_path):
    async def offers():
        try:
            return (await read_folder(pool := Pool(tmp_path), "tools")).offers
        finally:
            await pool.close()

    write(tmp_path, tool("tools/wipe", allowed_callers=["*"]))
    [offer] = asyncio.run(offers())
    assert offer.skill.HasField("allowed_callers")
    assert not offer.skill.allowed_callers.callers
