"""The relay, in front of an executor that only reports what reached it."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import REPLICA_HEADER
from agentreach.wire.streams import ACCEPTED
from reach_cli.local.ports import free_block
from tests.support.client import Client, refused
from tests.support.waiting import until

SERVICE = "agentreach.v1.ExecutorService"


@pytest.fixture
def executor():
    cancelled = threading.Event()

    def get_task(request, context):
        if request == b"fail":
            context.set_trailing_metadata([("why-bin", b"\xff")])
            context.abort(grpc.StatusCode.NOT_FOUND, "没有")
        deadline = "deadline" if context.time_remaining() < 100 else "none"
        return f"{dict(context.invocation_metadata()).get('note')} {deadline}".encode()

    def watch_task(request, context):
        context.add_callback(cancelled.set)
        yield request
        cancelled.wait(60)

    def attach(requests, context):
        context.send_initial_metadata([ACCEPTED])
        yield from requests
        yield b"end"

    handlers = {
        "GetTask": grpc.unary_unary_rpc_method_handler(get_task),
        "WatchTask": grpc.unary_stream_rpc_method_handler(watch_task),
        "Attach": grpc.stream_stream_rpc_method_handler(attach),
    }
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler(SERVICE, handlers)])
        server.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.cancelled = cancelled
        server.start()
        yield server
        server.stop(0).wait()


@contextmanager
def announced(client, replica_id, address):
    replica = {"service": "executor", "replica_id": replica_id, "address": address}
    request = registry_pb2.AnnounceRequest(replica=replica)
    call = RegistryServiceStub(client.channel).Announce(request, metadata=client.metadata)
    next(call)
    try:
        yield
    finally:
        call.cancel()


def listed(client):
    return [r.replica_id for r in client.Discover().replicas if r.service == "executor"]


def test_calls_pass_through_to_a_replica_that_can_be_reached(first, holder, executor):
    service, channel = holder("executor", roles=["service"]), first.channel
    get_task = channel.unary_unary(f"/{SERVICE}/GetTask")
    with (
        announced(service, "live", executor.address),
        announced(service, "dead", f"127.0.0.1:{free_block(1)}"),
    ):
        assert {get_task(b"", metadata=[("note", "hi")], timeout=50) for _ in range(10)} == {
            b"hi deadline"
        }
        assert get_task(b"", metadata=[(REPLICA_HEADER, "live")]) == b"None none"
        with pytest.raises(grpc.RpcError, match="replica is not reachable"):
            get_task(b"", metadata=[(REPLICA_HEADER, "dead")])
        with pytest.raises(grpc.RpcError) as caught:
            get_task(b"fail")
        assert (caught.value.code(), caught.value.details()) == (grpc.StatusCode.NOT_FOUND, "没有")
        assert ("why-bin", b"\xff") in caught.value.trailing_metadata()

        attach = channel.stream_stream(f"/{SERVICE}/Attach")
        assert list(attach(iter([b"", b"\xff"]))) == [b"", b"\xff", b"end"]
        watching = channel.unary_stream(f"/{SERVICE}/WatchTask")(b"event")
        assert next(watching) == b"event"
        watching.cancel()
        assert executor.cancelled.wait(30)
    until(lambda: not listed(first))


def test_the_far_end_authenticates_and_reflection_lists_it(first):
    with refused("UNAUTHENTICATED"):
        first.using(None).Query()
    names = ProtoReflectionDescriptorDatabase(first.channel).get_services()
    assert {f"agentreach.v1.{n}Service" for n in ("Router", "Executor", "Audit")} < set(names)


def test_a_stopping_registry_ends_relayed_streams_and_leaves_replicas_listed(
    pair, first, holder, executor
):
    leaving, requests = pair.add_replica("registry"), queue.Queue()
    leaving.wait_ready()
    with (
        Client(leaving.address, pair.token("executor", roles=["service"])) as client,
        announced(client, "moving", executor.address),
    ):
        call = client.channel.stream_stream(f"/{SERVICE}/Attach")(iter(requests.get, None))
        requests.put(b"hello")
        assert next(call) == b"hello"
        leaving.stop()
        requests.put(None)
        with pytest.raises(grpc.RpcError, match="registry is shutting down"):
            next(call)
    until(lambda: leaving.address not in [r.address for r in first.Discover().replicas])
    assert listed(first) == ["moving"]
    with announced(holder("executor", roles=["service"]), "moving", executor.address):
        assert listed(first) == ["moving"]
