"""One run: start the agents, inject the faults, let the mesh settle, and gather the history."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from chaos import evidence, faults, skills, workload
from chaos.checker import Minimum
from chaos.cluster import Cluster
from chaos.history import Fault, History
from chaos.processes import PATIENCE_S, wait_for

CALLERS = 2
MIN_PER_SECOND = 80
MAX_PER_SECOND = 1000
# A fault waits for this share of its part of the traffic. On a slow machine faults would otherwise
# come faster than the mesh can restart, and find nothing to break.
PACE = 0.7
COUNT_EVERY_S = 1.0  # Counting a full table is no small load.


def minimum(seed: int, tasks: int, fault_count: int) -> Minimum:
    return Minimum(tasks, fault_count, list(workload.KINDS), faults.schedule(seed, fault_count))


@contextmanager
def traffic(
    cluster: Cluster, seed: int, per_second: float, *, outsider: bool = True
) -> Iterator[None]:
    """Every kind of operation goes on within the block, and has ended after it."""
    cluster.start_agent("worker-1", "worker")
    cluster.start_agent("worker-2", "worker")
    cluster.start_agent("laptop", "worker", outside=outsider)
    cluster.start_agent("mailer", "endpoint")
    cluster.wait_registered()
    for name in skills.CHAINS:
        cluster.apply(skills.chain_document(name))
    callers = [
        cluster.start_agent(
            f"caller-{number}",
            "caller",
            seed=seed,
            per_second=per_second / CALLERS,
            executors=tuple(cluster.front(each).address for each in cluster.replicas("executor")),
        )
        for number in range(1, CALLERS + 1)
    ]
    for caller in callers:
        wait_for("traffic", partial(_has_notes, cluster.directory / f"{caller.role.name}.notes"))
    yield
    (cluster.directory / workload.FAULTS_OVER).touch()
    wait_for(
        "the callers to end",
        lambda: not any(caller.alive for caller in callers),
        workload.SETTLE_S + PATIENCE_S,
    )


def _has_notes(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def run(
    cluster: Cluster,
    seed: int,
    tasks: int,
    fault_count: int,
    limit_s: float,
    on_fault: Callable[[Fault], object] = lambda fault: None,
) -> History:
    """After `limit_s` it settles for the faults and tasks that it has had."""
    deadline = time.monotonic() + limit_s
    injected: list[Fault] = []

    def note(fault: Fault) -> None:
        injected.append(fault)
        on_fault(fault)

    wanted_per_second = tasks / (max(fault_count, 1) * faults.INTERVAL_S)
    per_second = min(max(wanted_per_second, MIN_PER_SECOND), MAX_PER_SECOND)
    with traffic(cluster, seed, per_second), ExitStack() as files:
        notes = [files.enter_context(p.open("rb")) for p in cluster.directory.glob("caller*.notes")]
        ended = 0

        def is_due(number: int) -> bool:
            nonlocal ended
            ended += sum(file.read().count(b"\n") for file in notes)
            return ended >= PACE * tasks * number / fault_count

        faults.inject_all(cluster, seed, fault_count, deadline, is_due, note)
        cluster.wait_ready()
        cluster.wait_registered()
        with suppress(TimeoutError):  # The checker fails a run that did too little.
            wait_for(
                "enough tasks",
                lambda: evidence.count(cluster.database, "tasks") >= tasks,
                deadline - time.monotonic(),
                COUNT_EVERY_S,
            )
    history = evidence.collect(cluster)
    history.faults = injected
    return history


def summary(history: History) -> Iterator[str]:
    def line(title: str, counts: Counter[str]) -> str:
        parts = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        return f"{counts.total():,} {title}: {parts}"

    yield line("faults", Counter(fault.kind for fault in history.faults))
    yield line("operations", Counter(operation.result for operation in history.operations))
    yield line("tasks", Counter(t.outcome.reason or t.outcome.state for t in history.tasks))
    yield line("handler runs", Counter(run.skill for run in history.runs))
    yield line("audit records", Counter(record.kind for record in history.audit))
    watched = sum(len(operation.events or ()) for operation in history.operations)
    moved = sum(task.attempt > 1 for task in history.tasks)
    yield f"{watched:,} events watched; {moved:,} tasks took more than one attempt"
    chains = (task for task in history.tasks if task.skill in skills.CHAINS)
    yield line("chains", Counter(task.outcome.reason or task.outcome.state for task in chains))
    undone = (task for task in history.tasks if task.skill == skills.ROLLBACK)
    yield line("rollbacks", Counter(task.outcome.reason or task.outcome.state for task in undone))
    if times := sorted(operation.took_s for operation in history.operations):
        middle, high = times[len(times) // 2], times[len(times) * 99 // 100]
        yield f"operations took {middle:.2f} s (p50), {high:.1f} s (p99), {times[-1]:.1f} s (most)"
