"""RouterService."""

import asyncio
from bisect import bisect_right

from prometheus_client import Gauge

from agentreach.v1 import registry_pb2, router_pb2
from agentreach.wire.ids import now_ms
from agentreach.wire.limits import BATCH_BYTES
from reach_model.identity import Caller
from reach_router.barrier import Barrier
from reach_router.catalogue import Catalogue
from reach_router.feed import PLANS_PER_TURN, Feed, ResolveStream
from reach_router.planner import Planner
from reach_router.preview import acting_as, call_of, preview
from reach_router.search.api import Search
from reach_router.search.settings import SearchSettings
from reach_server import logs
from reach_server.server import Server
from reach_server.view import EntryChange, RegistryView

SKILLS_PER_PAGE = 1000

SKILLS = Gauge("reach_router_skills", "Skills in the catalogue, online or not.")
SUBSCRIPTIONS = Gauge("reach_router_subscriptions", "Plans that executors subscribe to.")


class Router:
    def __init__(self, view: RegistryView, barrier: Barrier, settings: SearchSettings) -> None:
        self._view = view
        self._barrier = barrier
        self._catalogue = Catalogue()
        self._feeds: set[Feed] = set()
        self.finder = Search(self._catalogue, barrier, settings.search_setup())
        self.search, self.describe_skill = self.finder.search, self.finder.describe
        view.listeners.append(self._follow)
        SKILLS.set_function(lambda: len(self._catalogue.supplies))
        SUBSCRIPTIONS.set_function(lambda: sum(len(f.subscriptions) for f in list(self._feeds)))

    async def preview(
        self, request: router_pb2.PreviewRequest, caller: Caller
    ) -> router_pb2.PreviewResponse:
        call = call_of(request, caller, now_ms())
        await self._barrier.catch_up()
        response = preview(self._catalogue, request.skill, call, caller)
        for candidate in response.candidates:
            circuit = (candidate.instance_id, response.skill)
            if not candidate.left_out_because and any(circuit in f.ejected for f in self._feeds):
                candidate.left_out_because = "it is ejected for a while, after repeated failures"
        return response

    async def list_skills(
        self, request: router_pb2.ListSkillsRequest, caller: Caller
    ) -> router_pb2.ListSkillsResponse:
        subject = acting_as(caller, request.source)
        operator = caller if subject is caller else None
        await self._barrier.catch_up()
        response, size = router_pb2.ListSkillsResponse(), 0
        names = Planner(self._catalogue, subject).names_in_order()
        for start in range(bisect_right(names, request.page_token), len(names), PLANS_PER_TURN):
            planner = Planner(self._catalogue, subject, operator)
            for listing in filter(
                None, map(planner.listing, names[start : start + PLANS_PER_TURN])
            ):
                if len(response.skills) == SKILLS_PER_PAGE or size > BATCH_BYTES:
                    # A name that was just shown, so that the token gives no private one away.
                    response.next_page_token = response.skills[-1].skill.name
                    return response
                response.skills.append(listing)
                size += listing.ByteSize()
            await asyncio.sleep(0)
        return response

    async def resolve(self, stream: ResolveStream, caller: Caller) -> None:
        caller.require_role("follow plans", "service")
        feed = Feed(stream, self._catalogue, self._view, self._barrier)
        self._feeds.add(feed)
        try:
            await feed.run()
        finally:
            self._feeds.discard(feed)

    def _follow(self, changes: list[EntryChange]) -> None:
        impact = self._catalogue.apply((change.before, change.after) for change in changes)
        for error in impact.unreadable:
            logs.warning("document_unreadable", message=error.message)
        for feed in self._feeds:
            feed.notify(impact)
        self.finder.notify(impact)


async def serve(settings: SearchSettings) -> None:
    view = RegistryView(settings, [registry_pb2.TOPIC_AGENTS, registry_pb2.TOPIC_DOCUMENTS])
    barrier = Barrier(view)
    server = Server("router", settings, view.authenticator, view.problem)
    router = Router(view, barrier, settings)
    server.add(router_pb2.DESCRIPTOR.services_by_name["RouterService"], router)
    await server.serve(
        view.follow(), view.announce(server.replica), barrier.run(), router.finder.run()
    )
