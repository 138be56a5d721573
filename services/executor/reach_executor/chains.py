"""Runs chains and rollbacks: starts the children that they want, and ends them.

To the engine it is a transport like any other, whose agent is the executor itself.
"""

import asyncio
import random
import time
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from agentreach.v1 import agent_pb2, common_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import MAX_TEXT_CHARS
from reach_executor.core import chain_requests, chain_rollback, chain_steps, inputs, reports
from reach_executor.core.chain import ChainRun
from reach_executor.core.chain_state import ROLLBACK_FLOW, Effect, Ending
from reach_executor.core.chain_steps import Kind, Run, Wanted
from reach_executor.core.change import Change, conclude
from reach_executor.core.task import RUNNING, STATE_NAMES, SUCCEEDED, Attempt, Failure, Task
from reach_executor.engine import Engine
from reach_executor.gate import Gate
from reach_executor.holdings import ChainMemory
from reach_executor.live import Live
from reach_executor.plans import Plans
from reach_executor.scheduler import Scheduler
from reach_executor.store import chain_queries
from reach_executor.store.loader import Loader
from reach_model.decision import Grant
from reach_server import logs
from reach_server.auth import Authenticator
from reach_server.sql import Database

FIRST_PAUSE_S = 0.02  # doubles
MAX_PAUSE_S = 2.0
# A cancelled handler usually stops at once. Nobody is asked to confirm that before this time.
STOP_GRACE_S = 3.0
_REVOKED = Failure("UNAUTHENTICATED", "the caller's token was revoked")


