"""Keeps the chain's signed head in the registry, where a change to the database cannot reach."""

from typing import Protocol

from prometheus_client import Gauge

from agentreach.v1.registry_pb2 import Anchor, GetAnchorRequest, PutAnchorRequest
from agentreach.wire.ids import now_ms
from agentreach.wire.status import reach_errors
from reach_audit.store import PAGE_ROWS, ChainStore
from reach_model.audit_chain import BrokenChain, Link, check_signature, signed_part
from reach_server import health, logs
from reach_server.tokens import SigningKey
from reach_server.view import RegistryView

REGISTRY_TIMEOUT_S = 10.0

ANCHORED = Gauge("reach_audit_anchored_sequence", "The last record that the anchor covers.")
STALLED = Gauge("reach_audit_chain_broken", "1 while a break in the chain stops its anchoring.")


class AnchorShelf(Protocol):
    async def get(self) -> Anchor | None: ...
    async def put(self, anchor: Anchor) -> None: ...


class RegistryShelf:
    def __init__(self, view: RegistryView) -> None:
        self._view = view

    async def get(self) -> Anchor | None:
        with reach_errors("the registry"):
            response = await self._view.registry.GetAnchor(
                GetAnchorRequest(), metadata=self._view.metadata, timeout=REGISTRY_TIMEOUT_S
            )
        return response.anchor if response.HasField("anchor") else None

    async def put(self, anchor: Anchor) -> None:
        with reach_errors("the registry"):
            await self._view.registry.PutAnchor(
                PutAnchorRequest(anchor=anchor),
                metadata=self._view.metadata,
                timeout=REGISTRY_TIMEOUT_S,
            )


class Anchors:
    def __init__(self, store: ChainStore, key: SigningKey, shelf: AnchorShelf) -> None:
        self._store = store
        self._shelf = shelf
        self._problem = ""
        health.watch("chain", lambda: self._problem and f"the chain is broken: {self._problem}")
        self.key = key

    async def advance(self) -> Anchor:
        """Moves the anchor as far as the seals lead from it, and returns it.

        So every anchor descends from the one before, whatever was done to the database between
        them. An anchor that another key signed is returned as it is.
        """
        stored = await self._shelf.get()
        try:
            if stored is not None:
                check_signature(stored, self.key.public)
        except BrokenChain as broken:
            self._report(broken.problem)
            assert stored is not None
            return stored
        floor = await self._store.floor()
        # The floor is further on if the registry's data was lost or restored from a backup.
        head = await self._follow(max(_head_of(stored), floor))
        ANCHORED.set(head.sequence)
        if stored and (_head_of(stored), stored.pruned_sequence) == (head, floor.sequence):
            return stored
        anchor = Anchor(
            sequence=head.sequence,
            hash=head.hash,
            anchored_at_ms=now_ms(),
            pruned_sequence=floor.sequence,
            pruned_hash=floor.hash,
            key_id=self.key.public.key_id,
        )
        anchor.signature = self.key.private.sign(signed_part(anchor))
        await self._shelf.put(anchor)
        return anchor

    async def _follow(self, link: Link) -> Link:
        try:
            while True:
                batches = await self._store.batches_after(link.sequence)
                for batch in batches:
                    link = self._store.seals.follow(link, batch)
                if len(batches) < PAGE_ROWS:
                    break
            if (await self._store.head()).sequence < link.sequence:
                raise BrokenChain(link.sequence, "the chain ends before its anchor")
        except BrokenChain as broken:
            self._report(broken.problem)
        else:
            self._report("")
        return link

    def _report(self, problem: str) -> None:
        if problem and problem != self._problem:
            logs.warning("chain_broken", problem=problem)
        self._problem = problem
        STALLED.set(bool(problem))


def _head_of(anchor: Anchor | None) -> Link:
    return Link(anchor.sequence, anchor.hash) if anchor else Link()
