"""A large file on a mesh that keeps its files in a bucket, while executors die."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import psutil
from obstore.store import S3Store

from agent_reach_sdk import Agent
from agentreach.wire.limits import MIB
from tests.support.client import Client
from tests.support.files import upload
from tests.support.waiting import until

SIZE = 160 * MIB
MAX_GROWTH = SIZE // 2


def test_a_large_file_takes_little_memory_and_outlives_executors(new_mesh, bucket, tmp_path):
    with (sent := tmp_path / "large").open("wb") as file:
        for number in range(SIZE // MIB):
            file.write(bytes([number]) * MIB)
    services = ("registry", "router", "executor")
    with (
        new_mesh({"REACH_FILE_STORE": bucket}, services=services) as mesh,
        Agent("keeper").connect(mesh.address, token=mesh.admin_token) as keeper,
        Agent("caller").connect(mesh.address, token=mesh.admin_token) as caller,
        ThreadPoolExecutor() as threads,
    ):
        executor, tokens = mesh["executor"], []

        @keeper.skill("keep", scope="read_only", allowed_callers=["*"])
        def keep(ctx):
            ctx.attach(ctx.files["large"], "kept")
            tokens.append(ctx._attempt.dispatch.dispatch_token)
            return ctx.ask("Done?")

        def memory():
            return psutil.Process().memory_info().rss, psutil.Process(
                executor.pid
            ).memory_info().rss

        def through_a_death(job, under_way):
            """Returns the job's result, having watched the memory of both ends."""
            running, mine = threads.submit(job), memory()[0]
            until(under_way, 60)
            executor.kill()
            assert not running.done()
            executor.start()
            executor.wait_ready()
            idle, samples = memory()[1], []
            until(lambda: samples.append(memory()) or running.done(), 120)
            client_peak, executor_peak = map(max, zip(*samples, strict=True))
            assert client_peak - mine < MAX_GROWTH
            assert executor_peak - idle < MAX_GROWTH
            return running.result()

        keeper.register()
        task = through_a_death(
            lambda: caller.invoke_skill("keep", files=sent),
            lambda: S3Store.from_url(bucket).list().collect(),
        )
        assert task.wait_question(60)
        # Only the executor that owns the task can commit an attachment; another passes it on.
        peer = mesh.add_replica("executor")
        peer.wait_ready()
        with Client(peer.address, mesh.token("keeper")) as client:
            client.AttachFile(dispatch_token=tokens[0], file=upload(client, b"", "second"))
        peer.stop()
        assert task.reply("yes").wait_result(60) == "yes"
        assert list(task.files) == ["kept", "second"]
        saved = through_a_death(
            lambda: task.download("kept", tmp_path),
            lambda: any(part.stat().st_size for part in tmp_path.glob(".*.part")),
        )
    with sent.open("rb") as one, saved.open("rb") as other:
        assert len({hashlib.file_digest(file, "sha256").digest() for file in (one, other)}) == 1
    sent.unlink()
    saved.unlink()
