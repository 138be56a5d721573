"""Makes a mesh's keys, and the tokens that it needs before its registry can issue any."""

import os
from collections.abc import Sequence
from pathlib import Path

from agentreach.wire.ids import new_id, now_ms
from reach_model.identity import Caller
from reach_server.tokens import SigningKey, sign_identity

TOKEN_LIFETIME_S = 365 * 24 * 3600


def write_private(path: Path, content: bytes) -> None:
    """Replaces the file at once, with one that only its owner can read."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def ensure_key(directory: Path, name: str) -> Path:
    """Never replaces a key, since that would void all that it has signed."""
    path = directory / f"{name}.key"
    if not path.exists():
        write_private(path, SigningKey().to_pem())
    return path


def mint(
    key: SigningKey,
    subject: str,
    kind: str,
    roles: Sequence[str],
    provides: Sequence[str],
    lifetime_s: float,
) -> str:
    now = now_ms()
    expiry = now + int(lifetime_s * 1000)
    caller = Caller(subject, kind, tuple(roles), tuple(provides), new_id(), now, expiry)
    return sign_identity(key, caller)


def service_token(key: SigningKey, service: str, lifetime_s: float = TOKEN_LIFETIME_S) -> str:
    return mint(key, f"reach-{service}", "tool", ["service"], (), lifetime_s)
