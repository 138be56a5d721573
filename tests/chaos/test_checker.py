"""The checker passes a sound history, and names each fault that is planted in it."""

import pytest
from msgspec.structs import replace

from chaos import skills
from chaos.checker import CHECKS, Minimum, judge
from chaos.history import (
    AuditRecord,
    Event,
    Fault,
    History,
    Operation,
    Outcome,
    Run,
    Span,
    StoredTask,
)

MINIMUM = Minimum(tasks=5, faults=2, operation_kinds=["write"], fault_kinds=["kill", "cut"])
UNKNOWN = Outcome("failed", reason="OUTCOME_UNKNOWN", unknown=True)
WRITE, STREAM, FIRST_TURN, SECOND_TURN, LOST_WRITE, AFTERWARDS = range(6)


def add(history, skill, attempts=1, outcome=None, **fields):
    name, task_id = f"op{len(history.tasks)}", f"task{len(history.tasks)}"
    outcome = outcome or Outcome("succeeded", skills.output(name, attempts))
    bodies = []
    for attempt in range(1, attempts + 1):
        history.runs.append(Run(name, skill, task_id, attempt))
        chunks = range(skills.SKILLS[skill].chunks - (attempts - attempt))
        bodies += [("attempt", str(attempt)), *(("chunk", f"{attempt}.{n}") for n in chunks)]
    events = [Event(n, *body) for n, body in enumerate([*bodies, ("state", outcome.state)], 1)]
    history.tasks.append(StoredTask(task_id, name, skill, attempts, outcome, events))
    history.audit.append(AuditRecord("call", task_id, attempts, outcome))
    history.operations.append(
        Operation(name, "write", "ok", "", [task_id], [outcome], events[:], **fields)
    )


@pytest.fixture
def history():
    sound = History(faults=[Fault("kill", "executor", 0, 1), Fault("cut", "door", 1, 0)])
    add(sound, "charge")
    add(sound, "recite", attempts=2)
    add(sound, "migrate")
    add(sound, "migrate")
    add(sound, "charge", outcome=UNKNOWN)
    add(sound, "charge", after_faults=True)
    sound.spans = [Span("task2", 1, 0.0, 1.0), Span("task3", 1, 1.0, 2.0)]
    return sound


def end_as(history, index, outcome):
    """Everywhere at once, so that only the outcome itself can be wrong."""
    task, operation = history.tasks[index], history.operations[index]
    task.outcome, operation.outcomes, operation.events = outcome, [outcome], None
    task.events[-1] = replace(task.events[-1], value=outcome.state)
    history.audit[index] = replace(history.audit[index], outcome=outcome)


def restream(history, change):
    """The store itself holds the wrong chunks, and the watcher sees just those."""
    events = change(history.tasks[STREAM].events)
    events = [replace(event, sequence=n) for n, event in enumerate(events, 1)]
    history.tasks[STREAM].events = history.operations[STREAM].events = events


def forget_task(history):
    del history.tasks[WRITE], history.audit[WRITE], history.runs[WRITE]


def leave_running(history):
    end_as(history, LOST_WRITE, Outcome("running"))
    del history.audit[LOST_WRITE]


def store_twice(history):
    add(history, "look")
    add(history, "look", outcome=UNKNOWN)
    history.tasks[-1].operation = history.tasks[-2].operation


def end_twice(history):
    history.operations[WRITE].events = None
    history.tasks[WRITE].events.append(Event(3, "state", "succeeded"))


def skip_a_sequence(history):
    history.operations[STREAM].events = None
    events = history.tasks[STREAM].events
    events[3] = replace(events[3], sequence=5)


def refuse_most(history):
    history.operations += [Operation(f"refused{n}", "write", "failed") for n in range(9)]


DECLINED = Outcome("failed", reason="DECLINED")
UNDONE = ("hold", "seat", "room", "decline", "vacate", "unseat", "release", skills.ROLLBACK)
BOOKED = ("hold", "seat", "room", "look")


