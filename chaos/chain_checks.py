"""What chains add to the checks. That no step runs twice is checked as for any other task."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from chaos.history import FINAL_STATES, History, Span, StoredTask
from chaos.skills import CHAINS, ROLLBACK, SKILLS, UNDONE_BY


def _chains(history: History) -> Iterator[tuple[StoredTask, dict[str, StoredTask]]]:
    """Each chain that ended, with its steps, compensations and rollback by their skill."""
    caused: dict[str, dict[str, StoredTask]] = defaultdict(dict)
    for task in history.tasks:
        caused[task.operation][task.skill] = task
    for task in history.tasks:
        if task.skill in CHAINS and task.outcome.state in FINAL_STATES:
            yield task, caused[task.operation] | caused.get(task.id, {})


def _succeeded(task: StoredTask | None) -> bool:
    return task is not None and task.outcome.state == "succeeded"


def wrong_chain(history: History, tasks: Mapping[str, StoredTask]) -> Iterator[str]:
    for chain, parts in _chains(history):
        steps = CHAINS[chain.skill]
        for step, needs in steps.items():
            if step in parts and not all(_succeeded(parts.get(need)) for need in needs):
                yield f"chain {chain.id} started {step} without {needs}"
        if not _succeeded(chain):
            doubted = any(parts[step].outcome.unknown for step in steps.keys() & parts.keys())
            if doubted and not chain.outcome.unknown:
                yield f"chain {chain.id} does not say that a step's outcome is unknown"
        elif not all(_succeeded(parts.get(step)) for step in steps):
            yield f"chain {chain.id} succeeded without all of its steps"
        elif chain.outcome.output != parts[[*steps][-1]].outcome.output:
            yield f"chain {chain.id} did not return its last step's output"


def wrong_rollback(history: History, tasks: Mapping[str, StoredTask]) -> Iterator[str]:
    ran = {run.task_id for run in history.runs}
    for chain, parts in _chains(history):
        for write, undoing in UNDONE_BY.items():
            step, undo = parts.get(write), parts.get(undoing)
            stands = step and (step.id in ran or step.outcome.unknown)
            if _succeeded(chain) or not stands:
                if undo:
                    yield f"chain {chain.id} had no cause for {undoing}"
            elif undo is None:
                yield f"chain {chain.id} never compensated {write}"
            # Only a compensation that may not be repeated is excused by the loss of its agent.
            elif not _succeeded(undo) and (SKILLS[undoing].repeatable or not undo.outcome.unknown):
                yield f"the {undoing} of chain {chain.id} ended as {undo.outcome}"
        undos = [parts[undoing] for undoing in UNDONE_BY.values() if undoing in parts]
        if undos and all(map(_succeeded, undos)) != _succeeded(parts.get(ROLLBACK)):
            yield f"the rollback of chain {chain.id} does not tell how its compensations ended"


def early_compensation(history: History, tasks: Mapping[str, StoredTask]) -> Iterator[str]:
    spans: dict[str, list[Span]] = defaultdict(list)
    for span in history.spans:
        spans[span.task_id].append(span)

    def every_attempt(task: StoredTask | None) -> list[Span]:
        return spans[task.id] if task else []

    def last_attempt(task: StoredTask | None) -> list[Span]:
        return [span for span in spans[task.id] if span.attempt == task.attempt] if task else []

    def overtakes(task: StoredTask | None, earlier: list[Span]) -> bool:
        return any(own.start < other.end for own in every_attempt(task) for other in earlier)

    for chain, parts in _chains(history):
        for write, undoing in UNDONE_BY.items():
            undo = parts.get(undoing)
            if overtakes(undo, every_attempt(parts.get(write))):
                yield f"chain {chain.id} began {undoing} before {write} had stopped"
            for need in CHAINS[chain.skill][write]:
                if _succeeded(undo) and overtakes(parts.get(UNDONE_BY[need]), last_attempt(undo)):
                    yield f"chain {chain.id} undid {need} before {write}"
