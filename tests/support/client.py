"""Calls any RPC through the generated stubs, as an agent in another language would."""

from contextlib import contextmanager

import grpc
import pytest
from google.protobuf import message_factory

from agentreach.v1 import audit_pb2, executor_pb2, files_pb2, registry_pb2, replica_pb2, router_pb2
from agentreach.wire.channels import CLIENT_OPTIONS, bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.status import from_rpc_error
from reach_model.files import parse_documents

METHODS = {
    method.name: method
    for module in (registry_pb2, router_pb2, executor_pb2, files_pb2, audit_pb2, replica_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def message_classes(method):
    return map(message_factory.GetMessageClass, (method.input_type, method.output_type))


class Client:
    """`client.GetTask(task_id=…)` blocks, and raises ReachError. A streaming RPC gives a list."""

    def __init__(self, address, token, channel=None):
        self.channel = channel or grpc.insecure_channel(address, CLIENT_OPTIONS)
        self.metadata = bearer(token) if token else ()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def using(self, token):
        return Client(None, token, self.channel)

    def apply(self, text):
        return self.Apply(documents=parse_documents(text, "test.yaml"))

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(name)
        method = METHODS[name]
        request, response = message_classes(method)
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{method.containing_service.full_name}/{name}"
        rpc = kind(path, request.SerializeToString, response.FromString)

        def call(timeout=60, **fields):
            try:
                result = rpc(request(**fields), metadata=self.metadata, timeout=timeout)
                return list(result) if method.server_streaming else result
            except grpc.RpcError as failure:
                trailers = grpc.aio.Metadata(*failure.trailing_metadata() or ())
                status = grpc.aio.AioRpcError(failure.code(), None, trailers, failure.details())
                raise from_rpc_error(status) from None

        return call


@contextmanager
def refused(reason, match=None):
    with pytest.raises(ReachError, match=match) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value