def add_chain(history, parts, **outcomes):
    """Its parts run one after another. It succeeds if it has a `look`."""
    chain = "trip" if "look" in parts else "doomed_trip"
    name, done = f"op{len(history.tasks)}", Outcome("succeeded", {})
    result = Outcome("succeeded", skills.output(name, 1))
    usual = {"decline": DECLINED, "doomed_trip": DECLINED, skills.ROLLBACK: done}
    for turn, skill in enumerate([chain, *parts]):
        task_id, outcome = f"{name}.{turn}", (usual | outcomes).get(skill, result)
        events = [Event(1, "attempt", "1"), Event(2, "state", outcome.state)]
        about = f"{name}.0" if skill == skills.ROLLBACK else name
        history.tasks.append(StoredTask(task_id, about, skill, 1, outcome, events))
        history.audit.append(AuditRecord("call", task_id, 1, outcome))
        if skill in skills.SKILLS and outcome.reason != "NO_PROVIDER":
            history.runs.append(Run(name, skill, task_id, 1))
            history.spans.append(Span(task_id, 1, turn, turn + 1))


def chain(parts, without=(), **outcomes):
    return lambda h: add_chain(h, [part for part in parts if part not in without], **outcomes)


def let_a_replaced_attempt_run_on(history):
    add_chain(history, UNDONE)
    hold = next(task for task in history.tasks if task.skill == "hold")
    history.spans.append(Span(hold.id, hold.attempt - 1, 0, 100))


NOT_RUN = Outcome("failed", reason="NO_PROVIDER")
DOUBTED = replace(DECLINED, unknown=True)
NOT_UNDONE = {skills.ROLLBACK: Outcome("failed", reason="ROLLBACK_FAILED")}

PLANTED = {
    "wrong_chain": {
        "a step is left out": chain(BOOKED, without=["room"]),
        "a step starts too soon": chain(UNDONE, without=["seat", "unseat"]),
        "a chain makes up its output": chain(BOOKED, trip=Outcome("succeeded", {})),
        "a chain hides a doubt": chain(UNDONE, room=UNKNOWN),
    },
    "wrong_rollback": {
        "a compensation is left out": chain(UNDONE, without=["unseat"]),
        "there is no rollback": chain(UNDONE[:4]),
        "a doubted write is kept": chain(UNDONE, ["vacate"], room=UNKNOWN, doomed_trip=DOUBTED),
        "a compensation never runs": chain(UNDONE, unseat=NOT_RUN, **NOT_UNDONE),
        "a lost compensation is not repeated": chain(UNDONE, release=UNKNOWN, **NOT_UNDONE),
        "a failed compensation is not reported": chain(UNDONE, unseat=UNKNOWN),
        "a success is undone": chain([*BOOKED, "unseat", skills.ROLLBACK]),
        "a step that never ran is undone": chain(UNDONE, room=NOT_RUN),
    },
    "early_compensation": {
        "a write is undone while it runs": chain(["hold", "vacate", *UNDONE[1:4], *UNDONE[5:]]),
        "a write is undone while an earlier attempt runs": let_a_replaced_attempt_run_on,
        "the first step is undone first": chain([*UNDONE[:4], *reversed(UNDONE[4:])]),
    },
    "lost": {
        "an acknowledged task is gone": forget_task,
        "a task ran without a commit": lambda h: h.runs.append(Run("x", "look", "gone", 1)),
    },
    "stuck": {
        "a task never ends": leave_running,
        "a caller never hears": lambda h: h.operations[FIRST_TURN].outcomes.clear(),
    },
    "wrong_task_count": {
        "a key is stored twice": store_twice,
        "a finished step is repeated": chain([*BOOKED, "look"]),
        "replicas give two ids": lambda h: h.operations[WRITE].task_ids.append("task1"),
        "a refused call runs": lambda h: setattr(h.operations[WRITE], "result", "failed"),
    },
    "two_outcomes": {
        "observers disagree": lambda h: h.operations[WRITE].outcomes.append(UNKNOWN),
        "a task ends twice": end_twice,
    },
    "wrong_result": {
        "a replaced attempt answers": lambda h: end_as(
            h, STREAM, Outcome("succeeded", skills.output("op1", 1))
        ),
        "a result has no run": lambda h: h.runs.pop(WRITE),
    },
    "run_twice": {
        "a write is retried": lambda h: add(h, "charge", attempts=2),
        "an adopted read is started again": lambda h: h.runs.append(h.runs[STREAM]),
    },
    "hidden_write": {
        "a write is reported as not done": lambda h: end_as(
            h, LOST_WRITE, Outcome("failed", reason="NO_PROVIDER")
        ),
    },
    "broken_stream": {
        "a watcher misses an event": lambda h: h.operations[STREAM].events.pop(3),
        "a watcher gets one twice": lambda h: (e := h.operations[STREAM].events).insert(3, e[3]),
        "a chunk is not stored": lambda h: restream(h, lambda e: e[:3] + e[4:]),
        "a chunk is stored twice": lambda h: restream(h, lambda e: e[:4] + e[3:]),
        "the last chunk is lost": lambda h: restream(h, lambda e: e[:-2] + e[-1:]),
        "an attempt starts twice": lambda h: restream(h, lambda e: e[:1] + e),
        "a number is skipped": skip_a_sequence,
    },
    "wrong_audit": {
        "a record is missing": lambda h: h.audit.pop(),
        "a record is doubled": lambda h: h.audit.append(h.audit[0]),
        "a record has no task": lambda h: h.audit.append(AuditRecord("call", "gone", 1, UNKNOWN)),
        "a record is wrong": lambda h: h.audit.append(replace(h.audit.pop(), outcome=UNKNOWN)),
        "the chain is broken": lambda h: setattr(h, "chain_problem", "record 3 was edited"),
    },
    "wrong_slots": {
        "a slot is leaked": lambda h: h.held_slots.append("skill migrate"),
        "a limit is passed": lambda h: h.spans.append(replace(h.spans.pop(), start=0.9)),
    },
    "crashed": {"a service crashes": lambda h: h.crashes.append("executor.log:7")},
    "too_little": {
        "nothing happens": lambda h: [
            setattr(h, n, getattr(History(), n)) for n in h.__struct_fields__
        ],
        "a kind of fault is left out": lambda h: h.faults.append(replace(h.faults.pop(), kind="")),
        "most calls are refused": refuse_most,
        "nothing works afterwards": lambda h: h.operations.pop(AFTERWARDS),
    },
}


