"""Gives pending tasks to agents, and queues those that must wait, fairly between callers."""

import asyncio
import os
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from reach_executor.core import admission, inputs, notices, placement
from reach_executor.core.fleet import Fleet
from reach_executor.core.task import PENDING, Failure, Task
from reach_executor.core.transitions import is_placeable
from reach_executor.engine import Engine
from reach_executor.live import Live
from reach_executor.plans import Plans, Subscription
from reach_executor.store import queries
from reach_model.decision import Grant, decide
from reach_server.auth import Authenticator
from reach_server.sql import Database

# What time alone frees (a back-off, a slot held by another executor) is noticed this often.
POLL_S = 0.05


@dataclass(eq=False)
class Lane:
    """One caller's tasks that wait for the same providers, so only the first need be tried."""

    key: Hashable
    subscription: Subscription
    grants: Sequence[Grant]
    offline: bool
    waiting: OrderedDict[Live, None] = field(default_factory=OrderedDict)


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        fleet: Fleet,
        plans: Plans,
        authenticator: Authenticator,
        offline_grace_ms: int,
    ) -> None:
        self._engine = engine
        self._fleet = fleet
        self._plans = plans
        self._authenticator = authenticator
        self._offline = inputs.Offline(offline_grace_ms)
        self._lanes: OrderedDict[Hashable, Lane] = OrderedDict()
        self._has_lanes = asyncio.Event()
        self._pump_due = False

    def is_offered(self, skill: str) -> bool:
        plan = self._plans.get(notices.MESH, skill).plan
        return plan is not None and plan.skill == skill

    def place(self, live: Live) -> None:
        """Asks the rules again, since they may have changed while the task waited."""
        task = live.task
        if task.question_ids == {task.id}:
            return  # A question is for people, and no rule concerns it.
        subscription = self._plans.get(task.request.caller, task.request.requested)
        verdict = self._grants(task, subscription)
        if isinstance(verdict, ReachError):
            self._engine.apply(live, inputs.Refused(Failure.of(verdict)))
        elif is_placeable(task):
            self.place_with(live, subscription, verdict)

    def place_with(self, live: Live, subscription: Subscription, grants: Sequence[Grant]) -> None:
        task, now, apply = live.task, now_ms(), self._engine.apply
        usable = placement.usable_grants(task, grants, now)
        if isinstance(usable, inputs.NeedsPerson):
            apply(live, usable)
            return
        choice = placement.choose(task, usable, self._fleet, now)
        if choice is None or choice[2]:
            self._enqueue(live, subscription, usable, offline=choice is None)
            is_offline = choice is None and subscription.plan is not None
            apply(live, self._offline if is_offline else inputs.Queued())
            return
        grant, provider, _ = choice
        worker = self._fleet[provider.agent_id, provider.instance_id]
        self._fleet.note_use(worker, task.skill, now)
        apply(live, inputs.Start(grant, provider, os.urandom(12).hex()))

    def withdraw(self, live: Live) -> None:
        if lane := live.lane:
            live.lane = None
            del lane.waiting[live]
            if not lane.waiting:
                del self._lanes[lane.key]

    def plans_changed(self, changed: list[Subscription]) -> None:
        affected = set(changed)
        lanes = [lane for lane in self._lanes.values() if lane.subscription in affected]
        self._place_all(live for lane in lanes for live in lane.waiting)

    def trust_changed(self) -> None:
        revoked = self._authenticator.is_revoked
        self._place_all(
            live
            for live in self._engine.live.values()
            if live.task.phase == PENDING and revoked(live.task.request.caller)
        )

    def pump_soon(self) -> None:
        self._engine.slots.freed = False
        if self._lanes and not self._pump_due:
            self._pump_due = True
            asyncio.get_running_loop().call_soon(self.pump_if_due)

    def pump_if_due(self) -> None:
        """Starts one task from each lane in turn, for as long as any can start."""
        if not self._pump_due:
            return
        self._pump_due = False
        now, turns = now_ms(), deque(self._lanes.values())
        while turns:
            lane = turns.popleft()
            if not lane.waiting:
                continue
            first = next(iter(lane.waiting))
            choice = placement.choose(first.task, lane.grants, self._fleet, now)
            if (choice is None) != lane.offline:
                self._place_all(lane.waiting)
            elif choice and not choice[2]:
                self.place(first)
                if lane.waiting and first.lane is not lane:
                    self._lanes.move_to_end(lane.key)
                    turns.append(lane)

    async def run(self, database: Database) -> NoReturn:
        contended = self._fleet.contended
        while True:
            if not self._lanes:
                contended.clear()
                self._has_lanes.clear()
                await self._has_lanes.wait()
            await asyncio.sleep(POLL_S)
            if names := list(contended):
                with suppress(ReachError):
                    held = await database.read(partial(queries.count_slots, names=names))
                    for name in names:
                        if held[name] < contended[name]:
                            del contended[name]
            for lane in self._lanes.values():
                lane.subscription.idle_sweeps = 0
            self.pump_soon()

    def _grants(self, task: Task, subscription: Subscription) -> Sequence[Grant] | ReachError:
        if self._authenticator.is_revoked(task.request.caller):
            return ReachError("UNAUTHENTICATED", "the caller's token was revoked")
        if (plan := subscription.plan) is None:
            return ()
        decision = decide(plan, admission.to_call(task))
        if plan.skill == task.skill:
            return decision.refusal or decision.grants
        if task.request.patient:
            return ()
        return decision.refusal or ReachError(
            "UNKNOWN_SKILL", f"{task.request.requested!r} no longer means {task.skill!r}"
        )

    def _place_all(self, lives: Iterable[Live]) -> None:
        for live in list(lives):
            self.place(live)

    def _enqueue(
        self, live: Live, subscription: Subscription, grants: Sequence[Grant], *, offline: bool
    ) -> None:
        providers = tuple(
            (grant.tier, provider.instance_id) for grant in grants for provider in grant.providers
        )
        key = (subscription, offline, providers, live.task.tried, live.task.preferred)
        if live.lane is None or live.lane.key != key:
            self.withdraw(live)
            if key not in self._lanes:
                self._lanes[key] = Lane(key, subscription, grants, offline)
                self._has_lanes.set()
            live.lane = self._lanes[key]
            live.lane.waiting[live] = None
        live.lane.grants = grants
