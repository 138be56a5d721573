"""Keeps one registration alive."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from agent_reach_sdk._link import RPC_TIMEOUT_S, Link, log, pause, stop
from agentreach.v1 import common_pb2, registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import HEARTBEATS_PER_LEASE
from agentreach.wire.retry import DICE, is_outage, keep_running, through_outages

FAREWELL_S = 1.0  # how long a shutdown waits for a registry that may be gone
MAX_SPREAD_S = 14.0  # with the back-off of up to 1 s, one default interval
LAST_TRY = 0.2  # in intervals before the lease ends


class Lease:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._agent: common_pb2.Agent | None = None  # what should be registered
        self._in_step = False  # the registry is known to have it
        self._interval_s = 0.0
        self._ends_at = 0.0  # of the lease, at the earliest
        self._renewing: asyncio.Task[None] | None = None
        # Otherwise a slow Register could land after a later one, or after Deregister.
        self._turn = asyncio.Lock()
        self._renew_now = asyncio.Event()
        self._last_complaint = ""
        link.on_registry_back = self._renew_soon

    @property
    def held(self) -> bool:
        return self._agent is not None

    @property
    def granted(self) -> bool:
        """Held, and not merely asked for."""
        return self._renewing is not None

    async def register(self, agent: common_pb2.Agent) -> None:
        """Registers, or changes the registration. A refusal leaves the earlier one in place."""
        earlier = self._agent
        self._agent, self._in_step = agent, False
        try:
            await self._link.patiently(self._renew)
        except ReachError as error:
            if self._agent is agent and (earlier is None or not is_outage(error)):
                self._agent = earlier
            raise
        if self._renewing is None and self._agent is not None:
            self._renewing = asyncio.create_task(self._keep())

    def change_soon(self, agent: common_pb2.Agent) -> None:
        if self._agent is not None:
            self._agent, self._in_step = agent, False
            self._renew_now.set()

    async def deregister(self, patience_s: float) -> None:
        """Raises if the registry cannot be told; the lease then runs out by itself."""
        agent, self._agent = self._agent, None
        renewing, self._renewing = self._renewing, None
        if agent is None:
            return
        request = registry_pb2.DeregisterRequest(instance_id=agent.instance_id)
        try:
            async with asyncio.timeout(patience_s + FAREWELL_S), self._turn:
                await through_outages(patience_s)(
                    self._link.call,
                    lambda channel: RegistryServiceStub(channel).Deregister,
                    request,
                )
        except TimeoutError:
            raise ReachError(
                "UNAVAILABLE", "the registry does not answer", retryable=True
            ) from None
        finally:
            await stop(renewing)

    async def _keep(self) -> None:
        try:
            await keep_running(self._renew_forever, self._complain)
        finally:
            # Still ours only if the loop is ending without a close(), as in asyncio.run().
            if self._renewing is not None and self._renewing is asyncio.current_task(
                self._link.loop
            ):
                self._renewing = None
                with suppress(ReachError):
                    await self.deregister(0)

    async def _renew_forever(self) -> NoReturn:
        await pause(self._renew_now, self._spread_s() if self._last_complaint else self._interval_s)
        while True:
            started = self._link.loop.time()
            asked_s = await self._renew()
            self._last_complaint = ""
            left_s = started + self._interval_s - self._link.loop.time()
            await pause(self._renew_now, asked_s if 0 < asked_s <= self._interval_s else left_s)

    async def _renew(self) -> float:
        """Returns in how many seconds the registry would like the next heartbeat, or 0."""
        asked_s = 0.0
        async with self._turn:
            started = self._link.loop.time()
            if self._agent is not None and self._in_step:
                asked_s = await self._heartbeat(self._agent)
            if (agent := self._agent) is not None and not self._in_step:
                granted = await self._link.call(
                    lambda channel: RegistryServiceStub(channel).Register,
                    registry_pb2.RegisterRequest(agent=agent),
                )
                self._interval_s = granted.heartbeat_interval_ms / 1000
                self._in_step = self._agent is agent
            self._ends_at = started + HEARTBEATS_PER_LEASE * self._interval_s
        return asked_s

    async def _heartbeat(self, agent: common_pb2.Agent) -> float:
        request = registry_pb2.HeartbeatRequest(instance_id=agent.instance_id)
        # Short enough to try another registry within the lease.
        timeout = min(max(self._interval_s, 1.0), RPC_TIMEOUT_S)
        try:
            return await self._link.heartbeat(request, timeout)
        except ReachError as error:
            if error.reason != "LEASE_LOST":
                raise
            self._in_step = False
            return 0

    def _renew_soon(self) -> None:
        """The registry may have forgotten us. With a shorter interval, we soon learn anyway."""
        if self._interval_s > MAX_SPREAD_S + 1:
            self._link.loop.call_later(self._spread_s(), self._renew_now.set)

    def _spread_s(self) -> float:
        """Thousands of agents that all tried again at once would keep a registry from answering."""
        longest_s = min(max(self._interval_s - 1, 0), MAX_SPREAD_S)
        wait_s = DICE.uniform(longest_s / 3, longest_s)
        last_try_in_s = self._ends_at - LAST_TRY * self._interval_s - self._link.loop.time()
        return min(wait_s, last_try_in_s) if last_try_in_s > 0 else wait_s

    def _complain(self, error: ReachError) -> None:
        if self._agent is not None and error.reason != self._last_complaint:
            log.warning("%s cannot renew its registration: %s", self._agent.agent_id, error)
        self._last_complaint = error.reason
