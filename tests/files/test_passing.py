"""Files between callers and skills, through the SDK and the `reach` command."""

import asyncio
import hashlib
import json
import os
from pathlib import Path

import pytest

from agent_reach_sdk import File, ReachError
from agentreach.wire.limits import FILE_PART_BYTES
from agentreach.wire.transfers import local_name
from tests.support.client import refused
from tests.support.waiting import until


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def reverse(ctx):
    for name in ctx.files:
        path = ctx.download(name)
        path.write_bytes(path.read_bytes()[::-1])
        ctx.attach(path, name)
    return str(path)


@pytest.mark.parametrize("size", [0, FILE_PART_BYTES, FILE_PART_BYTES + 5])
def test_a_file_goes_to_a_handler_and_another_comes_back(offer, caller, new_file, tmp_path, size):
    sent = new_file("报告 1.bin", size)
    task = caller.invoke_skill(offer(reverse), files=[sent], sync_wait_ms=0)
    saved = task.download(sent.name, tmp_path)
    assert (saved.name, saved.read_bytes()) == ("报告 1 (2).bin", sent.read_bytes()[::-1])
    assert (task.files[sent.name].size, task.files[sent.name].sha256) == (size, sha256(saved))
    until(lambda: not Path(task.wait_result()).parent.exists())
    with refused("NOT_FOUND", "it has '报告 1.bin'"):
        task.download("other")


async def test_files_pass_down_and_up_by_reference_and_are_audited(
    offer, new_async_agent, new_file, tmp_path, stage
):
    caller, sent = await new_async_agent(), new_file(size=10)
    child = await asyncio.to_thread(offer, reverse)

    async def parent(ctx):
        below = await ctx.invoke_skill(child, files={"renamed": ctx.files[sent.name]})
        await below.wait_result()
        return await ctx.attach(below.files["renamed"], "result")

    skill = await asyncio.to_thread(offer, parent)
    task = await caller.invoke_skill(skill, files=await caller.upload(sent))
    saved = await task.download("result", tmp_path / "out")
    assert await task.wait_result() == {"name": "result", "size": 10, "sha256": sha256(saved)}
    assert saved.read_bytes() == sent.read_bytes()[::-1]
    records = stage.audited(6, trace_id=task.trace_id, kind="file")
    assert sorted((r.skill, r.outcome, r.detail.split()[1][:-1]) for r in records) == sorted(
        [
            *((each, "passed", sha256(sent)) for each in (skill, child)),
            *((each, "attached", sha256(saved)) for each in (skill, child)),
            (child, "downloaded", sha256(sent)),
            (skill, "downloaded", sha256(saved)),
        ]
    )


def test_a_replay_replaces_its_attachments_and_repeats_no_call(offer, caller, new_file, tmp_path):
    sent, same = [], new_file("same", 10)
    send = offer(lambda ctx, **_: sent.append(sorted(ctx.files)), scope="write")

    def handler(ctx):
        kept = ctx.attachments.get("kept") or ctx.attach(new_file(f"k{ctx.attempt}", 9), "kept")
        ctx.attach(new_file(f"r{ctx.attempt}", 9), "replaced")
        again = ctx.attach(same)
        ctx.invoke_skill(send, {"see": again}, files=[kept, again]).wait_result()
        ctx.invoke_skill(send, files={"x": same}).wait_result()
        if ctx.attempt == 1:
            raise ReachError("FLAKY", "again", retryable=True)
        ctx.invoke_skill(send, files={"x": new_file("other", 9)}).wait_result()

    task = caller.invoke_skill(offer(handler, scope="write"))
    task.wait_result()
    assert sent == [["kept", "same"], ["x"], ["x"]]
    hashes = {name: file.sha256 for name, file in task.files.items()}
    expected = {"kept": "k1", "replaced": "r2", "same": "same"}
    assert hashes == {name: sha256(tmp_path / source) for name, source in expected.items()}


def test_an_idempotency_key_covers_the_files(offer, caller, new_file):
    skill, first = offer(lambda: 1), new_file("a", 5)
    tasks = [caller.invoke_skill(skill, files=first, idempotency_key="k") for _ in range(2)]
    assert tasks[0].task_id == tasks[1].task_id
    with refused("IDEMPOTENCY_CONFLICT", "files"):
        caller.invoke_skill(skill, files={"a": new_file("b", 5)}, idempotency_key="k")