def test_a_sound_history_passes(history):
    assert judge(history, MINIMUM) == {}


@pytest.mark.parametrize(
    ("check", "plant"),
    [
        pytest.param(check, plant, id=fault)
        for check, plants in PLANTED.items()
        for fault, plant in plants.items()
    ],
)
def test_a_planted_fault_is_caught_by_its_check_alone(history, check, plant):
    plant(history)
    assert list(judge(history, MINIMUM)) == [check]


def test_chains_pass_that_succeed_are_undone_or_report_what_is_in_doubt(history):
    add_chain(history, BOOKED)
    add_chain(history, UNDONE)
    add_chain(history, UNDONE, room=UNKNOWN, doomed_trip=DOUBTED, unseat=UNKNOWN, **NOT_UNDONE)
    assert judge(history, MINIMUM) == {}


@pytest.mark.parametrize("write", ["seat", "unseat"])
def test_a_step_or_compensation_that_writes_again_is_caught(history, write):
    add_chain(history, UNDONE)
    history.runs += [replace(run, attempt=2) for run in history.runs if run.skill == write]
    assert list(judge(history, MINIMUM)) == ["run_twice"]


def test_every_check_has_a_planted_fault():
    assert {check.__name__ for check in CHECKS} <= PLANTED.keys()


@pytest.mark.parametrize(("tasks", "fault_count"), [(7, 2), (6, 3)])
def test_one_task_or_fault_too_few_fails_the_run(history, tasks, fault_count):
    assert list(judge(history, Minimum(tasks, fault_count, [], []))) == ["too_little"]


def test_an_unknown_operation_may_or_may_not_have_a_task(history):
    history.operations[FIRST_TURN] = Operation("op2", "write", "unknown")
    history.operations.append(Operation("never-arrived", "write", "unknown"))
    assert judge(history, MINIMUM) == {}
