"""Issues and revokes tokens, and publishes and retires the keys that sign them."""

from copy import replace

from agentreach.v1.audit_pb2 import Record
from agentreach.v1.registry_pb2 import (
    IssueTokenRequest,
    IssueTokenResponse,
    Revocation,
    RevokeTokenRequest,
)
from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import new_id, now_ms
from reach_model import skills
from reach_model.identity import Caller
from reach_registry import grants, keys
from reach_registry.admission import check_id
from reach_registry.catalog import Catalog
from reach_registry.mirror import Mirror
from reach_registry.outbox import Outbox
from reach_registry.store import Write
from reach_server.tokens import SigningKey, sign_identity

OWN_SUBJECT = "reach-registry"
OWN_TOKEN_LIFETIME_MS = 3600 * 1000


class Credentials:
    def __init__(self, mirror: Mirror, catalog: Catalog, outbox: Outbox, key: SigningKey) -> None:
        self._mirror = mirror
        self._catalog = catalog
        self._outbox = outbox
        self._key = key
        self._key_id = key.public.key_id
        self._own_token = ""
        self._own_token_at_ms = 0

    @property
    def published(self) -> bool:
        return self._mirror.revision_of(keys.SIGNING_KEYS + self._key_id) > 0

    async def publish_key(self) -> None:
        key = keys.SIGNING_KEYS + self._key_id

        def decide(write: Write) -> None:
            if self._key_id in self._catalog.retired_keys:
                message = (
                    f"the key {self._key_id} in REACH_SIGNING_KEY_FILE was retired; use a new one"
                )
                raise ReachError("INVALID_ARGUMENT", message)
            if not self.published:
                write.values[key] = self._key.public.SerializeToString()
                self._outbox.record(write, _record("key_added", OWN_SUBJECT, key_id=self._key_id))

        await self._mirror.transact([key], decide, [keys.RETIRED_KEYS + self._key_id])

    def own_token(self) -> str:
        now = self._first_unrevoked_ms(OWN_SUBJECT)
        if now - self._own_token_at_ms > OWN_TOKEN_LIFETIME_MS / 60:
            expiry = now + OWN_TOKEN_LIFETIME_MS
            identity = Caller(OWN_SUBJECT, "tool", ("service",), (), new_id(), now, expiry)
            self._own_token, self._own_token_at_ms = sign_identity(self._key, identity), now
        return self._own_token

    async def issue(self, request: IssueTokenRequest, caller: Caller) -> IssueTokenResponse:
        wanted, lifetime_ms = grants.requested(request, caller)
        key = keys.SUBJECTS + wanted.subject

        def decide(write: Write) -> Caller:
            held = self._catalog.subjects.get(key)
            if not caller.has_role("admin"):
                grants.check_claim(wanted.subject, held, caller, self._catalog)
            now = self._first_unrevoked_ms(wanted.subject)
            token_id = grants.token_id(new_id(), now + lifetime_ms)
            issued = replace(
                wanted, token_id=token_id, issued_at_ms=now, expires_at_ms=now + lifetime_ms
            )
            write.values[key] = grants.holdings(held, issued, caller).SerializeToString()
            record = _record(
                "issued",
                caller.subject,
                issued.subject,
                id=token_id,
                kind=issued.kind,
                roles=issued.roles,
                provides=issued.provides,
                expires_at_ms=issued.expires_at_ms,
            )
            self._outbox.record_or_refuse(write, record)
            return issued

        issued = await self._mirror.transact([key], decide, [_revocation_key("", wanted.subject)])
        return IssueTokenResponse(
            token=sign_identity(self._key, issued), identity=issued.to_proto()
        )

    async def revoke(self, request: RevokeTokenRequest, caller: Caller) -> None:
        if not request.token_id or request.token_id != caller.token_id:
            caller.require_role("revoke another's token", "admin")
        match request.WhichOneof("target"):
            case "key_id":
                return await self._retire(request.key_id, caller)
            case "token_id":
                check_id("token_id", request.token_id)
            case "subject":
                skills.check_name("subject", request.subject)
            case _:
                raise ReachError("INVALID_ARGUMENT", "name a token_id, a subject or a key_id")
        key = _revocation_key(request.token_id, request.subject)
        holdings_key = keys.SUBJECTS + request.subject

        def decide(write: Write) -> None:
            # The replica that signed the newest token may have a clock that is ahead of ours.
            held = self._catalog.subjects.get(holdings_key)
            revocation = Revocation(
                token_id=request.token_id,
                subject=request.subject,
                revoked_at_ms=max(
                    self._first_unrevoked_ms(request.subject), held.issued_at_ms if held else 0
                ),
            )
            write.values[key] = revocation.SerializeToString()
            record = _record("revoked", caller.subject, request.subject, id=request.token_id)
            self._outbox.record(write, record)

        return await self._mirror.transact([key, holdings_key], decide)

    async def _retire(self, key_id: str, caller: Caller) -> None:
        check_id("key_id", key_id)
        key = keys.SIGNING_KEYS + key_id

        def decide(write: Write) -> None:
            if key_id == self._key_id:
                message = f"this registry signs with the key {key_id}; give it a new key first"
                raise ReachError("INVALID_ARGUMENT", message)
            if key_id in self._catalog.retired_keys:
                return
            if not self._mirror.revision_of(key):
                raise ReachError("NOT_FOUND", f"there is no signing key {key_id}")
            write.values.update({key: None, keys.RETIRED_KEYS + key_id: b""})
            self._outbox.record(write, _record("key_retired", caller.subject, key_id=key_id))

        await self._mirror.transact([key], decide)

    def _first_unrevoked_ms(self, subject: str) -> int:
        revocation = self._catalog.revocations.get(_revocation_key("", subject))
        return max(now_ms(), revocation.revoked_at_ms + 1 if revocation else 0)


def _revocation_key(token_id: str, subject: str) -> str:
    return keys.REVOKED + (f"token/{token_id}" if token_id else f"subject/{subject}")


def _record(outcome: str, caller: str, subject: str = "", **facts: object) -> Record:
    return Record(
        kind="token",
        outcome=outcome,
        caller=caller,
        agent_id=subject,
        input_json=jsontext.dumps(facts),
    )
