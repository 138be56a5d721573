"""A task and its events, as they are held and stored.

These are stored as MessagePack arrays, so a field may only be added last and with a default.
"""

from typing import Self

from msgspec import Struct

from agentreach.v1 import executor_pb2
from agentreach.wire.errors import ReachError
from reach_executor.core.chain_state import Effect, Ending, Part
from reach_model.identity import Caller
from reach_model.plan import Handling

PENDING = executor_pb2.TASK_STATE_PENDING
RUNNING = executor_pb2.TASK_STATE_RUNNING
WAITING_APPROVAL = executor_pb2.TASK_STATE_WAITING_APPROVAL
WAITING_INPUT = executor_pb2.TASK_STATE_WAITING_INPUT
SUCCEEDED = executor_pb2.TASK_STATE_SUCCEEDED
FAILED = executor_pb2.TASK_STATE_FAILED
CANCELLED = executor_pb2.TASK_STATE_CANCELLED
STATE_NAMES: dict[int, str] = {
    number: name.removeprefix("TASK_STATE_").lower()
    for name, number in executor_pb2.TaskState.items()
}

# An agent process: its agent_id and instance_id. Instance ids alone are the agents' own choice.
WorkerId = tuple[str, str]

_PLAIN = Handling()


class Failure(Struct, frozen=True, array_like=True, gc=False):
    reason: str
    message: str
    details: dict[str, str] | None = None
    retryable: bool = False
    retry_after_ms: int = 0

    @classmethod
    def of(cls, error: ReachError) -> Self:
        return cls(
            error.reason, error.message, error.details, error.retryable, error.retry_after_ms
        )


class Origin(Struct, frozen=True, array_like=True, gc=False):
    """Where a nested call comes from."""

    parent_id: str
    root_id: str
    depth: int
    caller: Caller  # of the root task


class Request(Struct, frozen=True, array_like=True, gc=False):
    """What was asked for. It never changes."""

    requested: str
    caller: Caller
    context_json: str
    version: str
    reason: str
    read_only: bool
    key: bytes | None
    trace_id: str
    parent_span_id: str
    created_at_us: int
    origin: Origin | None = None
    # Waits for a provider until its deadline, not only for the usual grace.
    patient: bool = False
    session_id: str = ""
    sampled: bool = True  # the W3C flag: whether its spans are exported


class Turn(Struct, frozen=True, array_like=True, gc=False):
    task_id: str
    payload_json: str
    output_json: str


class File(Struct, frozen=True, array_like=True, gc=False):
    name: str
    size: int
    sha256: str
    id: str


class Question(Struct, frozen=True, array_like=True, gc=False):
    text: str
    schema_json: str


class Attempt(Struct, frozen=True, array_like=True, gc=False):
    """One try on one agent process, under the terms that held when it was made."""

    number: int
    worker: WorkerId
    endpoint: str
    max_concurrency: int
    lease_ms: int
    version: str
    secret: str  # proves the attempt in nested calls
    read_only: bool
    repeatable: bool
    exclusive: bool
    output_schema_json: str
    started_at_ms: int
    deadline_ms: int  # 0: none
    read_timeout_ms: int
    heard_at_ms: int
    reported: int = 0  # the last report applied
    lost_until_ms: int = 0  # while its agent is missing: when to give up
    answered: bool = False
    handling: Handling | None = None
    paused_ms: int = 0  # spent waiting for people


class Stretch(Struct, frozen=True, array_like=True, gc=False):
    """An attempt, or without a number a wait for a person."""

    started_at_us: int
    ended_at_us: int
    outcome: str
    reason: str = ""
    attempt: int = 0
    agent_id: str = ""


class Wait(Struct, frozen=True, array_like=True, gc=False):
    """What a task needs from a person: an approval, or the answer to its question."""

    task_id: str
    skill: str
    caller: str
    origin: str
    policy: str  # "": the skill's own confirmation
    payload_sha256: str
    expires_at_ms: int
    reason: str
    question: Question | None = None
    is_all: bool = False  # the task has nothing else to do, and succeeds when it is approved


