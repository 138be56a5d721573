"""AuditService's RPCs."""

from collections.abc import AsyncIterator

from prometheus_client import Counter

from agentreach.v1 import audit_pb2
from agentreach.wire.errors import ReachError
from reach_audit import queries
from reach_audit.redaction import redact
from reach_audit.store import ChainStore
from reach_audit.trail import Trail
from reach_model.identity import Caller

STORED = Counter("reach_audit_records", "Records that this replica has stored.")


class AuditApi:
    def __init__(self, store: ChainStore, trail: Trail) -> None:
        self._store = store
        self._trail = trail

    async def append(
        self, request: audit_pb2.AppendRequest, caller: Caller
    ) -> audit_pb2.AppendResponse:
        caller.require_role("append to the audit trail", "service")
        # A field from a newer release would be stored, but neither redacted nor hashed.
        request.DiscardUnknownFields()
        for batch in request.batches:
            if not batch.batch_id:
                raise ReachError("INVALID_ARGUMENT", "a batch needs a batch_id")
            for record in batch.records:
                redact(record)
        STORED.inc(await self._store.append(request.batches))
        return audit_pb2.AppendResponse()

    async def query(
        self, request: audit_pb2.QueryRequest, caller: Caller
    ) -> audit_pb2.QueryResponse:
        return await self._store.database.read(
            lambda connection: queries.find(connection, request, caller)
        )

    def export(
        self, request: audit_pb2.ExportRequest, caller: Caller
    ) -> AsyncIterator[audit_pb2.ExportResponse]:
        caller.require_role("export the audit trail", "admin", "auditor")
        return self._trail.export()

    async def verify(
        self, request: audit_pb2.VerifyRequest, caller: Caller
    ) -> audit_pb2.VerifyResponse:
        caller.require_role("verify the audit trail", "admin", "auditor")
        return await self._trail.verify()
