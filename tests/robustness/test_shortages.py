"""No disk, no database, no audit service, and a watcher that does not read."""

import threading

import psutil
import pytest
import sqlalchemy as sa

from agent_reach_sdk import Chunk
from agentreach.v1.executor_pb2 import WatchTaskRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB, MIB
from chaos.proxy import Proxy
from tests.support.client import refused
from tests.support.disks import full_disk
from tests.support.stage import WRITE, Stage, state
from tests.support.waiting import until

SERVICES = ("registry", "router", "executor", "audit")
OUTBOX_BYTES = 64 * KIB


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh({"REACH_MAX_OUTBOX_BYTES": str(OUTBOX_BYTES)}, services=SERVICES) as mesh:
        yield mesh


def accepted(stage, **fields):
    try:
        return stage.submit(**fields)
    except ReachError as error:
        if not error.retryable:
            raise
        return None


def refuses_new_work_and_recovers(mesh, shortage, cause, still_lists=False):
    with Stage(mesh) as stage:
        stage.allow()
        link = stage.attach(scope=WRITE)
        earlier, running = stage.submit(), link.next()
        pid = mesh["executor"].pid
        with shortage:
            link.finish(running, "kept")
            with refused("STORE_UNAVAILABLE", f"the database cannot be used: .*{cause}") as caught:
                stage.submit("refused")
            assert caught.value.retryable
            assert link.idle("acks")
            assert state(stage.now(earlier)) == "running"
            if still_lists:
                [listed] = stage.admin.ListTasks(skill=stage.skill).tasks
                assert (listed.task_id, state(listed)) == (earlier.task_id, "running")
        later = until(lambda: accepted(stage, payload="later"))
        assert stage.ended(earlier).output_json == '"kept"'
        assert link.next().task_id == later.task_id
        assert len(stage.admin.ListTasks(skill=stage.skill).tasks) == 2
        assert len(stage.audited(task_id=earlier.task_id)) == 1
        assert (mesh["executor"].alive, mesh["executor"].pid) == (True, pid)


def test_a_full_disk_refuses_new_work_loses_no_result_and_heals(mesh):
    refuses_new_work_and_recovers(mesh, full_disk(mesh["executor"].pid), "disk", still_lists=True)


def test_an_absent_database_refuses_new_work_loses_no_result_and_heals(new_mesh, postgres):
    with Proxy(f"127.0.0.1:{postgres.port}") as link:
        url = str(sa.make_url(postgres.create_database()).set(port=link.port))
        with new_mesh(database=url, services=SERVICES) as mesh:
            refuses_new_work_and_recovers(mesh, link.refusing(), "connection")


def test_a_full_audit_outbox_refuses_new_tasks_but_not_results(mesh):
    with Stage(mesh) as stage:
        stage.allow()
        link = stage.attach()
        tasks = [stage.submit(), stage.submit()]
        mesh["audit"].kill()
        link.finish(link.next(), "x" * OUTBOX_BYTES)
        stage.ended(tasks[0])
        with refused("OVERLOADED", "audit service is away") as caught:
            stage.submit()
        assert caught.value.retry_after_ms
        link.finish(link.next(), "kept")
        assert stage.ended(tasks[1]).output_json == '"kept"'

        mesh["audit"].start()
        mesh["audit"].wait_ready()
        until(lambda: accepted(stage))
        records = stage.audited(2, skill=stage.skill, kind="call")
        assert [record.task_id for record in records] == [task.task_id for task in tasks]


def test_watchers_that_do_not_read_cost_bounded_memory_and_hold_up_nobody(mesh, connect, offer):
    chunks, chunk_bytes, idlers = 800, 128 * KIB, 3
    halfway, go_on = 300, threading.Semaphore(0)

    def flood(ctx):
        for index in range(chunks):
            if index in (0, halfway):
                assert go_on.acquire(timeout=60)
            ctx.emit(str(index).ljust(chunk_bytes))

    caller, executor = connect(mesh), psutil.Process(mesh["executor"].pid)
    task = caller.invoke_skill(offer(connect(mesh), flood), sync_wait_ms=0)
    with Stage(mesh) as stage:
        direct = stage.client(caller.agent_id, mesh["executor"].address)
        watch = ExecutorServiceStub(direct.channel).WatchTask
        request = WatchTaskRequest(task_id=task.task_id)
        idle = [watch(request, metadata=direct.metadata) for _ in range(idlers)]
        for stream in idle:
            next(stream)
        go_on.release()
        sizes = []
        for event in task.events():
            if isinstance(event, Chunk):
                sizes.append(executor.memory_info().rss)
                if len(sizes) == halfway:
                    go_on.release()
        assert (task.status, len(sizes)) == ("succeeded", chunks)
        # Keeping what one of them has not read would take twice this.
        assert max(sizes[halfway:]) - max(sizes[:halfway]) < 31 * MIB
        late = [int(event.chunk) for page in idle[0] for event in page.events if event.chunk]
        assert late == list(range(chunks))
