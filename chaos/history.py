"""What a run records: what callers saw, what handlers did, and what the mesh kept."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

FINAL_STATES = ("succeeded", "failed", "cancelled")


class Outcome(Struct, frozen=True, gc=False):
    state: str
    output: Any = None
    reason: str = ""
    unknown: bool = False


class Event(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    kind: str
    value: str  # the state, the attempt's number, or the text


class Operation(Struct, tag=True, gc=False):
    """One thing that a caller did. Its id is in the payload of every task that it causes."""

    id: str
    kind: str
    # Whether the mesh accepted it. After "unknown" a task may or may not exist.
    result: Literal["ok", "failed", "unknown"] = "unknown"
    error: str = ""
    task_ids: list[str] = []  # one for each acknowledgement
    outcomes: list[Outcome] = []  # one for each time that it was seen to have ended
    events: list[Event] | None = None  # if it was watched
    after_faults: bool = False
    took_s: float = 0

    @property
    def served(self) -> bool:
        """It ended in a way that needs no fault to explain it."""
        endings = {"cancel": "CANCELLED", "timeout": "TIMEOUT", "failure": "DECLINED"}
        own_doing = endings.get(self.kind.removeprefix("chain_"))
        return bool(self.outcomes) and self.outcomes[0].reason in ("", own_doing)


class Run(Struct, tag=True, frozen=True, gc=False):
    """A handler really started."""

    operation: str
    skill: str
    task_id: str
    attempt: int


class Span(Struct, tag=True, frozen=True, gc=False):
    """When a handler was at work, on the machine's monotonic clock."""

    task_id: str
    attempt: int
    start: float
    end: float


class StoredTask(Struct, gc=False):
    id: str
    operation: str
    skill: str
    attempt: int
    outcome: Outcome
    events: list[Event]


class AuditRecord(Struct, frozen=True, gc=False):
    kind: str
    task_id: str
    attempt: int
    outcome: Outcome


class Fault(Struct, frozen=True):
    kind: str
    target: str
    at_s: float
    took_s: float


class History(Struct):
    operations: list[Operation] = []
    runs: list[Run] = []
    spans: list[Span] = []
    faults: list[Fault] = []
    # The rest is read once the faults have stopped and the mesh has had time to settle.
    tasks: list[StoredTask] = []
    audit: list[AuditRecord] = []
    chain_problem: str = ""
    held_slots: list[str] = []
    crashes: list[str] = []  # exits and logged errors that no fault accounts for


Note = Operation | Run | Span


class Notebook:
    """Each note is one unbuffered write, so it outlives a SIGKILL that follows it."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def write(self, note: Note) -> None:
        # The line break comes first, so that a note cut short by a kill spoils no other.
        os.write(self._file, b"\n" + msgspec.json.encode(note))


def read_notes(directory: Path) -> History:
    decode, history = msgspec.json.Decoder(Note).decode, History()
    for path in sorted(directory.glob("*.notes")):
        for line in path.read_bytes().splitlines():
            if not line.endswith(b"}"):
                continue
            match note := decode(line):
                case Operation():
                    history.operations.append(note)
                case Run():
                    history.runs.append(note)
                case Span():
                    history.spans.append(note)
    return history
