"""A registry and executor that a test speaks for, to produce orders of events that are rare."""

import asyncio
from contextlib import asynccontextmanager

import grpc

from agent_reach_sdk import AsyncAgent
from agentreach.v1 import executor_pb2, executor_pb2_grpc, registry_pb2, registry_pb2_grpc
from agentreach.wire.channels import SERVER_OPTIONS
from agentreach.wire.errors import ReachError
from agentreach.wire.status import abort
from agentreach.wire.streams import ACCEPTED


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, 30)


class Stream:
    """The server's end of a Session or Attach stream."""

    def __init__(self, context):
        self.metadata = dict(context.invocation_metadata())
        self.items = asyncio.Queue()
        self.requests = []
        self.ended = False
        self._responses = asyncio.Queue()

    async def next(self):
        """The next command or report."""
        return await soon(self.items.get())

    def send(self, **fields):
        self._responses.put_nowait(fields)

    def cut(self):
        self._responses.put_nowait(None)

    async def run(self, context, response_type, receive):
        async def read():
            while (request := await context.read()) is not grpc.aio.EOF:
                self.requests.append(request)
                receive(request)

        await context.send_initial_metadata([ACCEPTED])
        reading = asyncio.create_task(read())
        try:
            while (fields := await self._responses.get()) is not None:
                await context.write(response_type(**fields))
            await abort(context, ReachError("UNAVAILABLE", "cut"))
        finally:
            self.ended = True
            reading.cancel()


class ScriptedMesh(
    registry_pb2_grpc.RegistryServiceServicer, executor_pb2_grpc.ExecutorServiceServicer
):
    """A token is its holder's name, with anything after a colon; "admin" is an admin's."""

    def __init__(self):
        self.sessions, self.attachments = asyncio.Queue(), asyncio.Queue()
        self.registered, self.issued = [], []
        self.lease_lost = False

    async def __aenter__(self):
        self.server = grpc.aio.server(options=SERVER_OPTIONS)
        registry_pb2_grpc.add_RegistryServiceServicer_to_server(self, self.server)
        executor_pb2_grpc.add_ExecutorServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.executors = {"first": self.address}
        await self.server.start()
        return self

    async def __aexit__(self, *_):
        await self.server.stop(None)

    @asynccontextmanager
    async def agent(self, handler=None, token="worker", **options):
        agent = AsyncAgent("worker", **options)
        await agent.connect(self.address, token=token)
        try:
            if handler:
                agent.skill("work")(handler)
                await agent.register()
            yield agent
        finally:
            await agent.close(drain_timeout=0)

    async def Discover(self, request, context):  # noqa: N802
        token = dict(context.invocation_metadata())["authorization"].split()[1]
        return registry_pb2.DiscoverResponse(
            caller={"subject": token.split(":")[0], "roles": ["admin"] * (token == "admin")},
            replicas=[
                {"service": "executor", "replica_id": name, "address": address}
                for name, address in self.executors.items()
            ],
        )

    async def IssueToken(self, request, context):  # noqa: N802
        self.issued.append(request)
        return registry_pb2.IssueTokenResponse(token=f"{request.subject}:{len(self.issued)}")

    async def Register(self, request, context):  # noqa: N802
        self.registered.append(request.agent)
        self.lease_lost = False
        interval = request.agent.heartbeat_interval_ms
        return registry_pb2.RegisterResponse(heartbeat_interval_ms=interval)

    async def Heartbeat(self, request, context):  # noqa: N802
        if self.lease_lost:
            await abort(context, ReachError("LEASE_LOST", "register again"))
        return registry_pb2.HeartbeatResponse()

    async def KeepAlive(self, requests, context):  # noqa: N802
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "use the plain calls")

    async def Deregister(self, request, context):  # noqa: N802
        return registry_pb2.DeregisterResponse()

    async def Session(self, requests, context):  # noqa: N802
        def receive(request):
            for command in request.commands:
                if command.HasField("get") and not command.get.task_id:
                    stream.send(replies=[{"id": command.id, "error": {"reason": "NOT_FOUND"}}])
                else:
                    stream.items.put_nowait(command)

        self.sessions.put_nowait(stream := Stream(context))
        await stream.run(context, executor_pb2.SessionResponse, receive)

    async def Attach(self, requests, context):  # noqa: N802
        def receive(request):
            if request.instance_id:
                stream.send()
            for report in request.reports:
                stream.items.put_nowait(report)

        self.attachments.put_nowait(stream := Stream(context))
        await stream.run(context, executor_pb2.AttachResponse, receive)
