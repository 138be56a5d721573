"""Chooses who runs a task next, among the providers that the rules allow."""

from collections.abc import Sequence

from reach_executor.core import approvals, inputs
from reach_executor.core.fleet import Fleet
from reach_executor.core.task import Attempt, Task, WorkerId
from reach_model.decision import Grant
from reach_model.plan import Provider
from reach_model.skills import whole_skill

# A slot that all executors share through the store: its name and how many may hold it.
Slot = tuple[str, int]


def skill_slot(skill: str) -> str:
    """One for a skill and all its operations."""
    return f"skill {whole_skill(skill)}"


def worker_slot(worker: WorkerId) -> str:
    return f"agent {worker[0]} {worker[1]}"


def shared_slots(skill: str, attempt: Attempt, *, uses_worker: bool) -> tuple[Slot, ...]:
    """An attached agent counts its own tasks; for an endpoint the store does."""
    slots: tuple[Slot, ...] = ((skill_slot(skill), 1),) if attempt.exclusive else ()
    if uses_worker and attempt.endpoint and attempt.max_concurrency:
        slots += ((worker_slot(attempt.worker), attempt.max_concurrency),)
    return slots


def usable_grants(
    task: Task, grants: Sequence[Grant], now_ms: int
) -> Sequence[Grant] | inputs.NeedsPerson:
    """Asks a person only if no provider that needs no approval is online."""
    if not (task.may_have_written or approvals.involves_people(grants)):
        return grants
    cleared, first_need = [], None
    for grant in grants:
        if task.may_have_written and not grant.terms.repeatable:
            continue
        need = approvals.needed(task, grant, now_ms)
        if need is None:
            cleared.append(grant)
        elif first_need is None or (grant.providers and not first_need[0].providers):
            first_need = (grant, need)
    if first_need is None or any(grant.providers for grant in cleared):
        return cleared
    return first_need[1] if first_need[0].providers or not cleared else cleared


def choose(
    task: Task, grants: Sequence[Grant], fleet: Fleet, now_ms: int
) -> tuple[Grant, Provider, bool] | None:
    """The best reachable provider and whether it is busy, or None if there is none.

    Best means not ejected, not yet tried, the conversation's own, of the earliest tier, free,
    least loaded, and longest unused, in that order. So an ejected agent still gets the calls that
    nobody else could take.
    """
    skill, tried, contended = task.skill, task.tried, fleet.contended
    timed_out = task.failure is not None and task.failure.reason == "TIMEOUT"
    best_rank, best = None, None
    for grant in grants:
        skill_busy = grant.terms.exclusive and (
            (slot := skill_slot(skill)) in fleet.occupied or slot in contended
        )
        for provider in grant.providers:
            worker_id = (provider.agent_id, provider.instance_id)
            worker = fleet[worker_id]
            if not (provider.endpoint or worker.attached) or now_ms < worker.down_until_ms:
                continue
            was_tried = worker_id in tried
            if was_tried and timed_out:
                continue
            busy = bool(
                skill_busy
                or 0 < provider.max_concurrency <= worker.load
                or worker.refused_as_busy
                or now_ms < worker.busy_until_ms
                or (contended and worker_slot(worker_id) in contended)
            )
            breaker = worker.breakers.get(skill)
            ejected = breaker is not None and now_ms < breaker.ejected_until_ms
            stranger = worker_id != task.preferred
            rank = (ejected, was_tried, stranger, grant.tier, busy, worker.load, worker.last_used)
            if best_rank is None or rank < best_rank:
                best_rank, best = rank, (grant, provider, busy)
    return best
