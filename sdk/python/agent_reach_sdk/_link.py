"""An agent's link to the registry: its token, and where the executors are."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import grpc
from google.protobuf.message import Message

from agent_reach_sdk._line import Line
from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import REPLICA_HEADER, Metadata, bearer, open_channel
from agentreach.wire.credentials import Target, is_loopback
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import PAYLOAD_TIMEOUT_S, SLOWEST_LINK_BYTES_PER_S
from agentreach.wire.retry import DICE, is_outage, through_outages
from agentreach.wire.status import reach_errors
from agentreach.wire.transfers import Transfers

type Rpc[Response] = Callable[[grpc.aio.Channel], grpc.aio.UnaryUnaryMultiCallable[Any, Response]]
# Each has its own connection to an address, opened when first used. On a slow link a heartbeat
# would otherwise wait behind a payload until its lease ran out, and a call behind a file.
Traffic = Literal["registry", "streams", "occasional"]

RPC_TIMEOUT_S = 5.0
CONNECT_PATIENCE_S = 1.0
DIRECT_WAIT_S = 1.0  # before falling back on the relay; the direct way is taken up later
POLL_S = 5.0
# Polls that may be skipped for want of news. More once the stream broke, as everyone's then has
# and a heartbeat opens another anyway.
QUIET_POLLS = 2
BROKEN_POLLS = 5
# After a stream breaks its replacement may be starting, so look more often for a while.
ALERT_POLL_S = 1.0
ALERT_FOR_S = 15.0
MIN_POLL_S = 0.1
TRADED_TOKEN_LIFETIME_S = 3600

_READY = grpc.ChannelConnectivity.READY
_FAILING = grpc.ChannelConnectivity.TRANSIENT_FAILURE

log = logging.getLogger("agent_reach_sdk")


@dataclass(frozen=True)
class Way:
    """How one call or stream reaches the executor that is listed at `executor`."""

    executor: str
    channel: grpc.aio.Channel
    metadata: Metadata
    token: str
    direct: bool


class Link:
    """Executors go by address: a restarted one has a new id but is reached by the old stream."""

    def __init__(self, target: Target, agent_id: str, heartbeat_s: float, patience_s: float):
        self.loop = asyncio.get_running_loop()
        self.patience_s = patience_s
        self.executors: dict[str, str] = {}  # address to replica id
        # Done after the next poll of the registry, whether or not it answers.
        self.polled: asyncio.Future[None] = self.loop.create_future()
        self.on_registry_back: Callable[[], object] = lambda: None
        self._target = target
        self._agent_id = agent_id
        self._heartbeat_s = heartbeat_s
        self._poll_s = min(heartbeat_s, POLL_S)
        self._registries = [target.address]
        self._channels: dict[tuple[str, Traffic], grpc.aio.Channel] = {}
        self._server_names: dict[str, str] = {}  # address to the name in the certificate there
        self._unused_since: dict[tuple[str, Traffic], float] = {}
        self._token = self._given_token = ""
        self._renew_at = math.inf
        self._token_doubted = False
        self._failed_at: dict[str, float] = {}
        self._refused_directly: dict[str, str] = {}  # address to the token that it refused
        self._alert_until = 0.0
        self._look_now = asyncio.Event()
        self._polling: asyncio.Task[NoReturn] | None = None
        self._line: Line | None = None

    async def open(self) -> None:
        try:
            await through_outages(CONNECT_PATIENCE_S)(self.refresh)
        except BaseException:
            await self.close()
            raise
        self._polling = asyncio.create_task(self._poll())

    async def close(self) -> None:
        await stop(self._polling, self._line.running if self._line else None)
        for channel in self._channels.values():
            await channel.close()

    async def call[Response](
        self, rpc: Rpc[Response], request: Message, timeout: float = RPC_TIMEOUT_S, token: str = ""
    ) -> Response:
        """One unary call to a registry, or through it to another service."""
        address = self._registry()
        timeout += request.ByteSize() / SLOWEST_LINK_BYTES_PER_S
        with self._trying(address):
            method = rpc(self._channel(address))
            return await method(request, metadata=bearer(token or self._token), timeout=timeout)

    async def heartbeat(self, request: registry_pb2.HeartbeatRequest, timeout: float) -> float:
        """Returns in how many seconds the registry would like the next one, or 0."""
        next_in_s = await self._on_line(lambda line: line.heartbeat(request, timeout))
        if next_in_s is not None:
            return next_in_s
        await self.call(lambda channel: RegistryServiceStub(channel).Heartbeat, request, timeout)
        return 0

    async def _on_line[Response](
        self, ask: Callable[[Line], Awaitable[Response]]
    ) -> Response | None:
        """Opens one if need be. None if the registry refuses it, which a plain call can explain."""
        line, address = self._line, self._registry()
        if not (line and line.open and (line.address, line.token) == (address, self._token)):
            if line:
                line.running.cancel()
            line = Line(address, self._channel(address), self._token, self._heartbeat_s / 2)
            self._line = line
        try:
            with self._trying(address):
                return await ask(line)
        except ReachError:
            if line.refused:
                return None
            raise

    @contextmanager
    def _trying(self, address: str) -> Iterator[None]:
        """A registry that is away, or has lost its store, goes to the back of the queue."""
        try:
            with reach_errors(f"the mesh at {address}"):
                yield
        except ReachError as error:
            if is_outage(error):
                self._registries.sort(key=lambda other: other == address)
            raise

    async def call_executor[Response](self, rpc: Rpc[Response], request: object) -> Response:
        async def once() -> Response:
            async with self.dial() as (channel, metadata):
                return await rpc(channel)(request, metadata=metadata, timeout=PAYLOAD_TIMEOUT_S)

        return await self.patiently(once)

    @property
    def transfers(self) -> Transfers:
        return Transfers(self.dial, self.patience_s)

    @asynccontextmanager
    async def dial(self) -> AsyncIterator[tuple[grpc.aio.Channel, Metadata]]:
        """One try at any executor. The next avoids it if it could not be reached."""
        way = await self.way(self.pick(), "occasional")
        try:
            with reach_errors():
                yield way.channel, way.metadata
        except ReachError as error:
            if is_outage(error):
                self.failed(way, error)
            raise

    async def patiently[Response](self, call: Callable[[], Awaitable[Response]]) -> Response:
        async for attempt in through_outages(self.patience_s):
            with attempt:
                response = await call()
        return response

    def pick(self, preferred: str = "") -> str:
        """The preferred executor, else a random one, of those that have not just failed."""
        if not self.executors:
            self._alert()
            raise ReachError("UNAVAILABLE", "no executor is running", retryable=True)
        recently = time.monotonic() - ALERT_FOR_S
        sound = [key for key in self.executors if self._failed_at.get(key, recently) <= recently]
        if not sound:
            return min(self.executors, key=self._failed_at.__getitem__)
        return preferred if preferred in sound else DICE.choice(sound)

    async def way(self, executor: str, traffic: Traffic = "streams") -> Way:
        """Straight to the executor if it can be reached, else through the registry's relay."""
        if self._token_doubted:
            self._token_doubted = False
            with suppress(ReachError):
                await self._refresh_token()
        if self._may_dial(executor):
            channel = self._channel(executor, traffic)
            if await _connects(channel):
                return Way(executor, channel, bearer(self._token), self._token, direct=True)
        if executor not in self.executors:
            raise ReachError("UNAVAILABLE", f"the executor at {executor} is gone", retryable=True)
        metadata = (*bearer(self._token), (REPLICA_HEADER, self.executors[executor]))
        relay = self._channel(self._registry(), traffic)
        return Way(executor, relay, metadata, self._token, direct=False)

    def outdated(self, way: Way) -> bool:
        """Whether a stream should be opened again, with a new token or without the relay."""
        if way.token != self._token:
            return True
        if way.direct or not self._may_dial(way.executor):
            return False
        return self._channel(way.executor, "streams").get_state(try_to_connect=True) is _READY

    def failed(self, way: Way, error: ReachError) -> None:
        self._failed_at[way.executor] = time.monotonic()
        self._token_doubted |= not is_outage(error)
        if way.direct and not is_outage(error):
            # Seen from outside the mesh's network, the address may be something else entirely.
            self._refused_directly[way.executor] = way.token
        self._alert()

    async def refresh(self) -> None:
        await self._refresh_token()
        await self._learn(await self._discover(self._token))

    async def _look(self) -> None:
        await self._refresh_token()
        found = await self._on_line(lambda line: line.discover(RPC_TIMEOUT_S))
        if found is None:
            await self.refresh()
        else:
            await self._learn(found)

    async def _learn(self, found: registry_pb2.DiscoverResponse) -> None:
        replicas = sorted(found.replicas, key=lambda replica: replica.replica_id)
        listed = {each.address: each.replica_id for each in replicas if each.service == "executor"}
        # Listings lapse while the registry is away, though the executors live on.
        self.executors = listed or self.executors
        self._server_names = {each.address: each.server_name for each in replicas}
        for notes in (self._failed_at, self._refused_directly):
            for address in notes.keys() - self.executors.keys():
                del notes[address]
        others = [each.address for each in replicas if each.service == "registry"]
        wanted = {self._target.address, *filter(self._may_dial, others)}
        self._registries = [each for each in self._registries if each in wanted]
        self._registries += wanted.difference(self._registries)
        await self._close_unused(wanted | self.executors.keys())

    async def _close_unused(self, wanted: set[str]) -> None:
        # Not at once: closing a channel raises CancelledError in whoever has a call on it.
        now = time.monotonic()
        self._unused_since = {
            key: self._unused_since.get(key, now)
            for key, channel in self._channels.items()
            if key[0] not in wanted and channel.get_state() is not _READY
        }
        for key, since in self._unused_since.items():
            if now - since > 2 * RPC_TIMEOUT_S and key in self._channels:
                await self._channels.pop(key).close()

    async def _refresh_token(self) -> None:
        given = self._target.token()
        if given == self._given_token and time.time() < self._renew_at:
            return
        caller = (await self._discover(given)).caller
        if "admin" in caller.roles:
            request = registry_pb2.IssueTokenRequest(
                subject=self._agent_id, provides=["*"], lifetime_s=TRADED_TOKEN_LIFETIME_S
            )
            issued = await self.call(
                lambda channel: RegistryServiceStub(channel).IssueToken, request, token=given
            )
            # The wall clock, because it also runs while a laptop sleeps.
            self._token, self._renew_at = issued.token, time.time() + TRADED_TOKEN_LIFETIME_S / 2
        elif caller.subject == self._agent_id:
            self._token, self._renew_at = given, math.inf
        else:
            raise ReachError(
                "PERMISSION_DENIED",
                f"the token belongs to {caller.subject!r}, not to {self._agent_id!r}; "
                f"use that agent_id, or get a token with `reach token {self._agent_id}`",
            )
        self._given_token = given

    async def _discover(self, token: str) -> registry_pb2.DiscoverResponse:
        request = registry_pb2.DiscoverRequest()
        return await self.call(
            lambda channel: RegistryServiceStub(channel).Discover, request, token=token
        )

    async def _poll(self) -> NoReturn:
        away = swamped = False
        while True:
            await asyncio.sleep(MIN_POLL_S + swamped * DICE.uniform(0, 4 * self._poll_s))
            await self._rest()
            try:
                await self._look()
            except ReachError as error:
                if not away:
                    log.warning("%s cannot use the registry: %s", self._agent_id, error)
                away = True
                # One that is connected and yet fails may be swamped by agents returning together.
                swamped = is_outage(error) and self._channel(self._registry()).get_state() is _READY
            else:
                if away:
                    self.on_registry_back()
                away = swamped = False
            self.polled.set_result(None)
            self.polled = self.loop.create_future()

    async def _rest(self) -> None:
        for skipped in itertools.count():
            alert = time.monotonic() < self._alert_until
            await pause(self._look_now, min(self._poll_s, ALERT_POLL_S) if alert else self._poll_s)
            if alert or (line := self._line) is None or line.has_news or line.refused:
                return
            if skipped >= (QUIET_POLLS if line.open else BROKEN_POLLS) or self._must_look():
                return

    def _must_look(self) -> bool:
        with suppress(ReachError):
            if self._target.token() == self._given_token and time.time() < self._renew_at:
                return time.monotonic() < self._alert_until
        return True

    def _alert(self) -> None:
        self._alert_until = time.monotonic() + ALERT_FOR_S
        self._look_now.set()

    def _registry(self) -> str:
        for address in self._registries:
            if self._channel(address).get_state(try_to_connect=True) is _READY:
                return address
        return self._target.address

    def _may_dial(self, address: str) -> bool:
        # A remote mesh's loopback is not ours.
        reachable = _on_loopback(self._target.address) or not _on_loopback(address)
        return reachable and self._refused_directly.get(address) != self._token

    def _channel(self, address: str, traffic: Traffic = "registry") -> grpc.aio.Channel:
        if (address, traffic) not in self._channels:
            tls, name = self._target.tls_for(address), self._server_names.get(address, "")
            self._channels[address, traffic] = open_channel(address, tls, name)
        return self._channels[address, traffic]


async def stop(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancels the tasks and waits for them to end."""
    started = [task for task in tasks if task is not None]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


async def pause(wake: asyncio.Event, seconds: float) -> None:
    """Sleeps until `wake` is set, at the longest for that time, and clears it."""
    timer = asyncio.get_running_loop().call_later(seconds, wake.set)
    try:
        await wake.wait()
    finally:
        timer.cancel()
    wake.clear()


def _on_loopback(address: str) -> bool:
    return is_loopback(address.rpartition(":")[0].strip("[]").lower())


async def _connects(channel: grpc.aio.Channel) -> bool:
    # Polled, because a cancelled wait_for_state_change stays pending in gRPC and outlives the loop.
    deadline = time.monotonic() + DIRECT_WAIT_S
    try:
        while (state := channel.get_state(try_to_connect=True)) not in (_READY, _FAILING):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.005)
    except grpc.aio.UsageError:  # closed meanwhile, as its executor is no longer listed
        return False
    return state is _READY
