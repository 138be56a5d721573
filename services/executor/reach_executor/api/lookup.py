"""Finds a task wherever it is: here, in the store, or with the peer that owns it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import grpc
import sqlalchemy as sa

from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.wire.channels import Metadata, bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import is_outage
from agentreach.wire.status import reach_errors
from reach_executor.core.task import SUCCEEDED, Task
from reach_executor.engine import Engine
from reach_executor.live import Live
from reach_executor.store import queries
from reach_executor.store.loader import Loader
from reach_model.identity import Caller
from reach_server.peers import Peers
from reach_server.sql import Database

if TYPE_CHECKING:
    from agentreach.v1.executor_pb2_grpc import ExecutorServiceAsyncStub


ADOPTION_WAIT_S = 15.0  # how long a request waits for a dead executor's tasks to find an owner
RETRY_S = 0.1
# The more requests wait, the longer each does, or their looking would hold up the adoption.
RETRIES_PER_S = 500
MAX_RETRY_S = 1.0
# A peer is asked to wait only this long at a time, so that its freezing is soon noticed.
PEER_WAIT_MS = 2_000
PEER_TIMEOUT_S = 5.0


@dataclass(frozen=True, slots=True)
class Asker:
    caller: Caller
    token: str
    # Entered around each read that is not shared, so that one session cannot take all readers.
    turn: Callable[[], AbstractAsyncContextManager[object]] = nullcontext


@dataclass(frozen=True, slots=True)
class Peer:
    """The owner of a task, to be asked in the caller's name."""

    stub: ExecutorServiceAsyncStub
    metadata: Metadata
    channel: grpc.aio.Channel


class Lookup:
    def __init__(self, engine: Engine, database: Database, peers: Peers, address: str) -> None:
        self._engine = engine
        self._database = database
        self._peers = peers
        self._address = address
        self._by_id = Loader(database, queries.by_ids)
        self._by_key = Loader(database, queries.by_keys)
        self._last_pages = Loader(database, queries.small_last_pages)
        self._ownerless = 0  # requests that are waiting to look again

    async def read[T](self, asker: Asker, query: Callable[[sa.Connection], T]) -> T:
        async with asker.turn():
            return await self._database.read(query)

    async def find(self, task_id: str) -> Live | queries.Stored | None:
        """Without regard to who may see it."""
        if live := self._engine.find(task_id):
            return live
        stored = await self._by_id.get(task_id)
        return self._engine.find(task_id) or stored

    async def by_key(self, key: bytes, asker: Asker) -> Task | None:
        known = await self._by_key.get(key)
        if known is None or known.payload_json:
            return known
        return await self.read(asker, partial(queries.with_payload, task=known))

    async def with_output(self, ended: Task, asker: Asker) -> Task:
        if not (ended.phase == SUCCEEDED or ended.part):
            return ended
        if page := await self._last_pages.get(ended.id):
            return queries.take_output(ended, page)
        return await self.read(asker, partial(queries.with_output, task=ended))

    async def visible(self, task_id: str, asker: Asker) -> Live | queries.Stored:
        found = await self.find(task_id)
        if found is not None:
            task = found.task
            shown = asker.caller.may_see_call(task.request.caller.subject, task.skill)
            if shown or await self.is_caller(task, asker):
                return found
        raise not_found(task_id)

    async def at_owner[T](
        self, found: queries.Stored, asker: Asker, ask: Callable[[Peer], Awaitable[T]]
    ) -> T | None:
        """None, after a pause, if the owner is gone and the task must be looked for again."""
        if found.owner_address and found.owner_address != self._address:
            channel = self._peers.channel(found.owner_address)
            try:
                with reach_errors("the executor that owns the task"):
                    return await ask(
                        Peer(ExecutorServiceStub(channel), bearer(asker.token), channel)
                    )
            except ReachError as error:
                if not is_outage(error):
                    raise
        self._ownerless += 1
        try:
            await asyncio.sleep(min(RETRY_S + self._ownerless / RETRIES_PER_S, MAX_RETRY_S))
        finally:
            self._ownerless -= 1
        return None

    async def is_caller(self, task: Task, asker: Asker) -> bool:
        caller, origin = asker.caller, task.request.origin
        if task.request.caller.subject == caller.subject:
            return True
        # After a failover, the parent's new agent takes over the calls that the old one made.
        parent = origin and await self.find(origin.parent_id)
        attempt = parent and parent.task.running_attempt
        return bool(attempt and attempt.worker[0] == caller.subject)


def not_found(task_id: str) -> ReachError:
    return ReachError("NOT_FOUND", f"there is no task {task_id[:64]!r} that you may see")


class Patience:
    """Bounds a loop that waits for a task's new owner."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + ADOPTION_WAIT_S

    def check(self) -> None:
        if time.monotonic() > self._deadline:
            message = "the executor that owns the task cannot be reached"
            raise ReachError("UNAVAILABLE", message, retryable=True)
