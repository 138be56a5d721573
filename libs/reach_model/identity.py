"""Who is calling, and what their roles let them do."""

from functools import cached_property
from typing import Self

from msgspec import Struct

from agentreach.v1 import common_pb2
from agentreach.wire.errors import ReachError
from reach_model.patterns import matches_any

KINDS = ("human", "agent", "tool")
ROLES = ("admin", "approver", "auditor", "orchestrator", "service")
OWNER_PREFIX = "owner:"


class Caller(Struct, frozen=True, array_like=True, dict=True):
    """It is stored with each task, so a field may only be added last and with a default."""

    subject: str
    kind: str = "agent"
    roles: tuple[str, ...] = ()
    provides: tuple[str, ...] = ()
    token_id: str = ""
    issued_at_ms: int = 0
    expires_at_ms: int = 0
    key_id: str = ""  # of the mesh's key that signed the token

    @cached_property
    def owned(self) -> tuple[str, ...]:
        """Patterns of the skills that this caller operates: exact names or `prefix*`."""
        if "admin" in self.roles:
            return ("*",)
        return tuple(
            role.removeprefix(OWNER_PREFIX) for role in self.roles if role.startswith(OWNER_PREFIX)
        )

    def owns(self, skill_or_pattern: str) -> bool:
        return matches_any(self.owned, skill_or_pattern)

    def has_role(self, *roles: str) -> bool:
        return any(role in self.roles for role in roles)

    def require_role(self, action: str, *roles: str) -> None:
        if not self.has_role(*roles):
            needed = " or ".join(roles)
            message = f"{self.subject!r} may not {action}; that needs the role {needed}"
            raise ReachError("PERMISSION_DENIED", message)

    def may_see_call(self, caller: str, skill: str) -> bool:
        """Whether a task, its events and its audit records are visible."""
        return caller == self.subject or "auditor" in self.roles or self.owns(skill)

    def to_proto(self) -> common_pb2.Identity:
        return common_pb2.Identity(
            subject=self.subject,
            kind=self.kind,
            roles=self.roles,
            provides=self.provides,
            token_id=self.token_id,
            issued_at_ms=self.issued_at_ms,
            expires_at_ms=self.expires_at_ms,
        )

    @classmethod
    def from_proto(cls, identity: common_pb2.Identity) -> Self:
        return cls(
            subject=identity.subject,
            kind=identity.kind,
            roles=tuple(identity.roles),
            provides=tuple(identity.provides),
            token_id=identity.token_id,
            issued_at_ms=identity.issued_at_ms,
            expires_at_ms=identity.expires_at_ms,
        )
