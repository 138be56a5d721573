"""Judges a history. Pure: each check yields a sentence for every promise that was broken."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from chaos import skills
from chaos.chain_checks import early_compensation, wrong_chain, wrong_rollback
from chaos.history import FINAL_STATES, History, StoredTask
from chaos.skills import SKILLS

MIN_SERVED_SHARE = 0.5  # a mesh that fails every call breaks none of the other promises


@dataclass(frozen=True)
class Minimum:
    """What a run must have done for its silence to mean anything."""

    tasks: int
    faults: int
    operation_kinds: Collection[str]
    fault_kinds: Collection[str]


Tasks = dict[str, StoredTask]


def lost(history: History, tasks: Tasks) -> Iterator[str]:
    for operation in history.operations:
        for task_id in operation.task_ids:
            if task_id not in tasks:
                yield f"{operation.id} was acknowledged as task {task_id}, which is not stored"
    for run in history.runs:
        if run.task_id not in tasks:
            yield f"task {run.task_id} ran but is not stored"


def stuck(history: History, tasks: Tasks) -> Iterator[str]:
    for task in tasks.values():
        if task.outcome.state not in FINAL_STATES:
            yield f"task {task.id} is still {task.outcome.state}"
    for operation in history.operations:
        if operation.result == "ok" and not operation.outcomes:
            yield f"the caller of {operation.id} never learnt how {operation.task_ids} ended"


def wrong_task_count(history: History, tasks: Tasks) -> Iterator[str]:
    made = Counter((task.operation, task.skill) for task in history.tasks)
    for (name, skill), count in made.items():
        if count > 1:
            yield f"one key of {name} gave {count} tasks of {skill}"
    started = {name for name, _ in made}
    for operation in history.operations:
        if len(set(operation.task_ids)) > 1:
            yield f"{operation.id} was acknowledged as {operation.task_ids}"
        if operation.result == "failed" and operation.id in started:
            yield f"{operation.id} was refused with {operation.error}, yet it has a task"


def two_outcomes(history: History, tasks: Tasks) -> Iterator[str]:
    for operation in history.operations:
        task = tasks.get(operation.task_ids[0]) if operation.task_ids else None
        for seen in operation.outcomes:
            if task and seen != task.outcome:
                yield f"task {task.id} was seen as {seen} and is stored as {task.outcome}"
    for task in tasks.values():
        ends = [e for e in task.events if e.kind == "state" and e.value in FINAL_STATES]
        due = [(len(task.events), task.outcome.state)] if task.outcome.state in FINAL_STATES else []
        if [(event.sequence, event.value) for event in ends] != due:
            yield f"task {task.id} is {task.outcome.state}, and its final events are {ends}"


def wrong_result(history: History, tasks: Tasks) -> Iterator[str]:
    ran = {(run.task_id, run.attempt) for run in history.runs}
    for task in tasks.values():
        if task.outcome.state != "succeeded" or task.skill not in SKILLS:
            continue
        if task.outcome.output != skills.output(task.operation, task.attempt):
            yield f"attempt {task.attempt} of task {task.id} did not return {task.outcome.output}"
        if (task.id, task.attempt) not in ran:
            yield f"task {task.id} succeeded in an attempt that never ran"


def run_twice(history: History, tasks: Tasks) -> Iterator[str]:
    for run, count in Counter(history.runs).items():
        if count > 1:
            yield f"attempt {run.attempt} of task {run.task_id} was started {count} times"
    writes = (run for run in history.runs if not SKILLS[run.skill].repeatable)
    for (name, skill), count in Counter((run.operation, run.skill) for run in writes).items():
        if count > 1:
            yield f"the write {skill} of {name} ran {count} times"


def hidden_write(history: History, tasks: Tasks) -> Iterator[str]:
    for run in history.runs:
        if SKILLS[run.skill].repeatable or (task := tasks.get(run.task_id)) is None:
            continue
        if task.outcome.state in ("failed", "cancelled") and not task.outcome.unknown:
            yield f"task {task.id} wrote, and ended as {task.outcome} without saying that it might"


def broken_stream(history: History, tasks: Tasks) -> Iterator[str]:
    for operation in history.operations:
        if operation.events is None or not operation.outcomes:
            continue
        if (task := tasks.get(operation.task_ids[0])) and operation.events != task.events:
            yield f"the watcher of task {task.id} saw {operation.events}, not {task.events}"
    for task in tasks.values():
        if problem := _stream_problem(task):
            yield f"task {task.id} {problem}"


def _stream_problem(task: StoredTask) -> str | None:
    attempt = chunks = 0
    for due, event in enumerate(task.events, 1):
        if event.sequence != due:
            return f"has event {event.sequence} where {due} belongs"
        if event.kind == "attempt":
            attempt, chunks = attempt + 1, 0
            if event.value != str(attempt):
                return f"has attempt {event.value} where {attempt} belongs"
        elif event.kind == "chunk":
            if event.value != skills.chunk(attempt, chunks):
                return f"has chunk {event.value} where {skills.chunk(attempt, chunks)} belongs"
            chunks += 1
    expected = SKILLS[task.skill].chunks if task.skill in SKILLS else 0
    if task.outcome.state == "succeeded" and chunks != expected:
        return f"succeeded with {chunks} of {expected} chunks"
    return None


def wrong_audit(history: History, tasks: Tasks) -> Iterator[str]:
    if history.chain_problem:
        yield f"the chain does not verify: {history.chain_problem}"
    counts = Counter((record.kind, record.task_id, record.attempt) for record in history.audit)
    for (kind, task_id, attempt), count in counts.items():
        if count > 1 and kind in ("call", "attempt"):
            yield f"attempt {attempt} of task {task_id} has {count} {kind} records"
    for record in history.audit:
        if record.kind != "call":
            continue
        task = tasks.get(record.task_id)
        if task is None or (task.attempt, task.outcome) != (record.attempt, record.outcome):
            yield f"{record} does not match {task}"
    for task in tasks.values():
        if task.outcome.state in FINAL_STATES and ("call", task.id, task.attempt) not in counts:
            yield f"task {task.id} has no record"


def wrong_slots(history: History, tasks: Tasks) -> Iterator[str]:
    for slot in history.held_slots:
        yield f"the slot {slot} is still held"
    # An abandoned attempt gives up its slot while its handler may go on, so only those count
    # whose result was taken.
    edges: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
    for span in history.spans:
        task = tasks.get(span.task_id)
        if task and task.outcome.state == "succeeded" and task.attempt == span.attempt:
            edges[task.skill] += [(span.start, 1, task.id), (span.end, -1, task.id)]
    for skill, changes in edges.items():
        running = 0
        for _, change, task_id in sorted(changes):
            running += change
            if change > 0 and running > SKILLS[skill].limit > 0:
                yield f"task {task_id} made {running} of {skill} run at once"


def crashed(history: History, tasks: Tasks) -> Iterator[str]:
    yield from history.crashes


def too_little(history: History, minimum: Minimum) -> Iterator[str]:
    if len(history.tasks) < minimum.tasks:
        yield f"{len(history.tasks):,} tasks, of at least {minimum.tasks:,}"
    if len(history.faults) < minimum.faults:
        yield f"{len(history.faults)} faults, of at least {minimum.faults}"
    for kind in set(minimum.fault_kinds) - {fault.kind for fault in history.faults}:
        yield f"no fault of the kind {kind}"
    served = [operation for operation in history.operations if operation.served]
    if len(served) < MIN_SERVED_SHARE * len(history.operations):
        yield f"only {len(served):,} of {len(history.operations):,} operations were served"
    for after_faults, when in ((False, "during"), (True, "after")):
        kinds = {operation.kind for operation in served if operation.after_faults == after_faults}
        for kind in set(minimum.operation_kinds) - kinds:
            yield f"no operation of the kind {kind} was served {when} the faults"


CHECKS: tuple[Callable[[History, Tasks], Iterator[str]], ...] = (
    lost,
    stuck,
    wrong_task_count,
    two_outcomes,
    wrong_result,
    run_twice,
    hidden_write,
    broken_stream,
    wrong_audit,
    wrong_slots,
    wrong_chain,
    wrong_rollback,
    early_compensation,
    crashed,
)


def judge(history: History, minimum: Minimum) -> dict[str, list[str]]:
    """The findings of each check that has any. Empty for a run that passes."""
    tasks = {task.id: task for task in history.tasks}
    findings = {check.__name__: list(check(history, tasks)) for check in CHECKS}
    findings[too_little.__name__] = list(too_little(history, minimum))
    return {name: found for name, found in findings.items() if found}
