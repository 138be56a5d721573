"""One hosted agent: an identity on the mesh, whose handlers run in workers."""

from typing import Any

from agent_reach_sdk import AsyncAgent, AsyncTaskContext, ReachError
from agent_reach_sdk._handlers import Handler
from agentreach.v1 import common_pb2
from agentreach.wire.credentials import Target
from agentreach.wire.retry import is_outage
from reach_agents.host.catalogue import Offer
from reach_agents.host.pool import Pool
from reach_agents.host.relay import Relay

OUTAGE_TIMEOUT_S = 10.0


class _InWorker(Handler):
    def __init__(self, pool: Pool, offer: Offer) -> None:
        super().__init__(self._run, offer.skill.name, {})
        self._pool = pool
        self._offer = offer

    def call(self, context: Any, payload_json: str) -> Any:
        return self._run(context, payload_json=payload_json)

    async def _run(self, ctx: AsyncTaskContext, **call: str) -> Any:
        offer = self._offer
        if offer.code is None:
            message = f"{offer.skill.name!r} failed to load; the log of `reach host` says why"
            raise ReachError("SKILL_ERROR", message)
        relay = Relay(ctx, offer.skill.name)
        return await relay.run(self._pool, offer.code, offer.operation, call["payload_json"])


class Member(AsyncAgent):
    def __init__(self, agent_id: str, target: Target, pool: Pool, workers: int) -> None:
        super().__init__(agent_id, max_concurrency=workers, outage_timeout=OUTAGE_TIMEOUT_S)
        self.offers: dict[str, Offer] = {}
        self._target = target
        self._pool = pool
        self._declared: dict[str, Offer] = {}

    async def offer(self, wanted: dict[str, Offer]) -> list[str]:
        """Returns why the mesh refused some. Raises if it cannot be reached or joined."""
        if wanted == self.offers and self._declared is self.offers:
            return []
        if self._calls is None:
            await self._connect(self._target)
        if not await self._try(wanted):
            return []
        # One skill that is refused must hold back no other, nor another's narrower callers.
        kept = {name: offer for name, offer in wanted.items() if self.offers.get(name) == offer}
        if (kept != self.offers or not kept) and (refusal := await self._try(kept)):
            raise refusal
        problems = []
        for name in sorted(wanted.keys() - kept.keys()):
            if refusal := await self._try(self.offers | {name: wanted[name]}):
                problems.append(f"{wanted[name].folder}: {refusal}")
        self._declared = self.offers
        return problems

    def hurry(self) -> None:
        if self._serving is not None:
            self._serving.hurried = True

    async def _try(self, offers: dict[str, Offer]) -> ReachError | None:
        self._declared = dict(offers)
        # New names first, since a dispatch may overtake the registry's reply.
        self._handlers.update(self._handlers_of(offers))
        try:
            await self.register()
        except ReachError as error:
            self._handlers.update(self._handlers_of(self.offers))
            if is_outage(error):
                raise
            return error
        self.offers = self._declared
        for name in self._handlers.keys() - offers.keys():
            del self._handlers[name]
        return None

    def _handlers_of(self, offers: dict[str, Offer]) -> dict[str, Handler]:
        return {name: _InWorker(self._pool, offer) for name, offer in offers.items()}

    def _describe(self, *, ready: bool) -> common_pb2.Agent:
        agent = super()._describe(ready=ready)
        agent.skills.extend(offer.skill for offer in self._declared.values())
        return agent
