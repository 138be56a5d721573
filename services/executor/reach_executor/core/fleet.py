"""What this executor knows of each agent process: reach, load and recent failures."""

from dataclasses import dataclass, field

from reach_executor.core.task import WorkerId

FAILURES_TO_EJECT = 5  # in a row, for one skill
FIRST_EJECTION_MS = 5_000  # doubles with each failed probe
MAX_EJECTION_MS = 120_000


@dataclass(slots=True)
class Breaker:
    failures: int = 0
    ejected_for_ms: int = 0
    ejected_until_ms: int = 0

    def eject(self, now_ms: int) -> None:
        self.ejected_for_ms = min(2 * self.ejected_for_ms or FIRST_EJECTION_MS, MAX_EJECTION_MS)
        self.ejected_until_ms = now_ms + self.ejected_for_ms


@dataclass(slots=True)
class Worker:
    attached: bool = False
    load: int = 0
    refused_as_busy: bool = False  # an attached agent, until it says that it has room
    busy_until_ms: int = 0  # an endpoint, which cannot say so
    down_until_ms: int = 0
    last_used: int = 0
    breakers: dict[str, Breaker] = field(default_factory=dict)


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[WorkerId, Worker] = {}
        # The slots of skills that allow one task at a time and have it here.
        self.occupied: set[str] = set()
        # Slots that the store refused because other executors hold them, with their limits.
        self.contended: dict[str, int] = {}
        self._uses = 0

    def __getitem__(self, worker_id: WorkerId) -> Worker:
        worker = self.workers.get(worker_id)
        if worker is None:
            worker = self.workers[worker_id] = Worker()
        return worker

    def note_use(self, worker: Worker, skill: str, now_ms: int) -> None:
        self._uses = worker.last_used = self._uses + 1
        breaker = worker.breakers.get(skill)
        if breaker and 0 < breaker.ejected_until_ms <= now_ms:
            breaker.eject(now_ms)  # This attempt is the probe; others wait for its outcome.

    def note_outcome(self, worker_id: WorkerId, skill: str, healthy: bool, now_ms: int) -> bool:
        """Returns whether this ejected or restored the worker."""
        breakers = self[worker_id].breakers
        if healthy:
            breaker = breakers.pop(skill, None)
            return breaker is not None and breaker.failures >= FAILURES_TO_EJECT
        breaker = breakers.setdefault(skill, Breaker())
        breaker.failures += 1
        if breaker.failures == FAILURES_TO_EJECT:
            breaker.eject(now_ms)
        return breaker.failures == FAILURES_TO_EJECT

    def ejected(self) -> set[tuple[str, str]]:
        """Instance ids and skills."""
        return {
            (instance_id, skill)
            for (_, instance_id), worker in self.workers.items()
            for skill, breaker in worker.breakers.items()
            if breaker.failures >= FAILURES_TO_EJECT
        }

    def forget_all_but(self, registered: set[WorkerId]) -> None:
        self.workers = {
            worker_id: worker
            for worker_id, worker in self.workers.items()
            if worker.attached or worker.load or worker_id in registered
        }
