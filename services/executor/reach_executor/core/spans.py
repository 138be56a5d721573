"""The spans of a task, derived from its stored state, so that recording them costs nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from agentreach.v1.trace_pb2 import Span
from reach_executor.core.admission import span_of
from reach_executor.core.task import PENDING, STATE_NAMES, Failure, Stretch, Task

MAX_REASON_CHARS = 64  # a handler may make up its own
_LAST_SPAN_NUMBER = 0xFFFF  # attempts count up from 1; routes and waits count down from here


def reason_of(failure: Failure | None) -> str:
    """Never the message, which may quote a payload."""
    return failure.reason[:MAX_REASON_CHARS] if failure else ""


def of_task(task: Task) -> list[Span]:
    """The task's own span, then those below it in order."""
    request, whole = task.request, _task_span(task)
    spans, routed_at_us = [whole], request.created_at_us

    def add(kind: str, stretch: Stretch) -> None:
        number = stretch.attempt or _LAST_SPAN_NUMBER - len(spans)
        span = Span(
            span_id=span_of(task.id, number),
            parent_span_id=whole.span_id,
            kind=kind,
            task_id=task.id,
            skill=task.skill,
            attempt=stretch.attempt,
            agent_id=stretch.agent_id,
            started_at_us=stretch.started_at_us,
            ended_at_us=stretch.ended_at_us,
            outcome=stretch.outcome,
            error_reason=stretch.reason,
        )
        spans.append(span)

    for stretch in _stretches(task):
        # A wait's start is known to the millisecond, and a new owner has a clock of its own.
        began_us = max(stretch.started_at_us, routed_at_us)
        ended_us = stretch.ended_at_us and max(stretch.ended_at_us, began_us)
        if stretch.attempt:
            add("route", Stretch(routed_at_us, began_us, ""))
        timed = Stretch(
            began_us, ended_us, stretch.outcome, stretch.reason, stretch.attempt, stretch.agent_id
        )
        add("attempt" if stretch.attempt else "wait", timed)
        routed_at_us = ended_us
    if routed_at_us and (routed_at_us < task.ended_at_us or task.phase == PENDING):
        add("route", Stretch(routed_at_us, task.ended_at_us, ""))
    return spans


def of_refusal(task: Task, failure: Failure, now_us: int) -> Span:
    """`task` was never stored."""
    span = _task_span(task)
    span.task_id, span.ended_at_us = "", now_us
    span.outcome, span.error_reason = "refused", reason_of(failure)
    return span


def waterfall(tasks: Iterable[Task]) -> list[Span]:
    """All spans of a trace, each with its depth and followed by those below it."""
    ordered = sorted(tasks, key=lambda task: (task.request.created_at_us, task.id))
    spans = {task.id: of_task(task) for task in ordered}
    below: defaultdict[str, list[Span]] = defaultdict(list)
    # Only earlier spans can be parents, so the ids that a caller gives cannot make a loop.
    earlier: dict[str, Span] = {}
    for whole, *parts in spans.values():
        parent = earlier.get(whole.parent_span_id)
        if parent is None and whole.parent_task_id in spans:
            parent = _under_way(spans[whole.parent_task_id], whole.started_at_us)
        below[parent.span_id if parent and parent.span_id in earlier else ""].append(whole)
        below[whole.span_id] += parts
        earlier.update((span.span_id, span) for span in (whole, *parts))
    rows, stack = [], below.pop("", [])[::-1]
    while stack:
        rows.append(span := stack.pop())
        for child in sorted(below.pop(span.span_id, []), key=lambda each: each.started_at_us)[::-1]:
            child.depth = span.depth + 1
            stack.append(child)
    return rows


def _under_way(spans: list[Span], at_us: int) -> Span:
    """Where a nested call belongs that names a span of its handler's own as its parent."""
    begun = [span for span in spans if span.attempt and span.started_at_us <= at_us]
    return begun[-1] if begun else spans[0]


def _task_span(task: Task) -> Span:
    request = task.request
    return Span(
        span_id=span_of(task.id, 0),
        parent_span_id=request.parent_span_id,
        kind="task",
        task_id=task.id,
        parent_task_id=request.origin.parent_id if request.origin else "",
        skill=task.skill,
        caller=request.caller.subject,
        rule=task.rule,
        started_at_us=request.created_at_us,
        ended_at_us=task.ended_at_us and max(task.ended_at_us, request.created_at_us),
        outcome=STATE_NAMES[task.state],
        error_reason=reason_of(task.failure) if task.ended_at_us else "",
        outcome_unknown=task.outcome_unknown,
    )


def _stretches(task: Task) -> Iterator[Stretch]:
    """An agent's being busy is part of the wait for one."""
    yield from (stretch for stretch in task.past if stretch.outcome != "busy")
    outcome = STATE_NAMES[task.state]
    reason = reason_of(task.failure) if task.ended_at_us else ""
    if attempt := task.last_open_attempt:
        began_us, agent_id = task.attempt_began_us, attempt.worker[0]
        yield Stretch(began_us, task.ended_at_us, outcome, reason, attempt.number, agent_id)
    elif task.paused_at_ms:
        yield Stretch(task.paused_at_ms * 1000, task.ended_at_us, outcome, reason)
