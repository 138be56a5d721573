"""Keeps the count of what tasks hold in step with their state: slots and room in the queue."""

from collections import Counter

from msgspec import Struct

from agentreach.wire.errors import ReachError
from agentreach.wire.limits import KIB
from reach_executor.core.fleet import Fleet
from reach_executor.core.placement import Slot, shared_slots, skill_slot
from reach_executor.core.task import Failure, Task, WorkerId
from reach_executor.live import Live
from reach_executor.settings import ExecutorSettings

RETRY_AFTER_MS = 1_000


class Slots:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._running: dict[WorkerId, dict[str, Live]] = {}
        self.freed = False  # since the scheduler last looked

    def running_on(self, worker: WorkerId) -> list[Live]:
        return list(self._running.get(worker, {}).values())

    def update(self, live: Live, *, dropped: bool = False) -> tuple[Slot, ...] | None:
        """Returns the shared slots that it now holds, if the store has to be told."""
        task, held = live.task, live.held
        attempt = None if dropped else task.running_attempt
        # A parent frees its agent while it waits, so that mutual calls cannot deadlock.
        uses_worker = not live.children
        if held is None:
            if attempt is None:
                return None
        elif attempt and (held[0].number, held[1]) == (attempt.number, uses_worker):
            return None
        before = self._release(live) if held else ()
        if attempt is None:
            return () if before else None
        live.held = (attempt, uses_worker)
        self._running.setdefault(attempt.worker, {})[task.id] = live
        self._fleet[attempt.worker].load += uses_worker
        if attempt.exclusive:
            self._fleet.occupied.add(skill_slot(task.skill))
        after = shared_slots(task.skill, attempt, uses_worker=uses_worker)
        return after if before or after else None

    def _release(self, live: Live) -> tuple[Slot, ...]:
        assert live.held is not None
        (attempt, uses_worker), live.held, self.freed = live.held, None, True
        running = self._running[attempt.worker]
        del running[live.task.id]
        if not running:
            del self._running[attempt.worker]
        self._fleet[attempt.worker].load -= uses_worker
        if attempt.exclusive:
            self._fleet.occupied.discard(skill_slot(live.task.skill))
        # An adopted parent may hold its agent's slot in the store though it has children.
        return shared_slots(live.task.skill, attempt, uses_worker=True)


class _Usage(Struct, gc=False):
    tasks: int = 0
    size: int = 0


class Quota:
    """Bounds unfinished tasks and their payloads. A caller may use a fifth of either limit."""

    CALLER_SHARE = 5

    def __init__(self, settings: ExecutorSettings) -> None:
        self._max_tasks = settings.max_open_tasks
        self._max_bytes = settings.max_open_bytes
        self._all = _Usage()
        self._callers: dict[str, _Usage] = {}

    def check(self, task: Task) -> None:
        caller, share = task.request.caller.subject, self.CALLER_SHARE
        own = self._callers.get(caller)
        if self._all.tasks >= self._max_tasks or self._all.size >= self._max_bytes:
            who, used = "the executor", self._all
        elif own and (own.tasks * share >= self._max_tasks or own.size * share >= self._max_bytes):
            who, used = repr(caller), own
        else:
            return
        message = f"{who} is at its limit: {used.tasks:,} unfinished tasks of {used.size:,} bytes"
        raise ReachError("OVERLOADED", message, retryable=True, retry_after_ms=RETRY_AFTER_MS)

    def count(self, task: Task, change: int) -> None:
        """`change` is 1 for a task that arrives and -1 for one that leaves."""
        request = task.request
        size = change * (len(task.payload_json) + len(request.context_json))
        own = self._callers.get(request.caller.subject)
        if own is None:
            own = self._callers[request.caller.subject] = _Usage()
        self._all.tasks += change
        self._all.size += size
        own.tasks += change
        own.size += size
        if not own.tasks:
            del self._callers[request.caller.subject]


class ChainMemory:
    """Bounds what unfinished chains have mapped, which can be far more than their payloads."""

    SMALL_BYTES = 16 * KIB  # A chain that holds no more is neither counted nor stopped.

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._total = 0
        self._chains: dict[str, int] = {}
        self._callers: Counter[str] = Counter()

    def hold(self, chain: Task, size: int) -> Failure | None:
        """Notes what the chain holds now. Returns why it must stop, if it grew past a limit."""
        caller, before = chain.request.caller.subject, self._chains.pop(chain.id, 0)
        if size > self.SMALL_BYTES:
            self._chains[chain.id] = size
        if not (growth := self._chains.get(chain.id, 0) - before):
            return None
        self._total += growth
        self._callers[caller] = own = self._callers[caller] + growth
        if not own:
            del self._callers[caller]
        if growth < 0 or max(self._total, own * Quota.CALLER_SHARE) <= self._max_bytes:
            return None
        message = f"unfinished chains hold {self._total:,} bytes, {own:,} of them for {caller!r}"
        return Failure("OVERLOADED", f"{message}; resume this one when some have ended")
