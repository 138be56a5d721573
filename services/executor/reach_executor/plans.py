"""The router's plans for the callers and skills in use. They outlast the router."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NoReturn

from agentreach.v1 import router_pb2
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire.batcher import Batcher
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import keep_running
from agentreach.wire.streams import exchange
from reach_model.identity import Caller
from reach_model.plan import Plan
from reach_server import logs
from reach_server.view import RegistryView

SYNC_TIMEOUT_S = 2.0
FIRST_PLAN_TIMEOUT_S = 5.0
SOFT_MAX_PLANS = 20_000  # past this, those not used since the last sweep go
IDLE_SWEEPS = 3600
STREAM_AGE_S = (600, 1200)  # so that executors spread over routers that came later

_Key = tuple[str, str, tuple[str, ...], str]


@dataclass(slots=True, eq=False)
class Subscription:
    request: router_pb2.Subscription
    plan: Plan | None = None
    idle_sweeps: int = 0


class Plans:
    def __init__(self, view: RegistryView) -> None:
        self._view = view
        self._by_key: dict[_Key, Subscription] = {}
        self._by_id: dict[int, Subscription] = {}
        self._ids = count(1)
        self._outgoing: Batcher[router_pb2.ResolveRequest] | None = None
        self._syncs = count(1)
        self._synced = 0
        self._heard = asyncio.Event()
        self._connected = False
        self._stale_since: float | None = time.monotonic()
        self._ejected: set[tuple[str, str]] = set()
        self.has_connected = False
        self.on_change: Callable[[list[Subscription]], object] = lambda changed: None

    @property
    def stale_for_ms(self) -> float:
        return 0 if self._stale_since is None else (time.monotonic() - self._stale_since) * 1000

    def problem(self) -> str | None:
        if (since := self._stale_since) is None:
            return None
        cause = (
            "the router's rules have been stale" if self._connected else "no router has answered"
        )
        return f"{cause} for {time.monotonic() - since:.0f} s; using the last known rules"

    def get(self, caller: Caller, skill: str) -> Subscription:
        key = (caller.subject, caller.kind, caller.roles, skill)
        subscription = self._by_key.get(key)
        if subscription is None:
            identity = Caller(caller.subject, caller.kind, caller.roles).to_proto()
            request = router_pb2.Subscription(plan_id=next(self._ids), caller=identity, skill=skill)
            subscription = self._by_key[key] = self._by_id[request.plan_id] = Subscription(request)
            self._send(router_pb2.ResolveRequest(subscribe=[request]))
        subscription.idle_sweeps = 0
        return subscription

    async def current(self, caller: Caller, skill: str) -> Plan:
        """A plan that has caught up with the registry, or the last one if that cannot be had."""
        subscription, sync_id = self.get(caller, skill), next(self._syncs)
        self._send(router_pb2.ResolveRequest(sync_id=sync_id))
        await self._until(lambda: self._synced >= sync_id or not self._connected, SYNC_TIMEOUT_S)
        await self._until(lambda: subscription.plan is not None, FIRST_PLAN_TIMEOUT_S)
        if subscription.plan is None:
            message = f"no router can be reached, and this caller has not used {skill!r} lately"
            raise ReachError("UNAVAILABLE", message, retryable=True)
        return subscription.plan

    def report_ejected(self, ejected: set[tuple[str, str]]) -> None:
        before, self._ejected = self._ejected, ejected
        if before != ejected:
            restored = _instance_skills(before - ejected)
            new = _instance_skills(ejected - before)
            self._send(router_pb2.ResolveRequest(ejected=new, restored=restored))

    def sweep(self) -> None:
        """Call it every second. While the router is away, only what never worked goes."""
        crowded = len(self._by_key) > SOFT_MAX_PLANS
        unused = []
        for key, subscription in self._by_key.items():
            subscription.idle_sweeps += 1
            works = subscription.plan is not None and bool(subscription.plan.skill)
            patience = IDLE_SWEEPS if works and not crowded else 10
            if subscription.idle_sweeps > patience and (self._connected or not works):
                unused.append(key)
        ids = [self._by_key.pop(key).request.plan_id for key in unused]
        for plan_id in ids:
            del self._by_id[plan_id]
        if ids:
            self._send(router_pb2.ResolveRequest(unsubscribe=ids))

    async def run(self) -> NoReturn:
        await keep_running(self._resolve, self._lost)

    async def _resolve(self) -> None:
        router = RouterServiceStub(self._view.peers.pick("router"))
        outgoing = self._outgoing = Batcher[router_pb2.ResolveRequest]()
        for subscription in self._by_id.values():
            outgoing.put(router_pb2.ResolveRequest(subscribe=[subscription.request]))
        ejected = _instance_skills(self._ejected)
        outgoing.put(router_pb2.ResolveRequest(ejected=ejected, sync_id=next(self._syncs)))
        call = router.Resolve(metadata=self._view.metadata)
        with suppress(TimeoutError):
            async with asyncio.timeout(random.uniform(*STREAM_AGE_S)):
                await exchange(call, outgoing, _merged, self._receive)

    def _receive(self, response: router_pb2.ResolveResponse) -> None:
        changed = []
        for plan_id, plan in response.plans.items():
            if subscription := self._by_id.get(plan_id):
                subscription.plan = Plan(plan)
                changed.append(subscription)
        stale_s = response.stale_for_ms / 1000
        self._stale_since = time.monotonic() - stale_s if stale_s else None
        self._synced = max(self._synced, response.sync_id)
        self._connected = self.has_connected = True
        self._wake()
        if changed:
            self.on_change(changed)

    def _lost(self, error: ReachError) -> None:
        if self._connected:
            logs.warning("router_lost", message=error.message)
        self._connected, self._outgoing = False, None
        self._stale_since = self._stale_since or time.monotonic()
        self._wake()

    def _send(self, request: router_pb2.ResolveRequest) -> None:
        if self._outgoing is not None:
            self._outgoing.put(request)

    def _wake(self) -> None:
        self._heard.set()
        self._heard.clear()

    async def _until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._heard.wait()


def _merged(requests: list[router_pb2.ResolveRequest]) -> router_pb2.ResolveRequest:
    merged = router_pb2.ResolveRequest()
    for request in requests:
        merged.MergeFrom(request)
    return merged


def _instance_skills(pairs: set[tuple[str, str]]) -> list[router_pb2.InstanceSkill]:
    return [router_pb2.InstanceSkill(instance_id=id_, skill=skill) for id_, skill in pairs]