def test_a_name_is_never_a_path(offer, caller, new_file, tmp_path, monkeypatch):
    name, folder = "../up/x.txt", tmp_path / "here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    task = caller.invoke_skill(offer(reverse), files={name: new_file(size=3)})
    assert list(folder.iterdir()) == []
    assert task.download(name).resolve() == folder / "_up_x.txt"
    assert [path.name for path in folder.iterdir()] == ["_up_x.txt"]


def test_a_download_respects_what_its_destination_is(offer, caller, new_file, tmp_path):
    sent = {"a": new_file("one", 3), "b": new_file("two", 4)}
    task = caller.invoke_skill(offer(reverse), files=sent)
    assert [task.download(name, f"{tmp_path}/new/") for name in sent] == [
        tmp_path / "new" / name for name in sent
    ]
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    task.download("a", link)
    assert (private.stat().st_size, private.stat().st_mode & 0o777) == (3, 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    with refused("INVALID_ARGUMENT", "regular file"):
        task.download("a", pipe)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("..", "file"),
        (".profile", "profile"),
        ("-rf", "rf"),
        ("C:\\a\\b.txt", "C__a_b.txt"),
        ("NUL.txt", "_NUL.txt"),
        ("a\u202eb", "a_b"),
        ("华" * 250 + ".csv", "华" * 65 + ".csv"),
    ],
)
def test_a_name_is_saved_as_a_plain_one(name, saved):
    assert local_name(name) == saved


def test_what_cannot_be_sent_is_refused_with_its_cause(offer, caller, new_file, tmp_path):
    skill, path = offer(lambda: 1), new_file(size=1)
    os.mkfifo(pipe := tmp_path / "pipe")
    with (huge := tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(2**31 + 1)
    for files, reason, cause in [
        ([path, path], "INVALID_ARGUMENT", "two files are named"),
        ({"a\nb": path}, "INVALID_ARGUMENT", "control characters"),
        ({"a": b"bytes"}, "INVALID_ARGUMENT", "a path or a File"),
        (File("a", 1, "0" * 64), "INVALID_ARGUMENT", "only describes a file"),
        (tmp_path, "INVALID_ARGUMENT", "not a regular file"),
        (pipe, "INVALID_ARGUMENT", "not a regular file"),
        (dict.fromkeys(map(str, range(101)), path), "TOO_LARGE", "the limit is 100"),
        (huge, "TOO_LARGE", "the limit is 2,147,483,648"),
    ]:
        with refused(reason, cause):
            caller.invoke_skill(skill, files=files)
    with pytest.raises(FileNotFoundError, match="absent"):
        caller.upload(tmp_path / "absent")


def test_a_file_that_changed_in_the_store_is_not_saved(mesh, offer, caller, new_file, tmp_path):
    task = caller.invoke_skill(offer(reverse), files=new_file("a", 4))
    task.wait_result()
    part = mesh.directory / "files" / task._task.files[0].file_id / "000000"
    (earlier := tmp_path / "earlier").write_text("mine")
    for damage in (lambda: part.write_bytes(b"oops"), lambda: part.write_bytes(b"o"), part.unlink):
        damage()
        with refused("FILE_DAMAGED"):
            task.download("a", earlier)
    assert earlier.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "earlier"]


@pytest.mark.usefixtures("as_admin")
def test_the_command_passes_and_saves_files(offer, reach, new_file, tmp_path):
    skill, sent = offer(reverse), new_file(size=100)
    called = reach("call", skill, "--as", "someone", "--file", sent, "--save", tmp_path / "out")
    assert (tmp_path / "out" / sent.name).read_bytes() == sent.read_bytes()[::-1]
    assert "saved as" in called.err
    task_id = json.loads(reach("call", skill, "--file", sent, "--json").err.split("\n")[0])[
        "task_id"
    ]
    assert "data.bin (100 bytes)" in reach("task", "get", task_id).out
    reach("task", "download", task_id, sent.name, "--to", tmp_path / "copy", "--inputs")
    assert (tmp_path / "copy").read_bytes() == sent.read_bytes()
    reach("task", "download", task_id, sent.name, "--to", f"{tmp_path}/new/")
    assert (tmp_path / "new" / sent.name).is_file()
    [listed] = reach("task", "download", task_id, "--to", tmp_path / "all", "--json").json
    assert listed["sha256"] == sha256(Path(listed["path"]))
    assert "it has 'data.bin'" in reach("task", "download", task_id, "x", status=1).err
    assert "No such file" in reach("call", skill, "--file", tmp_path / "no", status=1).err
