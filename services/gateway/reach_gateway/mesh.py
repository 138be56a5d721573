"""Makes any RPC of the mesh with a caller's own token. The request's type says which."""

import asyncio
from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from agentreach.v1 import (
    audit_pb2,
    common_pb2,
    executor_pb2,
    files_pb2,
    registry_pb2,
    replica_pb2,
    router_pb2,
)
from agentreach.wire.channels import bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id
from agentreach.wire.retry import is_outage, through_outages
from agentreach.wire.status import reach_errors
from reach_gateway.sessions import Sessions
from reach_server.peers import Peers

RPC_TIMEOUT_S = 30.0  # beyond any wait that the request asks for
OUTAGE_PATIENCE_S = 10.0  # long enough for a dead executor's tasks to be adopted
LONG_POLL_MS = 15_000  # below the idle limit of common proxies

_SERVED_BY = {
    "registry": (registry_pb2, replica_pb2),
    "router": (router_pb2,),
    "executor": (executor_pb2, files_pb2),
    "audit": (audit_pb2,),
}
# By the name of the request: each RPC has its own.
METHODS: dict[str, tuple[str, MethodDescriptor]] = {
    method.input_type.name: (service, method)
    for service, modules in _SERVED_BY.items()
    for module in modules
    for descriptor in module.DESCRIPTOR.services_by_name.values()
    for method in descriptor.methods
}


class Mesh:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.sessions = Sessions()

    async def call(self, request: Message, token: str, timeout_s: float = RPC_TIMEOUT_S) -> Any:
        """Tries other replicas while one is away. Raises ReachError."""
        timeout_s += getattr(request, "wait_ms", 0) / 1000
        try:
            return await self._send(request, token, timeout_s)
        except ReachError as error:
            if not is_outage(error):
                raise
            if _could_settle_another_wait(request):
                error.message += "; it may have taken effect, so get the task before you repeat it"
                error.retryable = False
                raise
        await asyncio.sleep(0.05)
        return await through_outages(OUTAGE_PATIENCE_S)(self._send, request, token, timeout_s)

    async def submit(self, request: executor_pb2.SubmitRequest, token: str) -> executor_pb2.Task:
        """Gives the call a key if it needs one, so that sending it again is safe."""
        if not (request.idempotency_key or request.parent_token or request.resume_task_id):
            request.idempotency_key = new_id()
        try:
            return await self.task(request, token)
        except ReachError as error:
            in_doubt = is_outage(error) or "accepted" in error.details
            if in_doubt and request.idempotency_key:
                error.details["idempotency_key"] = request.idempotency_key
                error.message += "; the call may have been accepted, so repeat it with its key"
            raise

    async def task(self, request: Message, token: str) -> executor_pb2.Task:
        """For an RPC that answers with a task."""
        task: executor_pb2.Task = (await self.call(request, token)).task
        return task

    async def describe(self, name: str, token: str) -> common_pb2.Skill:
        answer = await self.call(router_pb2.DescribeSkillRequest(name=name), token)
        skill: common_pb2.Skill = answer.listing.skill
        return skill

    async def listings(self, token: str) -> AsyncGenerator[router_pb2.SkillListing]:
        request = router_pb2.ListSkillsRequest()
        while True:
            page = await self.call(request, token)
            for listing in page.skills:
                yield listing
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def pages(
        self, task_id: str, after: int, token: str
    ) -> AsyncGenerator[executor_pb2.ReadEventsResponse]:
        """A task's events to its end. The first page comes at once; an idle one is empty."""
        request = executor_pb2.ReadEventsRequest(task_id=task_id, after_sequence=after)
        while True:
            page: executor_pb2.ReadEventsResponse = await self.call(request, token)
            yield page
            if page.finished:
                return
            request.wait_ms = LONG_POLL_MS
            if page.events:
                request.after_sequence = page.events[-1].sequence

    async def stream(self, request: Message, token: str) -> AsyncGenerator[Any]:
        service, method = METHODS[request.DESCRIPTOR.name]
        call = _callable(self.peers.pick(service), method)(request, metadata=bearer(token))
        try:
            with reach_errors(f"the {service}"):
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def _send(self, request: Message, token: str, timeout_s: float) -> Any:
        service, method = METHODS[request.DESCRIPTOR.name]
        channel = self.peers.pick(service)

        async def unary() -> Any:
            with reach_errors(f"the {service}"):
                rpc = _callable(channel, method)
                return await rpc(request, metadata=bearer(token), timeout=timeout_s)

        if not isinstance(request, executor_pb2.SubmitRequest):
            return await unary()
        with self.sessions.for_submit(request, token, channel) as session:
            return await (session.submit(request, timeout_s) if session else unary())


def _could_settle_another_wait(request: Message) -> bool:
    """If only the reply was lost, the task may be at its next question or approval by now."""
    if isinstance(request, executor_pb2.AnswerRequest):
        return not (request.question_id or request.idempotency_key)
    return isinstance(request, executor_pb2.DecideRequest)


@lru_cache(maxsize=512)
def _callable(channel: grpc.aio.Channel, method: MethodDescriptor) -> Any:
    sends = "stream" if method.client_streaming else "unary"
    receives = "stream" if method.server_streaming else "unary"
    return getattr(channel, f"{sends}_{receives}")(
        f"/{method.containing_service.full_name}/{method.name}",
        message_factory.GetMessageClass(method.input_type).SerializeToString,
        message_factory.GetMessageClass(method.output_type).FromString,
    )
