"""The RPCs of ExecutorService."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from agentreach.v1 import executor_pb2 as pb
from agentreach.v1.trace_pb2 import GetTraceRequest, GetTraceResponse
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_POLL_WAIT_MS
from reach_executor.api.lookup import Asker
from reach_executor.api.reading import Reading
from reach_executor.api.session import Session, SessionStream
from reach_executor.api.steering import Steering
from reach_executor.api.submitting import Submitting, settle
from reach_executor.api.traces import get_trace
from reach_executor.core.messages import task_message
from reach_executor.core.task import Task
from reach_executor.journal import Journal
from reach_executor.transports.attached import Attached, AttachStream
from reach_model.identity import Caller
from reach_server.rpc import current_token
from reach_server.sql import Database


@dataclass
class ExecutorService:
    submitting: Submitting
    reading: Reading
    steering: Steering
    attached: Attached
    journal: Journal
    database: Database

    async def submit(self, request: pb.SubmitRequest, caller: Caller) -> pb.SubmitResponse:
        answered: asyncio.Future[Task | ReachError | None] = asyncio.Future()
        taken = self.submitting.submit_at_once(request, caller, partial(settle, answered))
        outcome = (taken and await answered) or await self.submitting.submit(
            request, _asker(caller)
        )
        if isinstance(outcome, ReachError):
            raise outcome
        return pb.SubmitResponse(task=_message(outcome))

    async def get_task(self, request: pb.GetTaskRequest, caller: Caller) -> pb.GetTaskResponse:
        task = await self.reading.answer(request, _asker(caller))
        return pb.GetTaskResponse(task=_message(task))

    async def cancel_task(
        self, request: pb.CancelTaskRequest, caller: Caller
    ) -> pb.CancelTaskResponse:
        return pb.CancelTaskResponse(task=await self.steering.cancel(request, _asker(caller)))

    async def list_tasks(
        self, request: pb.ListTasksRequest, caller: Caller
    ) -> pb.ListTasksResponse:
        return await self.reading.list_tasks(request, _asker(caller))

    async def get_trace(self, request: GetTraceRequest, caller: Caller) -> GetTraceResponse:
        return await get_trace(self.database, request.id, caller)

    async def read_events(
        self, request: pb.ReadEventsRequest, caller: Caller
    ) -> pb.ReadEventsResponse:
        after = request.after_sequence
        return await self.reading.events(request.task_id, after, request.wait_ms, _asker(caller))

    async def watch_task(
        self, request: pb.WatchTaskRequest, caller: Caller
    ) -> AsyncIterator[pb.WatchTaskResponse]:
        after, asker = request.after_sequence, _asker(caller)
        while True:
            page = await self.reading.events(request.task_id, after, MAX_POLL_WAIT_MS, asker)
            if page.events:
                after = page.events[-1].sequence
                yield pb.WatchTaskResponse(events=page.events)
            if page.finished:
                return

    async def list_approvals(
        self, request: pb.ListApprovalsRequest, caller: Caller
    ) -> pb.ListApprovalsResponse:
        return await self.steering.list_approvals(_asker(caller))

    async def decide(self, request: pb.DecideRequest, caller: Caller) -> pb.DecideResponse:
        return pb.DecideResponse(task=await self.steering.decide(request, _asker(caller)))

    async def answer(self, request: pb.AnswerRequest, caller: Caller) -> pb.AnswerResponse:
        return pb.AnswerResponse(task=await self.steering.answer(request, _asker(caller)))

    async def session(self, stream: SessionStream, caller: Caller) -> None:
        await Session(stream, caller, self.submitting, self.reading, self.journal).run()

    async def attach(self, stream: AttachStream, caller: Caller) -> None:
        await self.attached.serve(stream, caller)


def _asker(caller: Caller) -> Asker:
    return Asker(caller, current_token.get())


def _message(task: Task | pb.Task) -> pb.Task:
    return task_message(task) if isinstance(task, Task) else task