class Task(Struct, array_like=True, gc=False):
    """Only `transitions.step` changes one, and only its own copy."""

    id: str
    request: Request
    payload_json: str
    deadline_ms: int
    # What the name resolved to and what let the call in.
    skill: str = ""
    match: int = 0
    rule: str = ""
    policy: str = ""
    fallback_action: str = ""
    secret_fields: tuple[str, ...] = ()

    phase: int = PENDING  # its state, leaving waits aside
    sequence: int = 0
    attempt: Attempt | None = None  # the latest, running or not
    progress: tuple[float, str] | None = None
    checkpoint_json: str = ""
    streamed_chars: int = 0

    tried: tuple[WorkerId, ...] = ()  # where attempts started and failed
    may_have_written: bool = False
    not_before_ms: int = 0
    offline_until_ms: int = 0  # while no provider is online: when to give up

    waits: tuple[Wait, ...] = ()  # its own and those of the tasks below it
    paused_at_ms: int = 0
    approved: tuple[tuple[str, str], ...] = ()  # policy and payload hash
    awaited_payload_json: str = ""  # what awaits approval, if defaults changed the payload

    ended_at_us: int = 0
    output_json: str = ""
    failure: Failure | None = None  # the outcome, or before the end the last attempt's

    history: tuple[Turn, ...] = ()
    preferred: WorkerId | None = None  # who took the conversation's last turn
    calls_made: int = 0  # nested ones, counted only under a max_iterations

    attempt_began_us: int = 0
    past: tuple[Stretch, ...] = ()  # attempts that were given up, and approvals that were given

    part: Part | None = None  # in a chain, or as a call that can be compensated
    carried: tuple[Effect, ...] = ()  # from the task that it resumes or undoes
    ending: Ending | None = None
    unsettled: tuple[tuple[int, WorkerId], ...] = ()  # writing attempts that were abandoned

    files: tuple[File, ...] = ()  # passed by its caller
    attachments: tuple[File, ...] = ()
    answered_by: str = ""  # of a question
    answer_keys: tuple[bytes, ...] = ()  # of the latest answers that were sent to this task

    @property
    def state(self) -> int:
        if not self.waits:
            return self.phase
        return WAITING_INPUT if all(wait.question for wait in self.waits) else WAITING_APPROVAL

    @property
    def question_ids(self) -> set[str]:
        return {wait.task_id for wait in self.waits if wait.question}

    @property
    def own_wait(self) -> Wait | None:
        for wait in self.waits:
            if wait.task_id == self.id:
                return wait
        return None

    @property
    def running_attempt(self) -> Attempt | None:
        return self.attempt if self.phase == RUNNING else None

    @property
    def handling(self) -> Handling:
        return (self.attempt and self.attempt.handling) or _PLAIN

    @property
    def last_open_attempt(self) -> Attempt | None:
        """The attempt that runs, or that ran until the task ended."""
        attempt = self.attempt
        if attempt and self.past and any(old.attempt == attempt.number for old in self.past):
            return None
        return attempt

    @property
    def origin_caller(self) -> Caller:
        origin = self.request.origin
        return origin.caller if origin else self.request.caller

    @property
    def outcome_unknown(self) -> bool:
        return self.may_have_written and self.phase in (FAILED, CANCELLED)


class Event(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    at_ms: int


class StateChanged(Event, frozen=True, tag=1):
    state: int
    detail: str = ""
    output_json: str = ""
    failure: Failure | None = None
    outcome_unknown: bool = False
    waits: tuple[Wait, ...] = ()
    ending: Ending | None = None
    rollback_id: str = ""


class AttemptStarted(Event, frozen=True, tag=2):
    attempt: int
    agent_id: str
    version: str


class Progressed(Event, frozen=True, tag=3):
    fraction: float
    message: str


class Chunk(Event, frozen=True, tag=4):
    text: str


class Retracted(Event, frozen=True, tag=5):
    chunks: int


AnyEvent = StateChanged | AttemptStarted | Progressed | Chunk | Retracted


def events_size(events: list[AnyEvent]) -> int:
    """Roughly the bytes that they take."""
    size = 96 * len(events)
    for event in events:
        if type(event) is Chunk:
            size += len(event.text)
        elif type(event) is StateChanged:
            size += len(event.output_json) + (event.ending.size if event.ending else 0)
        elif type(event) is Progressed:
            size += len(event.message)
    return size
