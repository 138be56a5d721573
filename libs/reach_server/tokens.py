"""The format of identity tokens, and the keys that sign them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from agentreach.v1 import registry_pb2
from agentreach.wire.channels import read_secret
from agentreach.wire.errors import ReachError
from reach_model.identity import Caller

ISSUER = "agent-reach"
AUDIENCE = "agent-reach"
ALGORITHM = "EdDSA"


class SigningKey:
    def __init__(self, private: Ed25519PrivateKey | None = None) -> None:
        self.private = private or Ed25519PrivateKey.generate()
        self._signer = jwt.Key.load(self.private, ALGORITHM)
        raw = self.private.public_key().public_bytes_raw()
        self.public = registry_pb2.PublicKey(
            key_id=hashlib.sha256(raw).hexdigest()[:16], ed25519=raw
        )

    @classmethod
    def load(cls, path: Path) -> SigningKey:
        try:
            private = serialization.load_pem_private_key(read_secret(path, "key file"), None)
        except ValueError, TypeError:
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise ReachError("INVALID_ARGUMENT", f"{path} is not an Ed25519 private key in PEM")
        return cls(private)

    def to_pem(self) -> bytes:
        return self.private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def sign(self, claims: dict[str, object]) -> str:
        return jwt.encode(claims, self._signer, headers={"kid": self.public.key_id})


def sign_identity(key: SigningKey, caller: Caller) -> str:
    return key.sign(
        {
            "iss": ISSUER,
            "aud": AUDIENCE,
            "sub": caller.subject,
            "kind": caller.kind,
            "roles": caller.roles,
            "provides": caller.provides,
            "jti": caller.token_id,
            # Fractions, so that a token issued just after a revocation is not covered by it.
            "iat": caller.issued_at_ms / 1000,
            "exp": caller.expires_at_ms / 1000,
        }
    )


def invalid_token(why: object) -> ReachError:
    return ReachError("UNAUTHENTICATED", f"the token is not valid: {why}")


def claimed_issuer(token: str) -> object:
    """Unverified; it only says who should verify the token."""
    try:
        return jwt.decode(token, options={"verify_signature": False}).get("iss")
    except jwt.PyJWTError:
        raise invalid_token("it is not a JWT") from None


def verify_identity(token: str, keys: Mapping[str, bytes]) -> Caller:
    """Checks all but the expiry, which the authenticator checks at every use."""
    try:
        key = keys.get(key_id := jwt.get_unverified_header(token).get("kid", ""))
        if key is None:
            raise invalid_token("this mesh did not sign it, or its key was retired")
        claims = jwt.decode(
            token,
            jwt.Key.load(Ed25519PublicKey.from_public_bytes(key), ALGORITHM),
            audience=AUDIENCE,
            issuer=ISSUER,
            options={"verify_iat": False, "verify_exp": False},
        )
    except jwt.PyJWTError as error:
        raise invalid_token(error) from None
    return Caller(
        subject=claims["sub"],
        kind=claims["kind"],
        roles=tuple(claims["roles"]),
        provides=tuple(claims["provides"]),
        token_id=claims["jti"],
        issued_at_ms=round(claims["iat"] * 1000),
        expires_at_ms=round(claims["exp"] * 1000),
        key_id=key_id,
    )
