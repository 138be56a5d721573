"""Turns a SubmitRequest into a task, an earlier task with the same key, or a refusal."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from agentreach.v1 import executor_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import MAX_SYNC_WAIT_MS
from reach_executor.api.chain_calls import ChainCall, ChainCalls
from reach_executor.api.lookup import PEER_TIMEOUT_S, Asker, Lookup, Patience, Peer
from reach_executor.api.reading import Reading
from reach_executor.core import admission, approvals, files, inputs, questions
from reach_executor.core.task import Task
from reach_executor.core.transitions import NEVER
from reach_executor.engine import Engine
from reach_executor.files.access import FileAccess
from reach_executor.gate import Gate
from reach_executor.live import Live, Reply
from reach_executor.plans import Plans
from reach_executor.scheduler import Scheduler
from reach_executor.store import queries, upkeep
from reach_model.decision import Grant
from reach_model.identity import Caller
from reach_server.sql import Database

SHUTTING_DOWN = ReachError("UNAVAILABLE", "this replica is shutting down", retryable=True)


class Submitting:
    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler,
        plans: Plans,
        gate: Gate,
        lookup: Lookup,
        database: Database,
    ) -> None:
        self._engine = engine
        self._sampler = engine.telemetry.sampler
        self._scheduler = scheduler
        self._plans = plans
        self._gate = gate
        self._lookup = lookup
        self._reading = Reading(lookup)
        self._chain_calls = ChainCalls(plans, gate, lookup)
        self._database = database
        self._files = FileAccess(lookup, database)
        self.draining = False

    def submit_at_once(
        self, request: executor_pb2.SubmitRequest, caller: Caller, reply: Reply
    ) -> bool:
        """The usual case, without a coroutine. After False or a reply of None, call `submit`."""
        if request.session_id or request.files or request.HasField("question"):
            return False
        if request.chain_json or request.resume_task_id:
            return False
        plan = self._plans.get(caller, request.skill[: admission.MAX_NAME_CHARS]).plan
        if plan is None:
            return False
        try:
            task = self._new_task(request, caller)
            # A repeat must not count, and only the other way tells one from a new call.
            if task.request.origin and self._counting_parent(task):
                return False
            grants = self._gate.authorize(task, plan)
            # A repeat of a call that needs approval must not ask people a second time.
            if isinstance(grants, ReachError) or approvals.involves_people(grants):
                return False
            self._start(task, grants, request, reply)
        except ReachError:
            return False
        return True

    async def submit(
        self, request: executor_pb2.SubmitRequest, asker: Asker
    ) -> Task | executor_pb2.Task:
        """Every case: an unknown plan, a parent elsewhere, a repeat, a refusal."""
        if request.parent_token and (forwarded := await self._at_parent(request, asker)):
            return forwarded
        chain = None
        if request.chain_json or request.resume_task_id:
            chain = await self._chain_calls.read(request, asker)
            request = chain.request
        if request.HasField("question"):
            request = questions.as_call(request)
        task = admission.unchecked_task(request, asker.caller, new_id(), time.time_ns() // 1000)
        try:
            while True:
                task = self._new_task(request, asker.caller)
                if chain:
                    chain.prepare(task)
                if outcome := await self._admit(task, request, asker, chain):
                    return outcome
        except ReachError as error:
            if error is not SHUTTING_DOWN:
                self._gate.record_refusal(task, error)
            raise

    async def _admit(
        self, task: Task, request: executor_pb2.SubmitRequest, asker: Asker, chain: ChainCall | None
    ) -> Task | executor_pb2.Task | None:
        """None if another request took the key meanwhile."""
        task.files = files.given(request.files)
        known = await self._with_same_key(task, asker)
        if known and known.request.caller.subject == asker.caller.subject:
            return await self._join(known, task, request.wait_ms, asker)
        grants = () if request.HasField("question") else await self._authorize(task, asker, chain)
        if known:
            return await self._join(known, task, request.wait_ms, asker)
        if request.session_id:
            task.history, task.preferred = await self._lookup.read(
                asker, partial(queries.conversation, task=task)
            )
        if task.files:
            if any(grant.terms.chain_json for grant in grants):
                raise ReachError("INVALID_ARGUMENT", "a chain takes no files, as no step gets them")
            await self._files.pass_to(task.id, request.files, asker)
        self._parent(request, asker.caller)  # It may have ended while we waited.
        answered = asyncio.get_running_loop().create_future()
        self._start(task, grants, request, partial(settle, answered))
        outcome: Task | ReachError | None = await answered
        if isinstance(outcome, ReachError):
            raise outcome
        return outcome

    async def _authorize(
        self, task: Task, asker: Asker, chain: ChainCall | None
    ) -> Sequence[Grant]:
        """Refuses only on a plan that has caught up with the registry."""
        if chain and (own := await self._chain_calls.own_grants(chain, task, asker)):
            return own
        name = task.request.requested
        plan = self._plans.get(asker.caller, name).plan
        if plan and not isinstance(grants := self._gate.authorize(task, plan), ReachError):
            return grants
        async with asker.turn():
            plan = await self._plans.current(asker.caller, name)
        if isinstance(grants := self._gate.authorize(task, plan), ReachError):
            raise grants
        return grants

    def _new_task(self, request: executor_pb2.SubmitRequest, caller: Caller) -> Task:
        parent = self._parent(request, caller)
        now_us = time.time_ns() // 1000
        return admission.new_task(request, caller, parent, new_id(), now_us, self._sampler)

    def _parent(self, request: executor_pb2.SubmitRequest, caller: Caller) -> Task | None:
        if not request.parent_token:
            return None
        parent_id, secret = admission.read_parent_token(request.parent_token)
        parent = self._engine.live.get(parent_id)
        return admission.check_parent(parent.task if parent else None, secret, caller)

    def _counting_parent(self, task: Task) -> Live | None:
        origin = task.request.origin
        parent = self._engine.live.get(origin.parent_id) if origin else None
        return parent if parent and parent.task.handling.max_iterations else None

    def _start(
        self, task: Task, grants: Sequence[Grant], request: executor_pb2.SubmitRequest, reply: Reply
    ) -> None:
        """A question has no grants."""
        # A call that is being drained may still need its nested calls.
        if self._engine.stopped or (self.draining and task.request.origin is None):
            raise SHUTTING_DOWN.with_traceback(None)
        if counting := grants and task.request.origin and self._counting_parent(task):
            admission.check_iterations(counting.task)
        self._gate.make_room(task, grants)
        if counting:
            self._engine.apply(counting, inputs.Called())
        live, wait_ms = Live(task), request.wait_ms
        live.reply = reply
        live.reply_at_ms = now_ms() + min(wait_ms, MAX_SYNC_WAIT_MS) if wait_ms else NEVER
        self._engine.add(live)
        if grants:
            subscription = self._plans.get(task.request.caller, task.request.requested)
            self._scheduler.place_with(live, subscription, grants)
        else:
            task.secret_fields = questions.secret_fields(request.question)
            self._engine.apply(live, questions.asking(task, request, now_ms()))

    async def _with_same_key(self, task: Task, asker: Asker) -> Task | None:
        if (key := task.request.key) is None:
            return None
        known = await self._lookup.by_key(key, asker)
        if known and admission.key_has_lapsed(known, now_ms()):
            await self._database.write(partial(upkeep.release_key, task_id=known.id))
            return None
        return known

    async def _join(
        self, known: Task, again: Task, wait_ms: int, asker: Asker
    ) -> Task | executor_pb2.Task:
        admission.check_same_request(known, again)
        return await self._reading.get(known.id, min(wait_ms, MAX_SYNC_WAIT_MS), asker)

    async def _at_parent(
        self, request: executor_pb2.SubmitRequest, asker: Asker
    ) -> executor_pb2.Task | None:
        """A tree of tasks has one owner, so a nested call goes to its parent's."""

        async def ask(peer: Peer) -> executor_pb2.SubmitResponse:
            timeout = PEER_TIMEOUT_S + min(request.wait_ms, MAX_SYNC_WAIT_MS) / 1000
            return await peer.stub.Submit(request, metadata=peer.metadata, timeout=timeout)

        parent_id, _ = admission.read_parent_token(request.parent_token)
        patience = Patience()
        while True:
            found = await self._lookup.find(parent_id)
            if found is None or isinstance(found, Live) or found.task.ended_at_us:
                return None
            if answer := await self._lookup.at_owner(found, asker, ask):
                return answer.task
            patience.check()


def settle(
    future: asyncio.Future[Task | ReachError | None], outcome: Task | ReachError | None
) -> None:
    if not future.done():
        future.set_result(outcome)
