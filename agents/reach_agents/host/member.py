"""One hosted agent: an identity on the mesh, whose handlers run in workers."""

from typing import Any

from agent_reach_sdk import AsyncTaskContext, ReachError
from agent_reach_sdk._handlers import Handler
from agentreach.v1 import common_pb2
from agentreach.wire.credentials import Target
from reach_agents.host.catalogue import Offer
from reach_agents.host.pool import Pool
from reach_agents.host.relay import Relay
from reach_agents.member import ChangingAgent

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


class Member(ChangingAgent[Offer]):
    def __init__(self, agent_id: str, target: Target, pool: Pool, workers: int) -> None:
        super().__init__(agent_id, max_concurrency=workers, outage_timeout=OUTAGE_TIMEOUT_S)
        self._target = target
        self._pool = pool
        self._settled = False

    async def offer(self, wanted: dict[str, Offer]) -> list[str]:
        """Returns why the mesh refused some. Raises if it cannot be reached or joined."""
        if wanted == self.offers and self._settled:
            return []
        self._settled = False
        if not self.connected:
            await self.join(self._target)
        problems = await self._offer_singly(wanted) if await self._try(wanted) else []
        self._settled = True
        return problems

    async def _offer_singly(self, wanted: dict[str, Offer]) -> list[str]:
        """One skill that is refused must hold back no other, nor another's narrower callers."""
        kept = {name: offer for name, offer in wanted.items() if self.offers.get(name) == offer}
        if (kept != self.offers or not kept) and (refusal := await self._try(kept)):
            raise refusal
        problems = []
        for name in sorted(wanted.keys() - kept.keys()):
            if refusal := await self._try({**self.offers, name: wanted[name]}):
                problems.append(f"{wanted[name].folder}: {refusal}")
        return problems

    def _skill_of(self, offer: Offer) -> common_pb2.Skill:
        return offer.skill

    def _handler_of(self, offer: Offer) -> Handler:
        return _InWorker(self._pool, offer)
