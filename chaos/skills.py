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
    raises: str = ""  # the reason that it always fails with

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
    "hold": Skill("write", idempotent=True),
    "seat": Skill("write"),
    "room": Skill("write"),
    "release": Skill("write", idempotent=True),
    "unseat": Skill("write"),
    "vacate": Skill("write", idempotent=True),
    "decline": Skill("read_only", raises="DECLINED"),
}

UNDONE_BY = {"hold": "release", "seat": "unseat", "room": "vacate"}
# Each step with those that it waits for. The last one may end while `room` is still writing.
_BOOKING: dict[str, list[str]] = {"hold": [], "seat": ["hold"], "room": ["hold"]}
CHAINS = {"trip": _BOOKING | {"look": ["seat"]}, "doomed_trip": _BOOKING | {"decline": ["seat"]}}
# The mesh's own tasks. In a history their `operation` is the id of the task that they are about.
ROLLBACK = "reach.rollback"
CONFIRMATION = "reach.confirm_stopped"


def chain_document(name: str) -> dict[str, Any]:
    inputs = {field: f"input.{field}" for field in ("operation", "work_s")}
    steps = [
        {"skill": step, "after": needs, "inputs": inputs}
        | ({"compensate": UNDONE_BY[step]} if step in UNDONE_BY else {})
        for step, needs in CHAINS[name].items()
    ]
    return {"chain": {"name": name, "allowed_callers": ["*"], "steps": steps}}


def is_timed(skill: str) -> bool:
    """Whether a check needs to know when its handler was at work."""
    return bool(SKILLS[skill].limit) or skill in UNDONE_BY or skill in UNDONE_BY.values()


def output(operation: str, attempt: int) -> dict[str, Any]:
    """Names its attempt, so that the result of a replaced one cannot pass for the right one."""
    return {"operation": operation, "attempt": attempt}


def chunk(attempt: int, index: int) -> str:
    return f"{attempt}.{index}"
