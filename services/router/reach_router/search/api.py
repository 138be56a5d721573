"""Search and DescribeSkill, and the upkeep of the search process."""

import asyncio
from typing import NoReturn

import msgspec

from agentreach.v1 import router_pb2
from agentreach.v1.router_pb2 import SEARCH_MODE_HYBRID, SEARCH_MODE_LEXICAL
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import DEFAULT_TOP_K, MAX_QUERY_CHARS, MAX_TOP_K
from agentreach.wire.tasks import first_to_end
from reach_model.identity import Caller
from reach_model.skills import check_name
from reach_router.barrier import Barrier
from reach_router.catalogue import Catalogue, Impact
from reach_router.planner import Planner
from reach_router.preview import acting_as
from reach_router.search.child import Child, restarting
from reach_router.search.messages import Answer, Setup
from reach_router.search.slots import Sight, Sights, Slots
from reach_server import logs

MAX_BACKLOG = 256
SKILLS_PER_TURN = 64  # about a millisecond of the event loop
SURVEYS_AT_ONCE = 2  # of the whole catalogue, for callers whose rights are not remembered
RESTART_AFTER_S = 0.5
CRASHES_BEFORE_LEXICAL = 3
# Lets the rest of a local mesh start before the model takes a core.
WARM_UP_AFTER_S = 2.0


class _Session:
    """One life of the search process, and what it has been told."""

    def __init__(self, catalogue: Catalogue, child: Child) -> None:
        self.child = child
        self.slots = Slots(catalogue)
        self.sights = Sights(catalogue)
        self.changed = asyncio.Event()
        self._catalogue = catalogue
        self._surveys = asyncio.Semaphore(SURVEYS_AT_ONCE)

    async def visible_slots(self, caller: Caller, operator: Caller | None) -> bytes:
        """True until the next `await`."""
        if (sight := self._advanced(caller, operator)).stale:
            async with self._surveys:
                while sight.stale:
                    await asyncio.sleep(0)
                    sight = self._advanced(caller, operator)
        return sight.packed

    def _advanced(self, caller: Caller, operator: Caller | None) -> Sight:
        if (sight := self.sights.of(caller, operator)).stale:
            sight.check_some(self._catalogue, self.slots, SKILLS_PER_TURN)
            self.child.update(self.slots.take_updates())
        return sight

    async def feed(self) -> NoReturn:
        while True:
            self.changed.clear()
            while self.slots.stale:
                self.slots.renew_some(SKILLS_PER_TURN)
                self.child.update(self.slots.take_updates())
                await self.child.drain()
                await asyncio.sleep(0)
            await self.changed.wait()


