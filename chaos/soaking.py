"""Full load for a long time, on one replica of each service and without proxies."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from agentreach.wire.limits import MIB
from chaos.measurement import Measurement
from chaos.processes import AgentProcess, Process, name_of, wait_for
from chaos.readings import tasks_ended, total
from chaos.roles import Part, Role
from reach_cli.local.mesh import LocalMesh
from tools.servers import Etcd, Postgres

SAMPLES = 40  # in the time asked for
EDGE_SAMPLES = 2  # that the first and the last throughput are taken over
WARM_UP_TASKS = 2_000
STALL_S = 30.0
MAX_SLOWDOWN_PERCENT = 20.0
MAX_GROWTH_PERCENT = 10.0
MAX_AUDIT_BACKLOG_MIB = 64


@dataclass(frozen=True)
class Sample:
    at_s: float
    tasks: int
    memory_mib: dict[str, float]


def soak(
    directory: Path, seconds: float, stored: int, *, postgres: bool, show: Callable[[str], object]
) -> Iterator[Measurement]:
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd(directory))
        database = stack.enter_context(Postgres(directory)).create_database() if postgres else None
        mesh = stack.enter_context(LocalMesh(directory, etcd=etcd.address, database=database))

        def start(part: Part) -> AgentProcess:
            role = Role(part, part, mesh.address, str(directory), takes_notes=False)
            return stack.enter_context(AgentProcess(mesh, role))

        worker = start("worker")
        wait_for("the worker", lambda: total(mesh["registry"], "reach_agents_online"))
        processes: list[Process] = [*mesh.processes, worker, start("flood")]
        wait_for("traffic", lambda: tasks_ended(mesh["executor"]) >= WARM_UP_TASKS)
        watched = {name_of(each): psutil.Process(each.pid) for each in processes}
        began = time.monotonic()

        def sample() -> Sample:
            for process in processes:
                if not process.alive:
                    raise ChildProcessError(f"{name_of(process)} has ended; see {process.log}")
            memory = {name: process.memory_info().rss / MIB for name, process in watched.items()}
            return Sample(time.monotonic() - began, tasks_ended(mesh["executor"]), memory)

        show(f"{'s':>6}{'tasks':>11}{'tasks/s':>9}  MiB:" + "".join(f"{n:>10}" for n in watched))
        samples = [sample()]
        while samples[-1].at_s < seconds or samples[-1].tasks < stored:
            time.sleep(seconds / SAMPLES)
            samples.append(now := sample())
            if any(old.tasks == now.tasks and now.at_s - old.at_s > STALL_S for old in samples):
                raise TimeoutError("tasks have stopped ending")
            memory = "".join(f"{size:10.0f}" for size in now.memory_mib.values())
            show(f"{now.at_s:6.0f}{now.tasks:11,}{_rate(samples[-2:]):9,.0f}      {memory}")
        backlog = total(mesh["executor"], "reach_audit_outbox_bytes") / MIB
    yield from verdicts(samples)
    yield Measurement("audit records not yet delivered", backlog, MAX_AUDIT_BACKLOG_MIB, "MiB")


def verdicts(samples: list[Sample]) -> Iterator[Measurement]:
    """Memory is compared from the second quarter on, because caches fill in the first."""
    quarter = len(samples) // 4
    for name in samples[0].memory_mib:
        early, late = (
            median(sample.memory_mib[name] for sample in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        what = f"the memory of {name} went from {early:.0f} to {late:.0f} MiB, a rise of"
        yield Measurement(what, 100 * (late / early - 1), MAX_GROWTH_PERCENT, "%")
    first, last = samples[: EDGE_SAMPLES + 1], samples[-EDGE_SAMPLES - 1 :]
    what = (
        f"throughput went from {_rate(first):,.0f}/s on an empty store to {_rate(last):,.0f}/s "
        f"with {last[-1].tasks:,} tasks, a fall of"
    )
    yield Measurement(what, 100 * (1 - _rate(last) / _rate(first)), MAX_SLOWDOWN_PERCENT, "%")


def _rate(samples: list[Sample]) -> float:
    return (samples[-1].tasks - samples[0].tasks) / (samples[-1].at_s - samples[0].at_s)
