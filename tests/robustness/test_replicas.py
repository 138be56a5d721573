"""SDK agents on several executors that come and go."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach_sdk import Chunk
from chaos.outside import reaching_only
from chaos.proxy import Proxy
from chaos.readings import tasks_ended
from reach_executor.store.queries import SMALL_BYTES
from tests.support.client import Client, refused
from tests.support.waiting import revive, until

SERVICES = ("registry", "router", "executor")


@pytest.fixture(scope="module")
def replicated(new_mesh, postgres):
    with new_mesh(database=postgres.create_database(), services=SERVICES) as mesh:
        mesh.executors = [mesh["executor"], mesh.add_replica("executor")]
        yield mesh


@pytest.fixture
def mesh(replicated):
    revive(replicated.executors)
    return replicated


def submit_at(mesh, executor, subject, skill):
    with Client(executor.address, mesh.token(subject)) as client:
        return client.Submit(skill=skill).task.task_id


def test_an_agent_behind_one_proxy_calls_and_serves_tasks_of_every_executor(mesh, connect, offer):
    inner = offer(connect(mesh), lambda: "from inside")
    with Proxy(mesh.address) as door, reaching_only(door.address):
        laptop = connect(mesh, door.address)
        outer = offer(laptop, lambda ctx: ctx.invoke_skill(inner).wait_result())
        assert laptop.invoke_skill(inner).wait_result(30) == "from inside"
        for _ in range(2):
            for executor in mesh.executors:
                task = laptop.get_task(submit_at(mesh, executor, laptop.agent_id, inner))
                assert task.wait_result(30) == "from inside"
                with Client(executor.address, mesh.token("visitor")) as client:
                    task_id = client.Submit(skill=outer).task.task_id
                    served = client.GetTask(task_id=task_id, wait_ms=50_000).task
                assert (served.agent_id, served.output_json) == (laptop.agent_id, '"from inside"')
            # Its heartbeats travel on one connection, and all its streams on another.
            assert door.cut() == 2
        laptop.close()


def kill_the_owner(mesh):
    mesh.executors[0].kill()
    yield


def restart_each_in_turn(mesh):
    for executor in mesh.executors:
        executor.stop()
        yield
        executor.start()
        executor.wait_ready()
        yield


@pytest.mark.parametrize("upheaval", [kill_the_owner, restart_each_in_turn])
def test_a_handler_outlives_its_executor_and_its_watcher_sees_each_event_once(
    mesh, connect, offer, upheaval
):
    starts, emitted, seen, orders = [], [], [], queue.Queue()

    def narrate(ctx):
        starts.append(ctx.attempt)
        while not ctx.cancelled:
            ctx.emit(chunk := str(len(emitted)))
            emitted.append(chunk)
            try:
                return orders.get(timeout=0.02)
            except queue.Empty:
                continue
        return None

    def wait_for_a_new_chunk():
        newest = str(len(emitted) + 1)
        until(lambda: any(isinstance(event, Chunk) and event.text == newest for event in seen), 60)

    skill, caller = offer(connect(mesh), narrate), connect(mesh)
    task = caller.get_task(submit_at(mesh, mesh.executors[0], caller.agent_id, skill))
    with ThreadPoolExecutor() as threads:
        watching = threads.submit(lambda: [seen.append(event) for event in task.events()])
        try:
            wait_for_a_new_chunk()
            for _ in upheaval(mesh):
                wait_for_a_new_chunk()
        finally:
            orders.put("done")
        watching.result()
    assert (task.wait_result(), task.attempt, starts) == ("done", 1, [1])
    assert [event.text for event in seen if isinstance(event, Chunk)] == emitted
    assert [event.sequence for event in seen] == list(range(1, len(seen) + 1))


def test_clients_find_a_new_executor_spread_over_both_and_leave_a_dead_one(mesh, connect, offer):
    old, new = mesh.executors
    new.stop()
    skill = offer(connect(mesh, heartbeat_interval=1), lambda: "served", scope="read_only")
    # Each moves with a chance of one half, so all choose alike once in 8 million runs.
    callers = [connect(mesh, heartbeat_interval=1) for _ in range(24)]

    def everyone_calls():
        tasks = [caller.invoke_skill(skill, sync_wait_ms=0) for caller in callers]
        assert [task.wait_result(60) for task in tasks] == ["served"] * len(callers)

    def both_serve():
        before = [tasks_ended(executor) for executor in (old, new)]
        everyone_calls()
        return tasks_ended(old) > before[0] and tasks_ended(new) > before[1]

    everyone_calls()
    new.start()
    new.wait_ready()
    until(both_serve)
    old.kill()
    before = tasks_ended(new)
    everyone_calls()
    assert tasks_ended(new) - before == len(callers)


@pytest.mark.parametrize("size", [1, SMALL_BYTES + 1])
def test_a_repeat_at_another_executor_gets_the_stored_answer(mesh, connect, offer, size):
    skill = offer(connect(mesh), lambda text: text)
    request = {"skill": skill, "idempotency_key": skill, "wait_ms": 10_000}
    payload, other = (json.dumps({"text": letter * size}) for letter in "ab")
    answers = []
    for executor in mesh.executors:
        with Client(executor.address, mesh.token("repeater")) as client:
            task_id = client.Submit(payload_json=payload, **request).task.task_id
            answers.append(client.GetTask(task_id=task_id, wait_ms=50_000).task)
            with refused("IDEMPOTENCY_CONFLICT"):
                client.Submit(payload_json=other, **request)
    assert answers[0] == answers[1]
    assert json.loads(answers[1].output_json) == "a" * size
