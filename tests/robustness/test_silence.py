"""Peers that stop answering, and streams with nothing to say. These take real time."""

import signal
import time

import grpc
import pytest

from agentreach.v1.executor_pb2 import WatchTaskRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.channels import CLIENT_OPTIONS
from chaos.cluster import Cluster
from chaos.processes import Supervisor, name_of, send
from chaos.proxy import Proxy
from chaos.readings import crashes
from reach_server.process import SHUTDOWN_LIMIT_S
from tests.support.agents import Link
from tests.support.stage import Stage, state
from tests.support.waiting import until

pytestmark = pytest.mark.slow

PING_S = dict(CLIENT_OPTIONS)["grpc.keepalive_time_ms"] / 1000
# Without the ping-timeout option, gRPC waits a minute for a ping's answer.
DROPPED_WITHIN_S = 30


@pytest.fixture(scope="module")
def mesh(new_mesh):
    with new_mesh(services=("registry", "router", "executor", "audit")) as mesh:
        yield mesh


@pytest.fixture
def stage(mesh):
    with Stage(mesh) as staged:
        staged.allow()
        yield staged


def watch(stage, task, address):
    client = stage.client(stage.caller.subject, address)
    request = WatchTaskRequest(task_id=task.task_id)
    stream = ExecutorServiceStub(client.channel).WatchTask(request, 120, client.metadata)
    next(stream)
    return stream


def test_a_client_drops_a_frozen_server(mesh, stage):
    stage.attach()
    stream = watch(stage, stage.submit(), mesh["executor"].address)
    supervisor = Supervisor()
    supervisor.keep(mesh["executor"])
    with supervisor.frozen(mesh["executor"]):
        until(stream.done, DROPPED_WITHIN_S)
    assert stream.code() == grpc.StatusCode.UNAVAILABLE


def test_a_server_drops_a_silent_agent_whose_lease_still_holds(mesh, stage):
    agent = stage.register()
    with Proxy(mesh["executor"].address) as wire:
        link = Link(wire.address, agent.token, agent.instance_id)
        stage.callback(link.hang_up)
        task = stage.submit()
        link.next()
        with wire.silent():
            until(lambda: state(stage.now(task)) == "pending", DROPPED_WITHIN_S)


def test_idle_streams_outlast_the_pings_that_keep_them_open(mesh, stage):
    link = stage.attach()
    task, dispatch = stage.submit(), link.next()
    streams = [watch(stage, task, address) for address in (mesh["executor"].address, mesh.address)]
    logged = [len(list(process.events())) for process in mesh.processes]
    time.sleep(5.5 * PING_S)  # A server that objects to the pings closes at the fifth.
    assert [len(list(process.events())) for process in mesh.processes] == logged
    link.finish(dispatch, "still here")
    for stream in streams:
        assert list(stream)[-1].events[-1].state.output_json == '"still here"'


def test_every_service_stops_in_time_when_nothing_else_answers(tmp_path):
    with Cluster(tmp_path) as cluster, Stage(cluster.mesh) as stage:
        stage.allow()
        link = stage.attach()
        stage.submit(by=stage.client("caller", cluster.mesh["executor"].address))
        running, processes = link.next(), cluster.mesh.processes
        for process in processes:
            stage.enter_context(cluster.supervisor.holding(process))
        for proxy in cluster.proxies.values():
            stage.enter_context(proxy.silent())
        link.finish(running)
        for process in processes:
            send(process, signal.SIGTERM)
        until(lambda: not any(process.alive for process in processes), SHUTDOWN_LIMIT_S + 3)
        for process in processes:
            assert process.logged("stopping"), name_of(process)
            assert (process.logged("fatal"), list(crashes(process.log))) == (None, [])
