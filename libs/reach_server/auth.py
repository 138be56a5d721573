"""Turns a bearer token into a Caller, and says when one stops being valid."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from agentreach.v1 import registry_pb2
from agentreach.wire.errors import ReachError
from agentreach.wire.ids import now_ms
from agentreach.wire.retry import is_outage
from reach_model.identity import Caller
from reach_server import tokens

CACHED_TOKENS = 20_000  # a signature check costs more than the rest of a call
TRUST_WAIT_S = 2.0


class Authenticator:
    """`verify_foreign` checks a token that an outside issuer signed."""

    def __init__(self, verify_foreign: Callable[[str], Awaitable[Caller]]) -> None:
        self._verify_foreign = verify_foreign
        self._keys: dict[str, bytes] = {}
        self._revoked_ids: set[str] = set()
        self._retired_keys: set[str] = set()
        self._revoked_subjects: dict[str, int] = {}
        self._verified: dict[str, Caller] = {}
        self._doubted: dict[str, Caller] = {}
        self._loaded = asyncio.Event()
        self.on_change: list[Callable[[], object]] = []

    def trust(self, entries: Iterable[registry_pb2.Entry]) -> None:
        """Replaces the keys and revocations. Call it when an `issuer` document changes too."""
        self._keys, self._revoked_ids, self._revoked_subjects = {}, set(), {}
        self._retired_keys = set()
        for entry in entries:
            if entry.HasField("signing_key"):
                self._keys[entry.signing_key.key_id] = entry.signing_key.ed25519
            elif entry.revocation.token_id:
                self._revoked_ids.add(entry.revocation.token_id)
            elif entry.revocation.key_id:
                self._retired_keys.add(entry.revocation.key_id)
            elif subject := entry.revocation.subject:
                self._revoked_subjects[subject] = entry.revocation.revoked_at_ms
        self._doubted, self._verified = self._verified, {}
        self._loaded.set()
        for listener in self.on_change:
            listener()

    async def identify(self, token: str) -> Caller:
        caller = self._verified.get(token)
        if caller is None:
            verified = self._verified
            caller = await self._verify(token)
            if len(verified) >= CACHED_TOKENS:
                del verified[next(iter(verified))]
            verified[token] = caller
        if caller.expires_at_ms <= now_ms():
            raise tokens.invalid_token("it has expired")
        if self.is_revoked(caller):
            raise tokens.invalid_token("it was revoked")
        return caller

    def is_revoked(self, caller: Caller) -> bool:
        return (
            caller.token_id in self._revoked_ids
            or caller.key_id in self._retired_keys
            or caller.issued_at_ms <= self._revoked_subjects.get(caller.subject, -1)
        )

    async def _verify(self, token: str) -> Caller:
        if not self._loaded.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._loaded.wait(), TRUST_WAIT_S)
        if not self._loaded.is_set():
            message = "this replica has not heard from the registry yet"
            raise ReachError("UNAVAILABLE", message, retryable=True)
        if tokens.claimed_issuer(token) == tokens.ISSUER:
            return tokens.verify_identity(token, self._keys)
        try:
            return await self._verify_foreign(token)
        except ReachError as error:
            # While the registry is away, calls that worked keep working.
            if is_outage(error) and token in self._doubted:
                return self._doubted[token]
            raise