class Search:
    def __init__(self, catalogue: Catalogue, barrier: Barrier, setup: Setup) -> None:
        self._catalogue = catalogue
        self._barrier = barrier
        self._setup = setup
        self._session: _Session | None = None
        self._changes = 0
        self._wanted = asyncio.Event()
        self._running = asyncio.Event()

    def notify(self, impact: Impact) -> None:
        self._changes += 1
        if session := self._session:
            session.slots.stale |= impact.names
            session.sights.notify(impact)
            session.changed.set()

    async def search(
        self, request: router_pb2.SearchRequest, caller: Caller
    ) -> router_pb2.SearchResponse:
        subject, operator = _viewpoint(caller, request.source)
        _check(request)
        self._wanted.set()
        # The view is seldom behind, so the search need not wait to hear that it is not.
        was_behind, answer = await asyncio.gather(
            self._catch_up(), self._ask(request, subject, operator)
        )
        if was_behind:
            answer = await self._ask(request, subject, operator)
        response = router_pb2.SearchResponse(
            mode=SEARCH_MODE_HYBRID if answer.by_meaning else SEARCH_MODE_LEXICAL,
            notice=answer.notice,
            indexing=answer.indexing,
        )
        # Asked again, because rights may have changed while the answer was on its way.
        planner = Planner(self._catalogue, subject, operator)
        for name, score in answer.matches:
            if listing := planner.listing(name):
                response.skills.append(_summary(listing, score, request.with_input_schemas))
        return response

    async def _catch_up(self) -> bool:
        """Whether the catalogue changed meanwhile."""
        changes = self._changes
        await self._barrier.catch_up()
        return self._changes != changes

    async def _ask(
        self, request: router_pb2.SearchRequest, subject: Caller, operator: Caller | None
    ) -> Answer:
        await self._running.wait()
        session = self._session
        if session is None:
            raise restarting()
        slots = await session.visible_slots(subject, operator)
        if session.child.backlog >= MAX_BACKLOG:
            raise ReachError("OVERLOADED", "too many searches are waiting", retryable=True)
        top_k = request.top_k or DEFAULT_TOP_K
        return await session.child.ask(request.query, top_k, slots)

    async def describe(
        self, request: router_pb2.DescribeSkillRequest, caller: Caller
    ) -> router_pb2.DescribeSkillResponse:
        subject, operator = _viewpoint(caller, request.source)
        check_name("skill name", request.name)
        await self._barrier.catch_up()
        listing = Planner(self._catalogue, subject, operator).listing(request.name)
        if listing is None:
            message = f"{subject.subject!r} can find no skill named {request.name!r}"
            raise ReachError("UNKNOWN_SKILL", message)
        return router_pb2.DescribeSkillResponse(listing=listing)

    async def run(self) -> NoReturn:
        """Without a model, no process is started until somebody searches."""
        if self._setup.model:
            asyncio.get_running_loop().call_later(WARM_UP_AFTER_S, self._wanted.set)
        await self._wanted.wait()
        crashes = 0
        while True:
            try:
                await self._run_child()
            except OSError as error:
                logs.warning("search_not_started", message=str(error))
            crashes += 1
            logs.warning("search_ended", crashes=crashes)
            if crashes == CRASHES_BEFORE_LEXICAL and self._setup.model:
                why = "the search process kept crashing with the model loaded"
                self._setup = msgspec.structs.replace(self._setup, model="", why_lexical=why)
            await asyncio.sleep(RESTART_AFTER_S * min(crashes, 20))

    async def _run_child(self) -> None:
        child = await Child.start(self._setup)
        logs.info("search_started", pid=child.pid)
        self._session = _Session(self._catalogue, child)
        self._running.set()
        try:
            await first_to_end(child.listen(), self._session.feed())
        finally:
            self._running.clear()
            self._session = None
            child.stop()


def _viewpoint(caller: Caller, source: str) -> tuple[Caller, Caller | None]:
    subject = acting_as(caller, source)
    return subject, caller if subject is caller else None


def _check(request: router_pb2.SearchRequest) -> None:
    if len(request.query) > MAX_QUERY_CHARS:
        message = f"the query has {len(request.query):,} characters; the limit is "
        raise ReachError("TOO_LARGE", f"{message}{MAX_QUERY_CHARS:,}")
    if not request.query.strip():
        raise ReachError("INVALID_ARGUMENT", "the query is empty; say what you want done")
    if request.top_k > MAX_TOP_K:
        raise ReachError("INVALID_ARGUMENT", f"top_k is {request.top_k}; the limit is {MAX_TOP_K}")


def _summary(
    listing: router_pb2.SkillListing, score: float, with_schema: bool
) -> router_pb2.SkillSummary:
    skill = listing.skill
    return router_pb2.SkillSummary(
        name=skill.name,
        version=skill.version,
        description=skill.description,
        usage_hint=skill.usage_hint,
        avoid_when=skill.avoid_when,
        scope=skill.scope,
        tags=skill.tags,
        category=skill.category,
        online=bool(listing.agent_ids),
        score=score,
        input_schema_json=skill.input_schema_json if with_schema else "",
    )
