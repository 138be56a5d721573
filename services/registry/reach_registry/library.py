"""The operator's documents. They are stored in a few shards, so one commit can change them all."""

import asyncio
from collections.abc import Mapping, Sequence

from agentreach.v1.audit_pb2 import Record
from agentreach.v1.common_pb2 import Agent, Document
from agentreach.v1.registry_pb2 import DocumentChange, ListDocumentsResponse
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from agentreach.wire.limits import MIB
from reach_model import documents
from reach_model.identity import Caller
from reach_registry import keys
from reach_registry.catalog import Catalog, DocumentId
from reach_registry.chains import with_compiled_chains
from reach_registry.grants import operates
from reach_registry.mirror import Mirror
from reach_registry.outbox import Outbox
from reach_registry.store import Write

# All of them must fit in one ListDocuments reply, and twice in the reply to an Apply.
MAX_DOCUMENTS = 50_000
MAX_TOTAL_BYTES = 16 * MIB
CHECKS_PER_TURN = 50


class Library:
    def __init__(self, mirror: Mirror, catalog: Catalog, outbox: Outbox) -> None:
        self._mirror = mirror
        self._catalog = catalog
        self._outbox = outbox

    async def apply(
        self, submitted: Sequence[Document], dry_run: bool, caller: Caller
    ) -> list[DocumentChange]:
        _require_operator(caller, "apply documents")
        _check_total("the request has", submitted)
        wanted: dict[DocumentId, Document] = {}
        for number, raw in enumerate(submitted, 1):
            document = documents.canonical(raw)
            if wanted.setdefault((document.kind, document.name), document) is not document:
                message = f"the {document.kind} {document.name!r} is in the request twice"
                raise ReachError("INVALID_DOCUMENT", message)
            if not operates(caller, document):
                raise _not_yours(caller, document.kind, document.name)
            if number % CHECKS_PER_TURN == 0:
                await asyncio.sleep(0)  # Heartbeats must get through.

        def decide(write: Write) -> list[DocumentChange]:
            changes, changed = [], {}
            for (kind, name), after in with_compiled_chains(wanted, self._catalog).items():
                before = self._stored(kind, name)
                if before != after:
                    if before and not operates(caller, before):
                        raise _not_yours(caller, kind, name)
                    changed[kind, name] = after
                changes.append(
                    DocumentChange(
                        kind=kind,
                        name=name,
                        before_json=before.body_json if before else "",
                        after_json=after.body_json,
                    )
                )
            result = {(doc.kind, doc.name): doc for doc in self._catalog.documents()} | changed
            _check_total("the mesh would have", list(result.values()))
            if changed and not dry_run:
                self._store(write, changed)
                records = (_record("applied", caller, document) for document in changed.values())
                self._outbox.record_or_refuse(write, *records)
            return changes

        return await self._mirror.transact([keys.DOCUMENTS_FENCE], decide)

    async def delete(self, kind: str, name: str, caller: Caller) -> None:
        """Deleting a `skill` also forgets what providers that are now offline said about it."""
        _require_operator(caller, "delete documents")
        _check_kind(kind)

        def decide(write: Write) -> None:
            document = self._stored(kind, name)
            offers = self._catalog.offers.get(name, {}) if kind == "skill" else {}
            online = any(key in self._catalog.agents for key in offers)
            known = bool(offers) and self._catalog.known_skill(name) is not None
            if not (operates(caller, document) if document else known and caller.owns(name)):
                if document or (kind == "skill" and not caller.owns(name)):
                    raise _not_yours(caller, kind, name)
                raise ReachError("NOT_FOUND", f"there is no {kind} {name!r}")
            if document is None and online:
                message = f"the skill {name!r} has no document, and a provider of it is online"
                raise ReachError("NOT_FOUND", message)
            self._store(write, {(kind, name): None})
            if known:
                when = Agent(registered_at_ms=now_ms())
                write.values[keys.FORGOTTEN + name] = when.SerializeToString()
            record = _record("deleted", caller, document or Document(kind=kind, name=name))
            self._outbox.record_or_refuse(write, record)

        await self._mirror.transact([keys.DOCUMENTS_FENCE], decide)

    def visible(self, kind: str, caller: Caller) -> list[Document]:
        if kind:
            _check_kind(kind)
        sees_all = caller.has_role("auditor")
        found = (
            document
            for document in self._catalog.documents()
            if kind in ("", document.kind) and (sees_all or operates(caller, document))
        )
        return sorted(found, key=lambda document: (document.kind, document.name))

    def _stored(self, kind: str, name: str) -> Document | None:
        return self._catalog.shards.get(keys.document_shard(kind, name), {}).get((kind, name))

    def _store(self, write: Write, changed: Mapping[DocumentId, Document | None]) -> None:
        shards: dict[str, dict[DocumentId, Document | None]] = {}
        for document_id, document in changed.items():
            key = keys.document_shard(*document_id)
            if key not in shards:
                shards[key] = dict(self._catalog.shards.get(key, {}))
            shards[key][document_id] = document
        for key, shard in shards.items():
            kept = ListDocumentsResponse(documents=filter(None, shard.values()))
            write.values[key] = kept.SerializeToString()
        write.values[keys.DOCUMENTS_FENCE] = new_id().encode()


def _require_operator(caller: Caller, action: str) -> None:
    if not caller.owned:
        caller.require_role(action, "admin", "owner:PATTERN")


def _not_yours(caller: Caller, kind: str, name: str) -> ReachError:
    owned = ", ".join(caller.owned)
    message = f"the {kind} {name!r} reaches beyond what {caller.subject!r} owns ({owned})"
    return ReachError("PERMISSION_DENIED", message)


def _check_kind(kind: str) -> None:
    if kind not in documents.KINDS:
        message = f"{kind!r} is not a kind of document; use {', '.join(documents.KINDS)}"
        raise ReachError("INVALID_ARGUMENT", message)


def _check_total(whose: str, all_of_them: Sequence[Document]) -> None:
    count, size = len(all_of_them), sum(document.ByteSize() for document in all_of_them)
    if count > MAX_DOCUMENTS or size > MAX_TOTAL_BYTES:
        message = (
            f"{whose} {count:,} documents of {size:,} bytes; "
            f"the limits are {MAX_DOCUMENTS:,} and {MAX_TOTAL_BYTES:,}"
        )
        raise ReachError("TOO_LARGE", message)


def _record(outcome: str, caller: Caller, document: Document) -> Record:
    return Record(
        kind="document",
        outcome=outcome,
        caller=caller.subject,
        rule=f"{document.kind}/{document.name}",
        input_json=document.body_json,
    )
