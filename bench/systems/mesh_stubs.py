"""The mesh through generated stubs alone: a unary Submit, served by a gRPC endpoint."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from agent_reach_sdk import AsyncAgent, Capability
from agentreach.v1 import agent_pb2, agent_pb2_grpc, executor_pb2
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.channels import bearer, open_channel
from agentreach.wire.ids import new_id
from agentreach.wire.limits import MAX_SYNC_WAIT_MS
from bench.systems import Client, Config, Payload, mesh

deploy = mesh.deploy


class _Echo(agent_pb2_grpc.AgentServiceServicer):
    async def Execute(  # noqa: N802
        self, request: agent_pb2.ExecuteRequest, context: object
    ) -> AsyncIterator[agent_pb2.ExecuteResponse]:
        output = json.dumps(json.loads(request.dispatch.payload_json))
        yield agent_pb2.ExecuteResponse(report=agent_pb2.Report(output_json=output))


async def serve(config: Config) -> None:
    server = grpc.aio.server()
    agent_pb2_grpc.add_AgentServiceServicer_to_server(_Echo(), server)
    endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    offered = [Capability(mesh.SKILL, scope="read_only")]
    # The SDK only keeps the lease here.
    agent = AsyncAgent(agent_id="worker", endpoint=endpoint, capabilities=offered)
    await agent.connect(config["address"], token=config["worker_token"])
    await agent.register()
    await mesh.mark_registered(config)
    await agent.serve()


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    audited, metadata = mesh.Audited(config), bearer(config["caller_token"])

    async def echo(payload: Payload) -> Any:
        audited.due += 1
        request = executor_pb2.SubmitRequest(
            skill=mesh.SKILL,
            payload_json=json.dumps(payload),
            idempotency_key=new_id(),
            wait_ms=MAX_SYNC_WAIT_MS,
        )
        return json.loads((await executor.Submit(request, metadata=metadata)).task.output_json)

    async with open_channel(config["executor"], None) as channel:
        executor = ExecutorServiceStub(channel)
        yield Client(echo, audited.settle)
