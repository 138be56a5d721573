"""Verifies tokens from the outside issuers that `issuer` documents name."""

import asyncio
import math
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jwt

from agentreach.wire import jsontext
from agentreach.wire.channels import read_token
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import MIB
from reach_model import skills
from reach_model.documents import IdentityMapping, Issuer
from reach_model.identity import Caller
from reach_model.patterns import matches
from reach_registry import grants, keys
from reach_server import logs
from reach_server.tokens import claimed_issuer, invalid_token

KEYS_FRESH_S = 300.0
# Anyone can send a token with an unknown key id, so this bounds what the issuer is asked.
REFETCH_S = 5.0
FETCH_TIMEOUT_S = 5.0
MAX_JWKS_BYTES = 1 * MIB
CLOCK_LEEWAY_S = 60
# The only host that is sent REACH_JWKS_TOKEN_FILE.
KUBERNETES_HOST = "kubernetes.default.svc"


@dataclass
class _KeySet:
    keys: list[dict[str, Any]] | None = None
    fetched_at: float = -math.inf
    tried_at: float = -math.inf
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def find(self, key_id: object) -> list[dict[str, Any]]:
        return [key for key in self.keys or () if key_id in (None, key.get("kid"))]


class Issuers:
    def __init__(
        self, issuers: Mapping[str, Issuer], ca_file: Path | None, token_file: Path | None
    ) -> None:
        self._issuers = issuers
        self._ca_file = ca_file
        self._token_file = token_file
        self._key_sets: dict[str, _KeySet] = {}

    async def verify(self, token: str) -> Caller:
        claimed = claimed_issuer(token)
        refusal = invalid_token("no `issuer` document trusts its issuer")
        for _, issuer in sorted(self._issuers.items()):
            if issuer.issuer == claimed:
                try:
                    return identify(issuer, await self._claims(issuer, token), token)
                except jwt.PyJWTError as error:
                    refusal = invalid_token(error)
        raise refusal

    async def _claims(self, issuer: Issuer, token: str) -> dict[str, Any]:
        header = jwt.get_unverified_header(token)
        algorithm = header.get("alg")
        if algorithm not in issuer.algorithms:
            raise jwt.InvalidTokenError("its algorithm is not one that its issuer is pinned to")
        for key in await self._keys(issuer, header.get("kid")):
            if key.get("use", "sig") == "sig" and key.get("alg", algorithm) == algorithm:
                try:
                    return jwt.decode(
                        token,
                        jwt.PyJWK(key, algorithm),
                        issuer.algorithms,
                        {"require": ["exp", "iat"]},
                        audience=issuer.audience,
                        issuer=issuer.issuer,
                        leeway=CLOCK_LEEWAY_S,
                    )
                except jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError, ValueError:
                    continue
        raise jwt.InvalidTokenError("none of its issuer's keys signed it")

    async def _keys(self, issuer: Issuer, key_id: object) -> list[dict[str, Any]]:
        """The last keys stay in use while the issuer is away."""
        known = self._key_sets.setdefault(issuer.jwks_url, _KeySet())
        if known.lock.locked() and known.find(key_id):
            return known.find(key_id)
        async with known.lock:
            now = time.monotonic()
            wanted = not known.find(key_id) or now - known.fetched_at > KEYS_FRESH_S
            if wanted and now - known.tried_at > REFETCH_S:
                try:
                    known.keys, known.fetched_at = await self._fetch(issuer.jwks_url), now
                except ReachError as error:
                    logs.warning("jwks_failed", issuer=issuer.name, message=error.message)
                finally:
                    known.tried_at = time.monotonic()
        if known.keys is None:
            message = "cannot fetch the keys of the token's issuer; the registry's log says why"
            raise ReachError("UNAVAILABLE", message, retryable=True)
        return known.find(key_id)

    async def _fetch(self, url: str) -> list[dict[str, Any]]:
        import aiohttp  # Slow to import, and most meshes have no issuer.

        headers = {}
        if self._token_file and urlsplit(url).hostname == KUBERNETES_HOST:
            headers["Authorization"] = f"Bearer {read_token(self._token_file)}"
        body = b""
        try:
            tls = ssl.create_default_context()
            if self._ca_file:
                tls.load_verify_locations(self._ca_file)
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_TIMEOUT_S)) as session,
                session.get(url, headers=headers, ssl=tls, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise ValueError(f"HTTP status {response.status}")
                async for chunk in response.content.iter_any():
                    if len(body := body + chunk) > MAX_JWKS_BYTES:
                        raise ValueError(f"over {MAX_JWKS_BYTES:,} bytes")
            return [dict(key) for key in jsontext.loads(body.decode(), "key set")["keys"]]
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            raise ReachError("UNAVAILABLE", f"{url}: {error!r}") from None


def identify(issuer: Issuer, claims: Mapping[str, Any], token: str) -> Caller:
    """Only the operator's mapping gives roles, or a subject without the issuer's name in front."""
    outside = claims.get(issuer.subject_claim)
    if not isinstance(outside, str) or skills.name_problem(outside):
        raise jwt.InvalidTokenError(f"its claim {issuer.subject_claim!r} is not a usable name")
    if issuer.subject_claim == "email" and claims.get("email_verified") not in (True, "true"):
        raise jwt.InvalidTokenError("its issuer has not verified the e-mail address")
    mapping = next((each for each in issuer.identities if _applies(each, outside, claims)), None)
    if mapping is None:
        raise jwt.InvalidTokenError(f"the issuer {issuer.name!r} has no identity for {outside!r}")
    issued_at_ms = max(int(claims["iat"]), 0) * 1000
    expires_at_ms = min(int(claims["exp"]) * 1000, issued_at_ms + grants.MAX_LIFETIME_MS)
    return Caller(
        subject=mapping.subject or f"{issuer.name}:{outside}",
        kind=mapping.kind,
        roles=mapping.roles,
        provides=mapping.provides,
        # Not the signature: its holder can write that in other ways that also verify.
        token_id=grants.token_id(keys.digest(token.rpartition(".")[0]), expires_at_ms),
        issued_at_ms=issued_at_ms,
        expires_at_ms=expires_at_ms,
    )


def _applies(mapping: IdentityMapping, outside: str, claims: Mapping[str, Any]) -> bool:
    def holds(name: str, wanted: object) -> bool:
        values = claims[name] if isinstance(claims.get(name), list) else [claims.get(name)]
        return any(type(value) is type(wanted) and value == wanted for value in values)

    return matches(mapping.match, outside) and all(
        holds(name, wanted) for name, wanted in mapping.claims.items()
    )
