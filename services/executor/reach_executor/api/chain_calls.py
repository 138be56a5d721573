"""Fetches what an inline chain or a resumption needs before it is admitted like any call."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from agentreach.v1 import common_pb2, executor_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MAX_SYNC_WAIT_MS
from reach_executor.api.lookup import Asker, Lookup
from reach_executor.api.reading import Reading
from reach_executor.core import chain_requests
from reach_executor.core.chain_state import Effect, Part
from reach_executor.core.task import Task
from reach_executor.gate import Gate
from reach_executor.plans import Plans
from reach_executor.store import chain_queries
from reach_model.chain import Chain
from reach_model.chain_compile import compile_chain
from reach_model.decision import Grant


@dataclass
class ChainCall:
    request: executor_pb2.SubmitRequest  # as an ordinary call
    inline: Chain | None = None
    resumed: Task | None = None
    carried: tuple[Effect, ...] = ()

    def prepare(self, task: Task) -> None:
        if self.resumed is None:
            task.part = Part(inline=True)
            return
        first, part = self.resumed.request, self.resumed.part
        assert part is not None
        key = f"\n{self.resumed.id}/resumed".encode()
        task.request = replace(task.request, key=key, read_only=first.read_only)
        task.part, task.carried = replace(part, rollback_id=""), self.carried


class ChainCalls:
    def __init__(self, plans: Plans, gate: Gate, lookup: Lookup) -> None:
        self._gate = gate
        self._plans = plans
        self._lookup = lookup

    async def read(self, request: executor_pb2.SubmitRequest, asker: Asker) -> ChainCall:
        if not request.resume_task_id:
            chain = chain_requests.read_inline(request)
            return ChainCall(chain_requests.as_inline_call(request), inline=chain)
        if request.skill or request.chain_json or request.parent_token:
            message = "resume_task_id goes with no skill, chain_json or parent_token"
            raise ReachError("INVALID_ARGUMENT", message)
        await self._lookup.visible(request.resume_task_id, asker)
        last = ended = await self._stored(request.resume_task_id, asker)
        chain_requests.check_resumable(ended, asker.caller)
        if ended.part and (rollback_id := ended.part.rollback_id):
            wait_ms = min(request.wait_ms, MAX_SYNC_WAIT_MS)
            await Reading(self._lookup).get(rollback_id, wait_ms, asker)
            last = await self._stored(rollback_id, asker)
        if last.ending is None:
            message = f"task {ended.id} can be resumed once its rollback, {last.id}, has ended"
            raise ReachError("NOT_RESUMABLE", message, retryable=True)
        call = chain_requests.as_resuming_call(request, ended)
        return ChainCall(call, resumed=ended, carried=last.ending.effects)

    async def own_grants(self, call: ChainCall, task: Task, asker: Asker) -> Sequence[Grant]:
        """Empty for an applied chain, which the router's plan decides."""
        if call.inline:
            declared = await self._compiled(call.inline, asker)
        elif call.resumed and call.resumed.part and call.resumed.part.inline:
            declared = chain_requests.declaration_of_inline(call.resumed)
        else:
            return ()
        plan = chain_requests.inline_plan(declared, call.request.version)
        if isinstance(grants := self._gate.authorize(task, plan), ReachError):
            raise grants
        task.secret_fields += call.resumed.secret_fields if call.resumed else ()
        return grants

    async def _compiled(self, chain: Chain, asker: Asker) -> common_pb2.Skill:
        names = chain.called_skills
        current = await asyncio.gather(*(self._plans.current(asker.caller, n) for n in names))
        plans = dict(zip(names, current, strict=True))

        def lookup(name: str, version: str) -> common_pb2.Skill | None:
            return chain_requests.declaration(plans[name], version)

        # In a thread, since a long chain would hold up every other call.
        compiled = await asyncio.to_thread(compile_chain, chain, lookup, trusted=False)
        return compiled.to_skill()

    async def _stored(self, task_id: str, asker: Asker) -> Task:
        task = await self._lookup.read(asker, partial(chain_queries.whole, task_id=task_id))
        if task is None:
            raise ReachError("NOT_RESUMABLE", f"task {task_id} is no longer kept")
        return task
