"""RegistryService: checks the service role, hands each RPC to its part and records refusals."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from agentreach.v1 import registry_pb2 as pb
from agentreach.v1.audit_pb2 import Record
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB, MAX_KEY_CHARS
from agentreach.wire.tasks import first_to_end
from reach_model.identity import Caller
from reach_registry import keys
from reach_registry.agents import Agents
from reach_registry.catalog import Catalog
from reach_registry.credentials import Credentials
from reach_registry.feed import Feed
from reach_registry.library import Library
from reach_registry.mirror import Mirror
from reach_registry.outbox import Outbox
from reach_registry.replicas import Replicas
from reach_registry.store import Write
from reach_server.auth import Authenticator
from reach_server.rpc import Stream

MAX_ANCHOR_BYTES = 4 * KIB

KeepAliveStream = Stream[pb.KeepAliveRequest, pb.KeepAliveResponse]


@dataclass(frozen=True)
class RegistryApi:
    mirror: Mirror
    catalog: Catalog
    feed: Feed
    outbox: Outbox
    agents: Agents
    replicas: Replicas
    library: Library
    credentials: Credentials
    authenticator: Authenticator
    _turnstile: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def discover(self, request: pb.DiscoverRequest, caller: Caller) -> pb.DiscoverResponse:
        replicas = [replica for _, replica in sorted(self.catalog.replicas.items())]
        return pb.DiscoverResponse(caller=caller.to_proto(), replicas=replicas)

    async def register(self, request: pb.RegisterRequest, caller: Caller) -> pb.RegisterResponse:
        agent = request.agent
        with self._audited("registration", caller, agent_id=agent.agent_id or caller.subject):
            await self.agents.register(agent, caller)
        return pb.RegisterResponse(
            instance_id=agent.instance_id,
            heartbeat_interval_ms=agent.heartbeat_interval_ms,
            lease_ms=agent.lease_ms,
        )

    async def heartbeat(self, request: pb.HeartbeatRequest, caller: Caller) -> pb.HeartbeatResponse:
        await self.agents.heartbeat(request.agent_id, request.instance_id, caller)
        return pb.HeartbeatResponse()

    async def keep_alive(self, stream: KeepAliveStream, caller: Caller) -> None:
        turn = asyncio.Lock()  # Only one write may be in flight.

        async def announce_replicas() -> NoReturn:
            told = None
            while True:
                changed = self.feed.next_change(pb.TOPIC_REPLICAS)
                if (found := await self.discover(pb.DiscoverRequest(), caller)) != told:
                    async with turn:
                        await stream.write(pb.KeepAliveResponse(discovered=found))
                    told = found
                await changed.wait()
                # Writing to thousands of streams at once would hold up all else for seconds.
                async with self._turnstile:
                    await asyncio.sleep(0)

        async def answer_heartbeats() -> None:
            async for request in stream:
                ids, response = request.heartbeat, pb.KeepAliveResponse()
                try:
                    next_in_s = await self.agents.paced_beat(ids.agent_id, ids.instance_id, caller)
                    response.renewed.next_in_ms = round(next_in_s * 1000)
                except ReachError as error:
                    response.error.CopyFrom(error.to_proto())
                async with turn:
                    await stream.write(response)

        await first_to_end(announce_replicas(), answer_heartbeats())

    async def deregister(
        self, request: pb.DeregisterRequest, caller: Caller
    ) -> pb.DeregisterResponse:
        with self._audited("registration", caller, agent_id=request.agent_id or caller.subject):
            await self.agents.deregister(request.agent_id, request.instance_id, caller)
        return pb.DeregisterResponse()

    async def list_agents(
        self, request: pb.ListAgentsRequest, caller: Caller
    ) -> pb.ListAgentsResponse:
        return self.agents.page(request.page_token, caller)

    async def drain(self, request: pb.DrainRequest, caller: Caller) -> pb.DrainResponse:
        with self._audited("drain", caller, agent_id=request.agent_id):
            await self.agents.drain(request.agent_id, request.undo, caller)
        return pb.DrainResponse()

    async def apply(self, request: pb.ApplyRequest, caller: Caller) -> pb.ApplyResponse:
        with self._audited("document", caller):
            changes = await self.library.apply(request.documents, request.dry_run, caller)
        return pb.ApplyResponse(changes=changes)

    async def delete_document(
        self, request: pb.DeleteDocumentRequest, caller: Caller
    ) -> pb.DeleteDocumentResponse:
        with self._audited("document", caller, rule=f"{request.kind}/{request.name}"):
            await self.library.delete(request.kind, request.name, caller)
        return pb.DeleteDocumentResponse()

    async def list_documents(
        self, request: pb.ListDocumentsRequest, caller: Caller
    ) -> pb.ListDocumentsResponse:
        return pb.ListDocumentsResponse(documents=self.library.visible(request.kind, caller))

    async def issue_token(
        self, request: pb.IssueTokenRequest, caller: Caller
    ) -> pb.IssueTokenResponse:
        with self._audited("token", caller, agent_id=request.subject):
            return await self.credentials.issue(request, caller)

    async def revoke_token(
        self, request: pb.RevokeTokenRequest, caller: Caller
    ) -> pb.RevokeTokenResponse:
        with self._audited("token", caller):
            await self.credentials.revoke(request, caller)
            await self.agents.deregister_revoked(request, caller)
        return pb.RevokeTokenResponse()

    async def watch(
        self, request: pb.WatchRequest, caller: Caller
    ) -> AsyncIterator[pb.WatchResponse]:
        self._require_service(caller, "watch the registry")
        async with aclosing(self.feed.watch(_topics(request.topics))) as messages:
            async for message in messages:
                yield message

    async def get_revision(
        self, request: pb.GetRevisionRequest, caller: Caller
    ) -> pb.GetRevisionResponse:
        self._require_service(caller, "read the registry's revision")
        return pb.GetRevisionResponse(revision=self.feed.revision_of(_topics(request.topics)))

    async def announce(
        self, request: pb.AnnounceRequest, caller: Caller
    ) -> AsyncIterator[pb.AnnounceResponse]:
        self._require_service(caller, "announce a replica")
        async with aclosing(self.replicas.listing(request.replica)) as listing:
            async for _ in listing:
                yield pb.AnnounceResponse()

    async def verify_token(
        self, request: pb.VerifyTokenRequest, caller: Caller
    ) -> pb.VerifyTokenResponse:
        self._require_service(caller, "verify tokens")
        holder = await self.authenticator.identify(request.token)
        return pb.VerifyTokenResponse(identity=holder.to_proto())

    async def put_anchor(
        self, request: pb.PutAnchorRequest, caller: Caller
    ) -> pb.PutAnchorResponse:
        self._require_service(caller, "move the audit anchor")
        anchor = request.anchor
        if not 0 < anchor.ByteSize() <= MAX_ANCHOR_BYTES:
            raise ReachError("INVALID_ARGUMENT", "the anchor is empty or too large")

        def decide(write: Write) -> None:
            old = self.catalog.anchor
            if old is None or (anchor != old and _progress(anchor) >= _progress(old)):
                write.values[keys.ANCHOR] = anchor.SerializeToString()

        await self.mirror.transact([keys.ANCHOR], decide)
        return pb.PutAnchorResponse()

    async def get_anchor(
        self, request: pb.GetAnchorRequest, caller: Caller
    ) -> pb.GetAnchorResponse:
        self._require_service(caller, "read the audit anchor")
        anchor = await self.mirror.transact([keys.ANCHOR], lambda _: self.catalog.anchor)
        return pb.GetAnchorResponse(anchor=anchor)

    def _require_service(self, caller: Caller, action: str) -> None:
        with self._audited("refusal", caller):
            caller.require_role(action, "service")

    @contextmanager
    def _audited(
        self, kind: str, caller: Caller, agent_id: str = "", rule: str = ""
    ) -> Iterator[None]:
        try:
            yield
        except ReachError as error:
            if not error.retryable and error.reason != "NOT_FOUND":
                record = Record(
                    kind=kind,
                    caller=caller.subject,
                    agent_id=agent_id[:MAX_KEY_CHARS],
                    rule=rule[:MAX_KEY_CHARS],
                )
                self.outbox.refusal(record, error)
            raise


def _topics(topics: Sequence[int]) -> Sequence[int]:
    if not topics:
        raise ReachError("INVALID_ARGUMENT", "name at least one topic")
    return topics


def _progress(anchor: pb.Anchor) -> tuple[int, int]:
    return anchor.sequence, anchor.pruned_sequence
