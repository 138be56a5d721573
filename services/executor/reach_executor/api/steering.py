"""What people do to a task after it was accepted: cancel, approve, reject and answer."""

from functools import partial

import sqlalchemy as sa

from agentreach.v1 import executor_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_PAYLOAD_BYTES, MAX_TEXT_CHARS
from reach_executor.api.lookup import PEER_TIMEOUT_S, Asker, Lookup, Patience, Peer, not_found
from reach_executor.core import approvals, files, inputs, messages, questions
from reach_executor.core.task import Task
from reach_executor.engine import Engine
from reach_executor.journal import Journal
from reach_executor.live import Live
from reach_executor.store import queries
from reach_model.identity import Caller

MAX_LISTED_APPROVALS = 1_000  # the oldest


class Steering:
    def __init__(self, engine: Engine, journal: Journal, lookup: Lookup) -> None:
        self._engine = engine
        self._journal = journal
        self._lookup = lookup

    async def cancel(
        self, request: executor_pb2.CancelTaskRequest, asker: Asker
    ) -> executor_pb2.Task:
        async def ask(peer: Peer) -> executor_pb2.CancelTaskResponse:
            metadata = peer.metadata
            return await peer.stub.CancelTask(request, metadata=metadata, timeout=PEER_TIMEOUT_S)

        caller, patience = asker.caller, Patience()
        while True:
            found = await self._lookup.visible(request.task_id, asker)
            task = found.task
            if not (caller.owns(task.skill) or await self._lookup.is_caller(task, asker)):
                raise ReachError("PERMISSION_DENIED", "an auditor may read a task, not cancel it")
            if isinstance(found, Live):
                reason = f": {request.reason[:MAX_TEXT_CHARS]}" if request.reason else ""
                await self._commit(found, inputs.Cancel(f"cancelled by {caller.subject}{reason}"))
                return messages.task_message(found.committed or task)
            if task.ended_at_us:
                return messages.task_message(await self._lookup.with_output(task, asker))
            if answer := await self._lookup.at_owner(found, asker, ask):
                return answer.task
            patience.check()

    async def decide(self, request: executor_pb2.DecideRequest, asker: Asker) -> executor_pb2.Task:
        async def ask(peer: Peer) -> executor_pb2.DecideResponse:
            return await peer.stub.Decide(request, metadata=peer.metadata, timeout=PEER_TIMEOUT_S)

        person, patience = asker.caller, Patience()
        while True:
            found = await self._lookup.find(request.task_id)
            if found is None or not _knows_of(found.task, person):
                raise not_found(request.task_id)
            wait = approvals.find_wait(found.task, request.payload_sha256)
            if objection := approvals.objection(found.task, wait, person):
                raise ReachError("PERMISSION_DENIED", objection)
            if isinstance(found, Live):
                waiting = self._engine.live[wait.task_id]
                reason = request.reason[:MAX_TEXT_CHARS]
                await self._commit(waiting, inputs.Decided(person, request.approve, reason))
                decided = messages.task_message(waiting.committed or waiting.task)
                decided.ClearField("output_json")  # An approver may not be one who can see it.
                return decided
            if answer := await self._lookup.at_owner(found, asker, ask):
                return answer.task
            patience.check()

    async def answer(self, request: executor_pb2.AnswerRequest, asker: Asker) -> executor_pb2.Task:
        async def ask(peer: Peer) -> executor_pb2.AnswerResponse:
            return await peer.stub.Answer(request, metadata=peer.metadata, timeout=PEER_TIMEOUT_S)

        caller, patience = asker.caller, Patience()
        key = questions.answer_key(caller.subject, request.idempotency_key)
        while True:
            found = await self._lookup.visible(request.task_id, asker)
            if not (caller.has_role("admin") or await self._lookup.is_caller(found.task, asker)):
                raise ReachError("PERMISSION_DENIED", "only the task's caller may answer it")
            closed = request.question_id and request.question_id not in found.task.question_ids
            is_resend = key in found.task.answer_keys
            if is_resend or (closed and await self._has_that_answer(request, asker)):
                await self._journal.flush()
                task = found.committed if isinstance(found, Live) else None
                return messages.task_message(task or await self._with_output(found.task, asker))
            wait = questions.find_open(found.task, request.question_id)
            questions.check_answer(wait, request.answer_json)
            if isinstance(found, Live):
                answered = inputs.Answered(caller.subject, request.answer_json)
                if key:
                    # The key goes first, so that no crash leaves an answer that could be repeated.
                    self._apply(found, inputs.TookAnswer(key))
                await self._commit(self._engine.live[wait.task_id], answered)
                return messages.task_message(found.committed or found.task)
            if reply := await self._lookup.at_owner(found, asker, ask):
                return reply.task
            patience.check()

    async def list_approvals(self, asker: Asker) -> executor_pb2.ListApprovalsResponse:
        return await self._lookup.read(asker, partial(_approvals, person=asker.caller))

    async def _has_that_answer(self, request: executor_pb2.AnswerRequest, asker: Asker) -> bool:
        """A resend, after the reply to the first was lost."""
        found = await self._lookup.find(request.question_id)
        if found is None or found.task.answered_by != asker.caller.subject:
            return False
        return (await self._with_output(found.task, asker)).output_json == request.answer_json

    async def _with_output(self, task: Task, asker: Asker) -> Task:
        return task if task.output_json else await self._lookup.with_output(task, asker)

    async def _commit(self, live: Live, happening: inputs.Input) -> None:
        self._apply(live, happening)
        await self._journal.flush()

    def _apply(self, live: Live, happening: inputs.Input) -> None:
        if problem := self._journal.problem:
            raise problem
        if self._engine.stopped:
            raise ReachError("UNAVAILABLE", "this replica is shutting down", retryable=True)
        self._engine.apply(live, happening)


def _knows_of(task: Task, person: Caller) -> bool:
    return (
        person.has_role("approver")
        or person.may_see_call(task.request.caller.subject, task.skill)
        or any(approvals.may_see(task, wait, person) for wait in task.waits)
    )


def _approvals(connection: sa.Connection, person: Caller) -> executor_pb2.ListApprovalsResponse:
    listed, size = executor_pb2.ListApprovalsResponse(), 0
    for task in queries.awaiting_approval(connection):
        wait = task.own_wait
        if wait and not wait.question and approvals.may_see(task, wait, person):
            approval = messages.approval(wait)
            approval.payload_json = (
                task.awaited_payload_json or queries.with_payload(connection, task).payload_json
            )
            approval.files.extend(files.message(file, task.id) for file in task.files)
            listed.approvals.append(approval)
            size += approval.ByteSize()
            if len(listed.approvals) >= MAX_LISTED_APPROVALS or size > MAX_PAYLOAD_BYTES:
                break
    return listed
