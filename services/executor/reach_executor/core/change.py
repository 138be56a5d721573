"""A change of a task in the making, and the moves that transitions are built from."""

from msgspec import Struct
from msgspec.structs import replace

from agentreach.v1 import audit_pb2
from reach_executor.core import records, spans
from reach_executor.core.chain_state import NO_PART, Ending
from reach_executor.core.task import (
    FAILED,
    PENDING,
    AnyEvent,
    Attempt,
    Failure,
    StateChanged,
    Stretch,
    Task,
    Wait,
)

MAX_STARTED_ATTEMPTS = 5
FIRST_BACKOFF_MS = 100  # doubles; a lost agent's first replacement does not wait
MAX_BACKOFF_MS = 60_000
MAX_PAST = 16  # beyond this, a trace forgets the earlier attempts that never started


class Change(Struct, gc=False):
    """The task after an input, what to commit with it, and what to do once that is done."""

    task: Task
    now_us: int
    now_ms: int
    events: list[AnyEvent] = []
    records: list[audit_pb2.Record] = []
    dispatch: str | None = None  # send this payload to the new attempt
    abort: Attempt | None = None  # tell its agent to stop
    notify_scheduler: bool = False
    # What an attempt that just ended says about its agent; None if nothing.
    agent_healthy: bool | None = None


def attempt_of(change: Change) -> Attempt:
    assert change.task.attempt is not None
    return change.task.attempt


def announce(change: Change, detail: str = "") -> None:
    task = change.task
    task.sequence += 1
    event = StateChanged(task.sequence, change.now_ms, task.state, detail, waits=task.waits)
    change.events.append(event)


def end(change: Change, phase: int, failure: Failure | None) -> None:
    task = change.task
    task.phase, task.failure, task.ended_at_us = phase, failure, change.now_us
    task.waits, task.checkpoint_json, task.awaited_payload_json = (), "", ""
    task.sequence += 1
    change.events.append(
        StateChanged(
            task.sequence, change.now_ms, phase, "", task.output_json, failure, task.outcome_unknown
        )
    )
    for file in task.files:
        caller, created_us = task.request.caller.subject, task.request.created_at_us
        change.records.append(records.file(task, file, "passed", caller, created_us))
    change.records.append(records.call(task))


def fail(change: Change, failure: Failure) -> None:
    """Ends a task that was allowed to run and did not succeed."""
    change.notify_scheduler = change.task.fallback_action == "notify_scheduler"
    end(change, FAILED, failure)


def abandon_attempt(change: Change) -> None:
    if attempt := change.task.running_attempt:
        change.abort = attempt
        if not attempt.read_only:
            change.task.may_have_written = True
            change.task.unsettled += ((attempt.number, attempt.worker),)


def give_up_attempt(change: Change, outcome: str, failure: Failure | None) -> None:
    task, attempt = change.task, attempt_of(change)
    unwanted = ("busy", "not_started") if len(task.past) >= MAX_PAST else ("busy",)
    reason, agent_id = spans.reason_of(failure), attempt.worker[0]
    ended = Stretch(task.attempt_began_us, change.now_us, outcome, reason, attempt.number, agent_id)
    task.past = (*(old for old in task.past if old.outcome not in unwanted), ended)


def fail_over(change: Change, outcome: str, failure: Failure, *, at_once: bool) -> None:
    """Follows the fallback action after an attempt that is safe to repeat."""
    task, attempt = change.task, attempt_of(change)
    change.agent_healthy = False
    if task.fallback_action != "try_next_agent" or len(task.tried) + 1 >= MAX_STARTED_ATTEMPTS:
        fail(change, failure)
        return
    if not at_once:
        backoff = max(failure.retry_after_ms, FIRST_BACKOFF_MS << len(task.tried))
        task.not_before_ms = change.now_ms + min(backoff, MAX_BACKOFF_MS)
    task.phase, task.failure, task.offline_until_ms = PENDING, failure, 0
    task.tried += (attempt.worker,)
    give_up_attempt(change, outcome, failure)
    change.records.append(records.attempt_given_up(task, attempt, outcome, failure, change.now_us))
    announce(change, failure.message)


def set_waits(change: Change, waits: tuple[Wait, ...], detail: str = "") -> None:
    task = change.task
    if waits and not task.waits:
        task.paused_at_ms = change.now_ms
    elif task.waits and not waits:
        paused_ms, task.paused_at_ms = change.now_ms - task.paused_at_ms, 0
        task.deadline_ms += paused_ms
        if attempt := task.running_attempt:
            deadline_ms = attempt.deadline_ms and attempt.deadline_ms + paused_ms
            paused_ms = attempt.paused_ms + min(paused_ms, change.now_ms - attempt.started_at_ms)
            task.attempt = replace(
                attempt, deadline_ms=deadline_ms, heard_at_ms=change.now_ms, paused_ms=paused_ms
            )
    task.waits = waits
    announce(change, detail)


def conclude(change: Change, ending: Ending, rollback_id: str) -> None:
    """Completes a change that ends a task, before it is committed, with what its children did."""
    task, last = change.task, change.events[-1]
    assert isinstance(last, StateChanged)
    task.ending, task.part = ending, replace(task.part or NO_PART, rollback_id=rollback_id)
    unknown = task.outcome_unknown
    change.events[-1] = replace(
        last, ending=ending, rollback_id=rollback_id, outcome_unknown=unknown
    )
    change.records[-1] = records.call(task)
