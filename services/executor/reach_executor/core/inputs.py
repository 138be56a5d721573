"""Everything that can happen to a task."""

from msgspec import Struct

from reach_executor.core.task import Failure, File, Wait
from reach_model.decision import Grant
from reach_model.identity import Caller
from reach_model.plan import Provider


class Input(Struct, frozen=True, gc=False):
    pass


# From the scheduler, while the task is pending.


class Start(Input, frozen=True):
    grant: Grant
    provider: Provider
    secret: str


class Queued(Input, frozen=True):
    """Its providers are online and busy."""


class Offline(Input, frozen=True):
    grace_ms: int


class NeedsPerson(Input, frozen=True):
    wait: Wait
    payload_json: str


class Refused(Input, frozen=True):
    """It may no longer run."""

    failure: Failure


# From a transport, about one attempt.


class AboutAttempt(Input, frozen=True):
    attempt: int


class NotStarted(AboutAttempt, frozen=True):
    """Proof that the attempt never ran."""

    why: str
    busy: bool = False


class Missing(AboutAttempt, frozen=True):
    """Its agent is out of reach and may come back. A repeatable attempt waits only `grace_ms`."""

    grace_ms: int


class Found(AboutAttempt, frozen=True):
    pass


class Lost(AboutAttempt, frozen=True):
    """It may have run, and no answer can arrive any more."""

    why: str


class FileAttached(AboutAttempt, frozen=True):
    file: File


class Reported(AboutAttempt, frozen=True):
    sequence: int  # 0 from a transport that never repeats itself


class Progress(Reported, frozen=True):
    fraction: float
    message: str


class Emitted(Reported, frozen=True):
    text: str


class Retract(Reported, frozen=True):
    chunks: int


class Checkpoint(Reported, frozen=True):
    checkpoint_json: str


class Output(Reported, frozen=True):
    output_json: str


class Raised(Reported, frozen=True):
    failure: Failure


class Misbehaved(Reported, frozen=True):
    """The agent sent something unusable while the attempt may still be running."""

    failure: Failure


class GaveUp(AboutAttempt, frozen=True):
    """A chain cannot go on."""

    failure: Failure


# From people, other tasks and the clock.


class Cancel(Input, frozen=True):
    why: str


class Decided(Input, frozen=True):
    approver: Caller
    approve: bool
    reason: str


class Answered(Input, frozen=True):
    by: str
    answer_json: str


class TookAnswer(Input, frozen=True):
    key: bytes


class Settled(Input, frozen=True):
    """An agent reported what a person would otherwise have to confirm."""

    output_json: str


class WaitsBelow(Input, frozen=True):
    waits: tuple[Wait, ...]


class Called(Input, frozen=True):
    """It started a nested call that counts towards its max_iterations."""


class Tick(Input, frozen=True):
    pass
