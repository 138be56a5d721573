"""The skills of a run, and what the checker may expect of each."""

from dataclasses import dataclass
from typing import Any

STREAM_CHUNKS = 12


@dataclass(frozen=True)
class Skill:
    scope: str
    idempotent: bool = False
    limit: int = 0  # how many may run at once in the whole mesh; 0: any number
    chunks: int = 0
    calls: str = ""  # a skill that its handler calls
    at_endpoint: bool = False

    @property
    def repeatable(self) -> bool:
        return self.scope == "read_only" or self.idempotent

    @property
    def manifest(self) -> dict[str, Any]:
        fields = {"scope": self.scope, "idempotent": self.idempotent, "allowed_callers": ["*"]}
        return {**fields, "allow_parallel": False} if self.limit == 1 else fields


SKILLS = {
    "look": Skill("read_only"),
    "store": Skill("write", idempotent=True),
    "charge": Skill("write"),
    "recite": Skill("read_only", chunks=STREAM_CHUNKS),
    "dictate": Skill("write", chunks=STREAM_CHUNKS),
    "delegate": Skill("write", idempotent=True, calls="charge"),
    "migrate": Skill("write", limit=1),
    "mail": Skill("write", limit=3, at_endpoint=True),
}


def output(operation: str, attempt: int) -> dict[str, Any]:
    """Names its attempt, so that the result of a replaced one cannot pass for the right one."""
    return {"operation": operation, "attempt": attempt}


def chunk(attempt: int, index: int) -> str:
    return f"{attempt}.{index}"
