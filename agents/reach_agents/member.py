"""An agent whose skills are replaced while it serves."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from agent_reach_sdk import AsyncAgent, ReachError
from agent_reach_sdk._handlers import Handler
from agentreach.v1 import common_pb2
from agentreach.wire.credentials import Target
from agentreach.wire.retry import is_outage


class ChangingAgent[Offer](AsyncAgent, ABC):
    """`offers` is what the mesh last accepted, by skill name. It is replaced, never changed."""

    offers: Mapping[str, Offer] = {}
    _declared: Mapping[str, Offer] = {}

    @abstractmethod
    def _skill_of(self, offer: Offer) -> common_pb2.Skill: ...

    @abstractmethod
    def _handler_of(self, offer: Offer) -> Handler: ...

    async def join(self, target: Target) -> None:
        await self._connect(target)

    def hurry(self) -> None:
        """Ends a close() without waiting for running tasks."""
        if self._serving is not None:
            self._serving.hurried = True

    async def _try(self, offers: Mapping[str, Offer]) -> ReachError | None:
        """The registry takes all or none. Returns its refusal, and raises in an outage."""
        self._declared = offers
        changed = [name for name, offer in offers.items() if self.offers.get(name) != offer]
        # New names first, since a dispatch may overtake the registry's reply.
        self._handlers.update({name: self._handler_of(offers[name]) for name in changed})
        try:
            await self.register()
        except ReachError as error:
            for name in self.offers.keys() & changed:
                self._handlers[name] = self._handler_of(self.offers[name])
            if is_outage(error):
                raise
            self._declared = self.offers
            return error
        self.offers = offers
        for name in self._handlers.keys() - offers.keys():
            del self._handlers[name]
        return None

    def _describe(self, *, ready: bool) -> common_pb2.Agent:
        agent = super()._describe(ready=ready)
        agent.skills.extend(map(self._skill_of, self._declared.values()))
        return agent
