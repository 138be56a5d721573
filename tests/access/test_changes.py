"""A change of rules or tokens reaches every replica, and what is already open or queued there."""

import grpc
import pytest

from agentreach.v1.executor_pb2 import GetTaskRequest, WatchTaskRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.errors import ReachError
from reach_cli.local.keys import mint
from reach_server.tokens import SigningKey
from tests.support.stage import Stage, name, state
from tests.support.waiting import until

SERVICES = ("registry", "router", "executor")


@pytest.fixture(scope="module")
def doubled(new_mesh, postgres):
    with new_mesh(database=postgres.create_database(), services=SERVICES) as mesh:
        for replica in [mesh.add_replica(service) for service in SERVICES]:
            replica.wait_ready()
        yield mesh


def addresses(mesh, service):
    return [process.address for process in mesh.processes if process.service == service]


def refusal(call, **fields):
    try:
        answer = call(**fields)
    except ReachError as error:
        return error.reason
    return answer.refusal.reason if hasattr(answer, "refusal") else ""


@pytest.mark.parametrize(
    ("change", "reason"),
    [("route", "ROUTE_DENIED"), ("policy", "POLICY_DENIED"), ("token", "UNAUTHENTICATED")],
)
def test_a_change_reaches_plans_queues_and_streams_on_every_replica(doubled, change, reason):
    with Stage(doubled) as stage:
        stage.allow()
        provider = stage.register(agent={"max_concurrency": 1})
        subject, queued, streams = name("caller"), [], []
        callers = [stage.client(subject, at) for at in addresses(doubled, "executor")]
        previewers = [stage.client(subject, at) for at in addresses(doubled, "router")]
        executors = [each for each in doubled.processes if each.service == "executor"]
        assert len(callers) == len(previewers) == 2
        for caller, executor in zip(callers, executors, strict=True):
            link = stage.link(provider, executor)
            stage.submit(by=caller)
            link.next()
            queued.append(task := stage.submit(by=caller))
            assert state(task) == "pending"
        # These follow a task that goes on running, so only the loss of their token ends them.
        for caller in callers:
            running = next(t for t in caller.ListTasks().tasks if state(t) == "running")
            watch = ExecutorServiceStub(caller.channel).WatchTask
            request = WatchTaskRequest(task_id=running.task_id)
            streams.append(stream := watch(request, metadata=caller.metadata, timeout=60))
            stage.callback(stream.cancel)
            next(stream)

        if change == "token":
            stage.admin.RevokeToken(subject=subject)
        else:
            stage.document(change, source=subject, effect="deny")

        assert [stage.ended(task).error.reason for task in queued] == [reason, reason]
        for call in [*(c.Submit for c in callers), *(p.Preview for p in previewers)]:
            until(lambda call=call: refusal(call, skill=stage.skill) == reason)
        for stream in streams:
            if change == "token":
                with pytest.raises(grpc.RpcError, match="revoked"):
                    list(stream)
            else:
                assert stream.is_active()


def test_a_long_poll_gives_nothing_to_a_token_that_was_revoked_meanwhile(doubled):
    with Stage(doubled) as stage:
        stage.allow()
        executor = doubled["executor"]
        link, caller = stage.attach(), stage.client(name("caller"), executor.address)
        task, attempt = stage.submit(by=caller), link.next()
        poll = ExecutorServiceStub(caller.channel).GetTask.future(
            GetTaskRequest(task_id=task.task_id, wait_ms=50_000), metadata=caller.metadata
        )
        caller.GetTask(task_id=task.task_id)  # It follows the poll on one connection.
        stage.admin.RevokeToken(subject=caller.subject)
        until(lambda: refusal(caller.ListTasks) == "UNAUTHENTICATED")
        link.finish(attempt, "for the caller alone")
        with pytest.raises(grpc.RpcError, match="revoked"):
            poll.result(60)


def test_retiring_a_key_fails_the_queued_tasks_of_its_tokens_alone(doubled, tmp_path):
    (key_file := tmp_path / "old.key").write_bytes((key := SigningKey()).to_pem())
    signer = doubled.add_replica("registry", REACH_SIGNING_KEY_FILE=str(key_file))
    signer.wait_ready()
    signer.stop()
    with Stage(doubled) as stage:
        stage.allow()
        executor = doubled["executor"].address
        stage.attach(agent={"max_concurrency": 1})
        current = stage.client(name("caller"), executor)
        old = current.using(mint(key, current.subject, "agent", (), (), 600))
        until(lambda: not refusal(old.ListTasks))
        running, doomed, spared = (stage.submit(by=each) for each in (old, old, current))

        stage.admin.RevokeToken(key_id=key.public.key_id)

        ended = current.GetTask(task_id=doomed.task_id, wait_ms=20_000).task
        assert ended.error.reason == "UNAUTHENTICATED"
        assert [state(stage.now(task)) for task in (running, spared)] == ["running", "pending"]
