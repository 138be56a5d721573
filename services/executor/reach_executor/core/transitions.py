"""Every legal change of a task.

Invariants:
- A task ends once, and nothing changes it afterwards.
- Events are numbered from 1 without gaps, and the last one carries the outcome.
- Only the latest attempt is heard, and each of its reports at most once.
- A write that may have started is only tried again if it is idempotent or its handler asked.
- The clocks stand still while the task, or one below it, waits for a person.
- Every unfinished task has a time (`wake_at`) by which something happens to it, unless it is
  paused for a task below it, which then has one.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from agentreach.wire import jsontext
from agentreach.wire.limits import MAX_EVENTS_PER_TASK, MIB
from reach_executor.core import inputs, records
from reach_executor.core.chain_state import NO_PART, Part
from reach_executor.core.change import (
    Change,
    abandon_attempt,
    announce,
    attempt_of,
    end,
    fail,
    fail_over,
    give_up_attempt,
    set_waits,
)
from reach_executor.core.task import (
    CANCELLED,
    FAILED,
    PENDING,
    RUNNING,
    SUCCEEDED,
    Attempt,
    AttemptStarted,
    Chunk,
    Failure,
    Progressed,
    Retracted,
    Stretch,
    Task,
)
from reach_model.decision import Grant

MAX_STREAMED_CHARS = 256 * MIB
MAX_ANSWER_KEYS = 100
NEVER = 2**62


def step(task: Task, happening: inputs.Input, now_us: int) -> Change | None:
    """Returns None when the input changes nothing, as a stale one does."""
    if task.ended_at_us:
        return None
    if isinstance(happening, inputs.AboutAttempt):
        attempt = task.attempt
        if attempt is None or task.phase != RUNNING or attempt.number != happening.attempt:
            return None
        if isinstance(happening, inputs.Reported) and 0 < happening.sequence <= attempt.reported:
            return None
    change = Change(replace(task), now_us, now_us // 1000)
    _HANDLERS[type(happening)](change, happening)
    return change if change.events or change.task != task else None


def wake_at(task: Task) -> int:
    """When the task next needs a Tick."""
    soonest = NEVER if task.waits else task.deadline_ms
    if attempt := task.running_attempt:
        if attempt.lost_until_ms:
            soonest = min(soonest, attempt.lost_until_ms)
        return soonest if task.waits else min(soonest, _attempt_expiry(attempt))
    if wait := task.own_wait:
        return wait.expires_at_ms
    return min(soonest, task.not_before_ms or task.offline_until_ms or NEVER)


def is_placeable(task: Task) -> bool:
    return task.phase == PENDING and not task.not_before_ms and task.own_wait is None


def _attempt_expiry(attempt: Attempt) -> int:
    silent = attempt.read_timeout_ms and attempt.heard_at_ms + attempt.read_timeout_ms
    return min(attempt.deadline_ms or NEVER, silent or NEVER)


def _start(change: Change, start: inputs.Start) -> None:
    task, grant, provider, terms = change.task, start.grant, start.provider, start.grant.terms
    if not is_placeable(task):
        return
    if task.part and task.part.flow_json and not terms.chain_json:
        end(change, FAILED, Failure("NOT_RESUMABLE", f"{task.skill!r} is no longer a chain"))
        return
    number = task.attempt.number + 1 if task.attempt else 1
    task.attempt = Attempt(
        number,
        (provider.agent_id, provider.instance_id),
        provider.endpoint,
        provider.max_concurrency,
        provider.lease_ms,
        terms.version,
        start.secret,
        terms.read_only,
        terms.repeatable,
        terms.exclusive,
        terms.output_schema.text if terms.output_schema else "",
        change.now_ms,
        grant.timeout_ms and (task.paused_at_ms or change.now_ms) + grant.timeout_ms,
        terms.read_timeout_ms,
        change.now_ms,
    )
    if terms.handling:
        task.attempt = replace(task.attempt, handling=terms.handling)
    task.phase, task.progress, task.attempt_began_us = RUNNING, None, change.now_us
    task.rule, task.policy, task.fallback_action = grant.rule, grant.policy, grant.fallback_action
    if terms.secret_fields:
        task.secret_fields = tuple({*task.secret_fields, *terms.secret_fields})
    task.sequence += 1
    change.events.append(
        AttemptStarted(task.sequence, change.now_ms, number, provider.agent_id, terms.version)
    )
    change.dispatch = grant.payload_json
    if terms.chain_json or terms.compensate:
        task.part = _part_after_start(task, grant)


def _part_after_start(task: Task, grant: Grant) -> Part:
    """A chain that is resumed keeps its first definition and defaults."""
    part = replace(task.part or NO_PART, compensate=grant.terms.compensate)
    if part.flow_json or not grant.terms.chain_json:
        return part
    defaults_json = ""
    if grant.payload_json != task.payload_json:
        given, filled = jsontext.loads(task.payload_json), jsontext.loads(grant.payload_json)
        defaults_json = jsontext.dumps(
            {name: filled[name] for name in filled.keys() - given.keys()}
        )
    return replace(part, flow_json=grant.terms.chain_json, defaults_json=defaults_json)


def _queued(change: Change, _: inputs.Queued) -> None:
    if not is_placeable(change.task):
        return
    change.task.offline_until_ms = 0
    if not change.task.sequence:
        announce(change, "waiting for a free agent")


def _offline(change: Change, offline: inputs.Offline) -> None:
    task = change.task
    if not is_placeable(task):
        return
    if task.failure and task.failure.reason == "TIMEOUT":
        fail(change, task.failure)  # There is no next agent to try.
    elif not task.offline_until_ms:
        task.offline_until_ms = NEVER if task.request.patient else change.now_ms + offline.grace_ms
        announce(change, "waiting for an agent to come online")
    elif change.now_ms >= task.offline_until_ms:
        _give_up_offline(change)


def _give_up_offline(change: Change) -> None:
    task = change.task
    message = f"no agent that offers {task.skill!r} can be reached; is one running?"
    fail(change, task.failure or Failure("NO_PROVIDER", message, retryable=True))


def _needs_person(change: Change, need: inputs.NeedsPerson) -> None:
    task = change.task
    if not is_placeable(task):
        return
    task.offline_until_ms = 0
    task.awaited_payload_json = "" if need.payload_json == task.payload_json else need.payload_json
    if not need.wait.question:
        change.records.append(records.approval(task, need.wait, "requested", change.now_us))
    set_waits(change, (need.wait, *task.waits))


def _decided(change: Change, decided: inputs.Decided) -> None:
    task, approver = change.task, decided.approver.subject
    if (wait := task.own_wait) is None or wait.question:
        return
    outcome = "approved" if decided.approve else "rejected"
    record = records.approval(task, wait, outcome, change.now_us, approver, decided.reason)
    change.records.append(record)
    detail = f"{outcome} by {approver}" + (f": {decided.reason}" if decided.reason else "")
    if decided.approve and wait.is_all:
        task.output_json = "{}"
        end(change, SUCCEEDED, None)
    elif decided.approve:
        task.approved += ((wait.policy, wait.payload_sha256),)
        task.past += (Stretch(task.paused_at_ms * 1000, change.now_us, outcome),)
        task.awaited_payload_json = ""
        set_waits(change, tuple(other for other in task.waits if other != wait), detail)
    else:
        end(change, FAILED, Failure("APPROVAL_REJECTED", detail))


def _answered(change: Change, answered: inputs.Answered) -> None:
    if (wait := change.task.own_wait) and wait.question:
        change.task.output_json, change.task.answered_by = answered.answer_json, answered.by
        end(change, SUCCEEDED, None)
        change.records[-1].detail = f"answered by {answered.by}"


def _took_answer(change: Change, took: inputs.TookAnswer) -> None:
    change.task.answer_keys = (*change.task.answer_keys, took.key)[-MAX_ANSWER_KEYS:]


def _settled(change: Change, settled: inputs.Settled) -> None:
    change.task.output_json = settled.output_json
    end(change, SUCCEEDED, None)
    change.records[-1].detail = "its agent reported that it stopped"


def _gave_up(change: Change, gave_up: inputs.GaveUp) -> None:
    fail(change, gave_up.failure)


def _waits_below(change: Change, below: inputs.WaitsBelow) -> None:
    own = change.task.own_wait
    waits = (own, *below.waits) if own else below.waits
    if waits != change.task.waits:
        set_waits(change, waits)


def _called(change: Change, _: inputs.Called) -> None:
    change.task.calls_made += 1


def _refused(change: Change, refused: inputs.Refused) -> None:
    if change.task.phase == PENDING:
        end(change, FAILED, refused.failure)


def _not_started(change: Change, proof: inputs.NotStarted) -> None:
    task, attempt = change.task, attempt_of(change)
    if attempt.reported:
        _lost(change, inputs.Lost(attempt.number, "it disowned an attempt that it had begun"))
        return
    task.phase = PENDING
    if not proof.busy:
        failure = Failure("NO_PROVIDER", f"agent {attempt.worker[0]!r} {proof.why}", retryable=True)
        task.failure = task.failure if task.tried else failure
        record = records.attempt_given_up(task, attempt, "not_started", failure, change.now_us)
        change.records.append(record)
        give_up_attempt(change, "not_started", failure)
    else:
        give_up_attempt(change, "busy", None)
    announce(change, f"agent {attempt.worker[0]!r} {proof.why}")


def _missing(change: Change, missing: inputs.Missing) -> None:
    attempt = attempt_of(change)
    wait_ms = min(missing.grace_ms, attempt.lease_ms) if attempt.repeatable else attempt.lease_ms
    until_ms = min(attempt.lost_until_ms or NEVER, change.now_ms + wait_ms)
    change.task.attempt = replace(attempt, lost_until_ms=until_ms, heard_at_ms=change.now_ms)


def _found(change: Change, _: inputs.Found) -> None:
    change.task.attempt = replace(attempt_of(change), lost_until_ms=0)


def _lost(change: Change, lost: inputs.Lost) -> None:
    task, attempt = change.task, attempt_of(change)
    abandon_attempt(change)
    message = f"agent {attempt.worker[0]!r} was lost: {lost.why}"
    if attempt.repeatable:
        failure = Failure("AGENT_LOST", message, retryable=True)
        fail_over(change, "lost", failure, at_once=not task.tried)
    else:
        change.agent_healthy = False
        advice = "The write may or may not have happened, so it was not repeated"
        fail(change, Failure("OUTCOME_UNKNOWN", f"{message}. {advice}"))


def _heard(change: Change, report: inputs.Reported) -> bool:
    """Notes a report that does not end the attempt. False if the task has had too many."""
    task, attempt = change.task, attempt_of(change)
    reported = report.sequence or attempt.reported + 1
    task.attempt = replace(attempt, reported=reported, heard_at_ms=change.now_ms, lost_until_ms=0)
    if task.sequence + 1 < MAX_EVENTS_PER_TASK and task.streamed_chars <= MAX_STREAMED_CHARS:
        return True
    limits = f"{MAX_EVENTS_PER_TASK:,} events and {MAX_STREAMED_CHARS:,} characters of chunks"
    abandon_attempt(change)
    fail(change, Failure("TOO_LARGE", f"the task passed its limit of {limits}"))
    return False


def _progress(change: Change, progress: inputs.Progress) -> None:
    task = change.task
    if _heard(change, progress):
        task.progress = (progress.fraction, progress.message)
        task.sequence += 1
        change.events.append(Progressed(task.sequence, change.now_ms, *task.progress))


def _emitted(change: Change, emitted: inputs.Emitted) -> None:
    task = change.task
    task.streamed_chars += len(emitted.text)
    if _heard(change, emitted):
        task.sequence += 1
        change.events.append(Chunk(task.sequence, change.now_ms, emitted.text))


def _retract(change: Change, retract: inputs.Retract) -> None:
    task = change.task
    if _heard(change, retract):
        task.sequence += 1
        change.events.append(Retracted(task.sequence, change.now_ms, retract.chunks))


def _checkpoint(change: Change, checkpoint: inputs.Checkpoint) -> None:
    if _heard(change, checkpoint):
        change.task.checkpoint_json = checkpoint.checkpoint_json


def _file_attached(change: Change, attached: inputs.FileAttached) -> None:
    task, file = change.task, attached.file
    if file not in task.attachments:
        task.attachments = tuple({each.name: each for each in (*task.attachments, file)}.values())
        agent_id = attempt_of(change).worker[0]
        change.records.append(records.file(task, file, "attached", agent_id, change.now_us))


def _output(change: Change, output: inputs.Output) -> None:
    change.task.output_json = output.output_json
    change.task.attempt = replace(attempt_of(change), answered=True)
    change.agent_healthy = True
    end(change, SUCCEEDED, None)


def _raised(change: Change, raised: inputs.Raised) -> None:
    change.task.attempt = replace(attempt_of(change), answered=True)
    if raised.failure.retryable:
        fail_over(change, "failed", raised.failure, at_once=False)
    else:
        reason = raised.failure.reason
        change.agent_healthy = reason in ("INVALID_INPUT", "INVALID_ARGUMENT")
        # As a bridge says when it loses the service behind it, or a parent of its child.
        change.task.may_have_written |= reason == "OUTCOME_UNKNOWN"
        fail(change, raised.failure)


def _misbehaved(change: Change, misbehaved: inputs.Misbehaved) -> None:
    change.agent_healthy = False
    abandon_attempt(change)
    fail(change, misbehaved.failure)


def _cancel(change: Change, cancel: inputs.Cancel) -> None:
    abandon_attempt(change)
    end(change, CANCELLED, Failure("CANCELLED", cancel.why))


def _tick(change: Change, _: inputs.Tick) -> None:
    task, now_ms = change.task, change.now_ms
    attempt = task.running_attempt
    if wait := task.own_wait:
        if now_ms >= wait.expires_at_ms and wait.question:
            end(change, FAILED, Failure("NO_ANSWER", "nobody answered the question in time"))
        elif now_ms >= wait.expires_at_ms:
            change.records.append(records.approval(task, wait, "expired", change.now_us))
            end(change, FAILED, Failure("APPROVAL_EXPIRED", "nobody decided in time"))
    elif attempt and 0 < attempt.lost_until_ms <= now_ms:
        _lost(change, inputs.Lost(attempt.number, "it went away and did not come back"))
    elif not task.waits and now_ms >= task.deadline_ms:
        abandon_attempt(change)
        fail(change, Failure("TIMEOUT", "the task did not finish within its timeout_ms"))
    elif attempt:
        if not task.waits and now_ms >= _attempt_expiry(attempt):
            _attempt_timed_out(change, attempt)
    elif task.not_before_ms:
        if now_ms >= task.not_before_ms:
            task.not_before_ms = 0
    elif 0 < task.offline_until_ms <= now_ms:
        _give_up_offline(change)


def _attempt_timed_out(change: Change, attempt: Attempt) -> None:
    overdue = 0 < attempt.deadline_ms <= change.now_ms
    what = "did not finish in time" if overdue else f"was silent for {attempt.read_timeout_ms} ms"
    failure = Failure("TIMEOUT", f"agent {attempt.worker[0]!r} {what}")
    abandon_attempt(change)
    if attempt.repeatable:
        fail_over(change, "timed_out", failure, at_once=True)
    else:
        change.agent_healthy = False
        fail(change, failure)


_HANDLERS: dict[type[inputs.Input], Callable[[Change, Any], None]] = {
    inputs.Start: _start,
    inputs.Queued: _queued,
    inputs.Offline: _offline,
    inputs.NeedsPerson: _needs_person,
    inputs.Refused: _refused,
    inputs.NotStarted: _not_started,
    inputs.Missing: _missing,
    inputs.Found: _found,
    inputs.Lost: _lost,
    inputs.Progress: _progress,
    inputs.Emitted: _emitted,
    inputs.Retract: _retract,
    inputs.Checkpoint: _checkpoint,
    inputs.FileAttached: _file_attached,
    inputs.Output: _output,
    inputs.Raised: _raised,
    inputs.Misbehaved: _misbehaved,
    inputs.Cancel: _cancel,
    inputs.Decided: _decided,
    inputs.Answered: _answered,
    inputs.TookAnswer: _took_answer,
    inputs.WaitsBelow: _waits_below,
    inputs.Called: _called,
    inputs.Settled: _settled,
    inputs.GaveUp: _gave_up,
    inputs.Tick: _tick,
}