class Chains:
    def __init__(
        self,
        engine: Engine,
        scheduler: Scheduler,
        plans: Plans,
        gate: Gate,
        authenticator: Authenticator,
        database: Database,
        memory: ChainMemory,
    ) -> None:
        self._memory = memory
        self._engine = engine
        self._scheduler = scheduler
        self._plans = plans
        self._gate = gate
        self._is_revoked = authenticator.is_revoked
        self._stops = Loader(database, chain_queries.stopped)
        self._runs: dict[str, Run] = {}
        self._stopping: set[str] = set()
        self._jobs: set[asyncio.Task[None]] = set()
        # While set no step starts, since a request to an endpoint could not be handed over.
        self.draining = False

    # What the engine and adoption call.

    def dispatch(self, live: Live, payload_json: str) -> None:
        self._proceed(live, self._run_of(live.task))

    def abort(self, task_id: str, attempt: Attempt) -> None:
        """Its children are cancelled as those of any task are."""

    def adopt(self, lives: Sequence[Live], ended_steps: Iterable[Task]) -> None:
        """Call it before anything happens to them, or a rollback would miss steps."""
        for child in (*ended_steps, *(live.task for live in lives)):
            if parent := self._chain_above(child):
                self._run_of(parent.task).note(child)
        for live in lives:
            if (wait := live.task.own_wait) and wait.is_all:
                self._spawn(live, self._watch(live))

    def ended(self, live: Live, change: Change) -> None:
        """For a task with a part, after its children. All that it sets off is committed with it."""
        task, part = change.task, change.task.part
        assert part is not None
        if part.flow_json:
            run = self._run_of(task)
            del self._runs[task.id]
            self._memory.hold(task, 0)
            self._conclude(change, run)
        elif task.failure and task.failure.reason == "TIMEOUT" and not part.step:
            effect = chain_steps.effect_of(task)
            if effect and (rollback_id := self._roll_back(change, (effect,))):
                conclude(change, Ending(), rollback_id)
        if parent := self._chain_above(task):
            run = self._run_of(parent.task)
            run.note(task)
            self._proceed(parent, run, f"{part.label} {STATE_NAMES[task.phase]}")

    # Runs.

    def _chain_above(self, task: Task) -> Live | None:
        origin = task.request.origin
        return (
            self._engine.live.get(origin.parent_id)
            if origin and task.part and task.part.step
            else None
        )

    def _run_of(self, task: Task) -> Run:
        if (run := self._runs.get(task.id)) is None:
            assert task.part is not None
            kind = chain_rollback.RollbackRun if task.part.flow_json == ROLLBACK_FLOW else ChainRun
            run = self._runs[task.id] = kind(task)
        return run

    def _proceed(self, live: Live, run: Run, news: str = "") -> None:
        attempt, apply = live.task.running_attempt, self._engine.apply
        if attempt is None or live.task.id in self._stopping:
            return
        try:
            wanted = run.advance()
        except Exception:  # Callers write chains, and none may take the executor down with it.
            logs.exception("chain_failed", task_id=live.task.id)
            wanted, run.failure = [], Failure("INTERNAL", "the chain failed inside the mesh")
        if (full := self._memory.hold(live.task, run.held_bytes)) and not run.output_json:
            wanted, run.failure = [], run.failure or full
        if wanted:
            started = f"{', '.join([each.label for each in wanted])} started"
            news = f"{news}; {started}" if news else started
        if news:
            apply(live, inputs.Progress(attempt.number, 0, run.fraction, news[:MAX_TEXT_CHARS]))
        if run.failure:
            self._stop_steps(live)
            if not live.children:
                apply(live, inputs.GaveUp(attempt.number, run.failure))
        elif run.output_json:
            report, schema = (
                agent_pb2.Report(output_json=run.output_json),
                attempt.output_schema_json,
            )
            apply(live, reports.to_input(report, attempt.number, schema, attempt.handling))
        for each in wanted:
            if not self._start_at_once(live, run, each):
                self._spawn(live, self._start(live, run, each))

    def _stop_steps(self, live: Live) -> None:
        """A write that is running may finish: cancelling it would make its outcome unknown."""
        self._stopping.add(live.task.id)
        for child in list((live.children or {}).values()):
            attempt = child.task.running_attempt
            if attempt is None or attempt.read_only or child.task.waits:
                self._engine.apply(child, inputs.Cancel("another step failed"))
        self._stopping.remove(live.task.id)

    def _conclude(self, change: Change, run: Run) -> None:
        task, part = change.task, change.task.part
        assert part is not None
        failed = task.phase != SUCCEEDED
        if not (failed or part.step or run.secret_fields or part.flow_json == ROLLBACK_FLOW):
            return
        effects = run.effects()
        task.secret_fields = tuple(run.secret_fields)
        task.may_have_written = any(effect.in_doubt for effect in effects)
        # A step's effects are undone by the outermost chain, in order with all the others.
        is_outermost = not part.step and part.flow_json != ROLLBACK_FLOW
        rollback_id = self._roll_back(change, effects) if failed and is_outermost else ""
        conclude(change, Ending(run.partial_json() if failed else "", effects), rollback_id)

    def _roll_back(self, change: Change, effects: tuple[Effect, ...]) -> str:
        # What was never stored was never sent, and may yet turn out to repeat another task's key.
        if not (self._engine.find(change.task.id) and any(each.undo_json for each in effects)):
            return ""
        task = chain_rollback.rollback_task(change.task, effects, new_id(), change.now_us)
        self._engine.add(live := Live(task))
        self._engine.apply(live, chain_rollback.start(task))
        return task.id

    # Children.

    def _start_at_once(self, parent: Live, run: Run, wanted: Wanted) -> bool:
        """The usual case, in the commit that ends the step before."""
        caller = parent.task.request.caller
        if (
            wanted.kind is not Kind.STEP
            or self._is_revoked(caller)
            or not self._goes_on(parent, run)
        ):
            return False
        if (plan := self._plans.get(caller, wanted.call.skill).plan) is None:
            return False
        try:
            child = _child(parent, wanted, str(wanted.payload))
            if isinstance(grants := self._gate.authorize(child, plan), ReachError):
                return False
            self._admit(parent, run, wanted, child, grants)
        except ReachError:
            return False
        return True

    async def _start(self, parent: Live, run: Run, wanted: Wanted) -> None:
        """Waits out limits and outages. The chain's deadline bounds that."""
        pauses = _pauses()
        while self._goes_on(parent, run):
            try:
                if wanted.kind is Kind.CONFIRMATION:
                    await self._confirm(parent, run, wanted)
                else:
                    await self._try_to_start(parent, run, wanted)
                return
            except ReachError as error:
                if not error.retryable:
                    run.not_made(wanted, Failure.of(error))
                    self._proceed(parent, run)
                    return
                await asyncio.sleep(error.retry_after_ms / 1000 + next(pauses) * random.random())

    async def _try_to_start(self, parent: Live, run: Run, wanted: Wanted) -> None:
        caller, call, payload = parent.task.request.caller, wanted.call, wanted.payload
        if not isinstance(payload, str):
            about = await self._plans.current(caller, wanted.about)
            payload = payload(chain_requests.declaration(about, call.version) or common_pb2.Skill())
        # A limit is tried again on the plan at hand; a refusal needs one that has caught up.
        child, plan = _child(parent, wanted, payload), self._plans.get(caller, call.skill).plan
        if plan is None or isinstance(grants := self._gate.authorize(child, plan), ReachError):
            plan = await self._plans.current(caller, call.skill)
            child = _child(parent, wanted, payload)
            grants = self._gate.authorize(child, plan)
        if not self._goes_on(parent, run):
            return
        if wanted.kind is Kind.REPAIR and (
            isinstance(grants, ReachError) or not any(grant.providers for grant in grants)
        ):
            raise ReachError("NO_PROVIDER", "there is no planner to repair it")
        if self._is_revoked(caller):
            self._engine.apply(self._add(run, wanted, child), inputs.Refused(_REVOKED))
        elif isinstance(grants, ReachError):
            self._engine.apply(self._add(run, wanted, child), inputs.Refused(Failure.of(grants)))
        else:
            self._admit(parent, run, wanted, child, grants)

    def _admit(
        self, parent: Live, run: Run, wanted: Wanted, child: Task, grants: Sequence[Grant]
    ) -> None:
        # Each chain may always have one step, or chains that fill the quota could never end.
        self._gate.make_room(child, grants, within_quota=not parent.children)
        subscription = self._plans.get(child.request.caller, child.request.requested)
        self._scheduler.place_with(self._add(run, wanted, child), subscription, grants)

    def _add(self, run: Run, wanted: Wanted, child: Task) -> Live:
        if wanted.secret_fields:
            child.secret_fields = tuple({*child.secret_fields, *wanted.secret_fields})
        run.note(child)
        self._engine.add(live := Live(child))
        return live

    def _goes_on(self, parent: Live, run: Run) -> bool:
        return parent.task.phase == RUNNING and not (run.failure or self.draining)

    async def _confirm(self, parent: Live, run: Run, wanted: Wanted) -> None:
        payload, ask_at = str(wanted.payload), time.monotonic() + STOP_GRACE_S
        for pause in _pauses():
            if (settled := await self._settlement(payload)) or time.monotonic() > ask_at:
                break
            await asyncio.sleep(min(pause, STOP_GRACE_S / 10))
        if self._goes_on(parent, run):
            live = self._add(run, wanted, _child(parent, wanted, payload))
            self._engine.apply(live, settled or chain_steps.asking_a_person(live.task, now_ms()))
            await self._watch(live)

    async def _watch(self, confirmation: Live) -> None:
        """Polls, because the agent may report to any executor."""
        for pause in _pauses():
            if confirmation.task.ended_at_us or self._engine.stopped:
                return
            await asyncio.sleep(pause)
            with suppress(ReachError):
                if settled := await self._settlement(confirmation.task.payload_json):
                    self._engine.apply(confirmation, settled)

    async def _settlement(self, payload_json: str) -> inputs.Settled | None:
        stops = await self._stops.get(chain_steps.doubted_task(payload_json))
        return chain_steps.settlement(payload_json, stops or {})

    def _spawn(self, live: Live, job: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await job
            except Exception:
                logs.exception("chain_failed", task_id=live.task.id)
                self._engine.apply(live, inputs.Cancel("a step could not be started; see the log"))

        self._jobs.add(started := asyncio.create_task(guarded()))
        started.add_done_callback(self._jobs.discard)


def _child(parent: Live, wanted: Wanted, payload_json: str) -> Task:
    return chain_steps.child_task(
        parent.task, wanted, payload_json, new_id(), time.time_ns() // 1000
    )


def _pauses() -> Iterator[float]:
    pause = FIRST_PAUSE_S
    while True:
        yield pause
        pause = min(2 * pause, MAX_PAUSE_S)
