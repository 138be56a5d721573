"""One Resolve stream: keeps one executor's plans current."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client import Counter

from agentreach.v1 import router_pb2
from agentreach.wire.batcher import Batcher
from agentreach.wire.limits import BATCH_BYTES
from agentreach.wire.tasks import first_to_end
from reach_model.identity import Caller
from reach_router.barrier import Barrier
from reach_router.catalogue import Catalogue, Impact
from reach_router.subscriptions import Subscriptions
from reach_server.rpc import Stream
from reach_server.view import RegistryView

# Other streams and RPCs get a turn after this many plans.
PLANS_PER_TURN = 128

PLANS_SENT = Counter("reach_router_plans_sent", "Plans sent to executors.")

ResolveStream = Stream[router_pb2.ResolveRequest, router_pb2.ResolveResponse]


class _Flush(NamedTuple):
    """Sends a message, even an empty one, after the plans that were queued before it."""

    sync_id: int = 0


class Feed:
    """A plan is made when its turn comes, so that many changes to it cost one message."""

    def __init__(
        self, stream: ResolveStream, catalogue: Catalogue, view: RegistryView, barrier: Barrier
    ) -> None:
        self._stream = stream
        self._view = view
        self._barrier = barrier
        self._outgoing: Batcher[int | _Flush] = Batcher(max_items=PLANS_PER_TURN)
        self._syncs: Batcher[int] = Batcher()
        self._queued: set[int] = set()
        self._stale = False
        self.subscriptions = Subscriptions(catalogue)
        # The instances and skills whose circuit this executor has opened.
        self.ejected: set[tuple[str, str]] = set()

    async def run(self) -> None:
        self.notify(Impact())
        await first_to_end(
            self._read(), self._outgoing.run(self._send), self._syncs.run(self._sync)
        )

    def notify(self, impact: Impact) -> None:
        self._queue(self.subscriptions.affected(impact))
        if self._stale != bool(self._view.stale_for_ms):
            self._stale = not self._stale
            self._outgoing.put(_Flush())

    def _queue(self, plan_ids: Iterable[int]) -> None:
        for plan_id in plan_ids:
            if plan_id not in self._queued:
                self._queued.add(plan_id)
                self._outgoing.put(plan_id)

    async def _read(self) -> None:
        async for request in self._stream:
            for each in request.subscribe:
                self.subscriptions.add(each.plan_id, Caller.from_proto(each.caller), each.skill)
            for plan_id in request.unsubscribe:
                self.subscriptions.remove(plan_id)
            self._queue(each.plan_id for each in request.subscribe)
            self.ejected |= {(each.instance_id, each.skill) for each in request.ejected}
            self.ejected -= {(each.instance_id, each.skill) for each in request.restored}
            if request.sync_id:
                self._syncs.put(request.sync_id)

    async def _sync(self, sync_ids: list[int]) -> None:
        await self._barrier.catch_up()
        for sync_id in sync_ids:
            self._outgoing.put(_Flush(sync_id))

    async def _send(self, items: list[int | _Flush]) -> None:
        plans: dict[int, router_pb2.Plan] = {}
        size = 0
        for item in items:
            if isinstance(item, int):
                self._queued.discard(item)
                if (plan := self.subscriptions.changed_plan(item)) is not None:
                    plan.revision = self._view.revision
                    plans[item] = plan
                    size += plan.ByteSize()
            if isinstance(item, _Flush) or size > BATCH_BYTES:
                await self._write(plans, item.sync_id if isinstance(item, _Flush) else 0)
                plans, size = {}, 0
        await (self._write(plans, 0) if plans else asyncio.sleep(0))

    async def _write(self, plans: dict[int, router_pb2.Plan], sync_id: int) -> None:
        PLANS_SENT.inc(len(plans))
        stale_for_ms = self._view.stale_for_ms
        await self._stream.write(
            router_pb2.ResolveResponse(plans=plans, sync_id=sync_id, stale_for_ms=stale_for_ms)
        )
