"""Measures a large mesh and start-up times: `python -m bench.scale [NAME ...]`."""

import asyncio
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

import psutil
import uvloop
from aetcd import rpc

from agent_reach_sdk import AsyncAgent, AsyncTask
from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import bearer, open_channel
from agentreach.wire.errors import ReachError
from agentreach.wire.limits import DEFAULT_HEARTBEAT_MS
from agentreach.wire.status import reach_errors
from bench import crowd, history
from reach_cli.local.mesh import WITHOUT_MODEL, LocalMesh
from reach_registry import keys
from reach_registry.settings import RegistrySettings
from tools.programs import TOOLS
from tools.servers import Etcd, Postgres

AGENTS = 5_000  # with two skills each
CROWD_PROCESSES = 4
ARRIVALS_A_SECOND = 70
HEARTBEAT_S = DEFAULT_HEARTBEAT_MS / 1000
SETTLE_S = HEARTBEAT_S  # The last to come has then had a heartbeat answered.
IDLE_S = 60.0  # longer than a lease, and a whole number of every period in the mesh
DOWN_S = 5.0
RECOVERY_S = 60.0  # longer than the lease for which an outage excuses silence
PROMPT_S = 0.5  # a healthy registry answers within this
SAMPLES = 25
WATCHED_TASKS = 10_000
RECORDS = 1_000_000
QUERY_TARGET_MS = 100
PATIENCE_S = 1200


@contextmanager
def _mesh(database: str | None = None) -> Iterator[tuple[LocalMesh, dict[str, psutil.Process]]]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=TOOLS) as folder,
        Etcd(Path(folder)) as etcd,
        LocalMesh(
            Path(folder), etcd=etcd.address, database=database, settings=WITHOUT_MODEL
        ) as mesh,
    ):
        pids = {"etcd": etcd.pids[0]} | {each.service: each.pid for each in mesh.processes}
        try:
            yield mesh, {name: psutil.Process(pid) for name, pid in pids.items()}
        finally:
            mesh.kill()


async def _join(
    mesh: LocalMesh, name: str, *handlers: Callable[..., Any], **options: Any
) -> AsyncAgent:
    token = mesh.token(name, provides=["*"])
    return await crowd.join(mesh.address, name, token, *handlers, **options)


@contextmanager
def _crowd(mesh: LocalMesh, count: int) -> Iterator[None]:
    """They arrive over a whole number of heartbeats, so that theirs are spread evenly."""
    arriving_s = HEARTBEAT_S * math.ceil(count / ARRIVALS_A_SECOND / HEARTBEAT_S)
    command = [sys.executable, "-m", "bench.crowd", mesh.address]
    with ExitStack() as stack:
        outputs = []
        for first in range(CROWD_PROCESSES):
            names = [f"agent{number}" for number in range(first, count, CROWD_PROCESSES)]
            tokens = {name: mesh.token(name, provides=["*"]) for name in names}
            process = subprocess.Popen(
                command, stdin=PIPE, stdout=PIPE, text=True, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            orders = {"tokens": tokens, "every_s": arriving_s / len(names)}
            print(json.dumps(orders), file=process.stdin, flush=True)
            assert process.stdout is not None
            outputs.append(process.stdout)
        if sum(int(output.readline() or 0) for output in outputs) != count:
            raise ChildProcessError("not every agent could register")
        yield


def _cpu_seconds(processes: dict[str, psutil.Process]) -> Counter[str]:
    return Counter(
        {
            name: sum(sum(each.cpu_times()[:2]) for each in (top, *top.children(recursive=True)))
            for name, top in processes.items()
        }
    )


async def _registrations(mesh: LocalMesh) -> dict[str, int]:
    """When each listed process registered. One that was dropped and came back has a new time."""
    listed: dict[str, int] = {}
    request = registry_pb2.ListAgentsRequest()
    async with open_channel(mesh.address, None) as channel:
        list_agents = RegistryServiceStub(channel).ListAgents
        while True:
            page = await list_agents(request, metadata=bearer(mesh.admin_token))
            listed |= {agent.instance_id: agent.registered_at_ms for agent in page.agents}
            if not page.next_page_token:
                return listed
            request.page_token = page.next_page_token


async def _routable_ms(mesh: LocalMesh, caller: AsyncAgent, name: str) -> float:
    late = await _join(mesh, name, crowd.echo, crowd.echo)
    began = time.perf_counter()
    await late.register()
    await (await caller.invoke_skill(f"{name}.skill0")).wait_result()
    return 1000 * (time.perf_counter() - began)


async def _renewed_since(etcd: str, moment: float) -> None:
    """Returns once etcd has renewed, or granted, the lease of every listed agent."""
    prefix = RegistrySettings.model_fields["etcd_prefix"].default + keys.LAYOUT
    leases: dict[bytes, int] = {}
    async with open_channel(etcd, None) as channel:
        store, timers = rpc.KVStub(channel), rpc.LeaseStub(channel)

        async def under(folder: str) -> dict[bytes, int]:
            start = (prefix + folder).encode()
            found = await store.Range(
                rpc.RangeRequest(key=start, range_end=start + b"\xff", keys_only=True)
            )
            return {pair.key.removeprefix(start): pair.lease for pair in found.kvs}

        async def all_fresh() -> bool:
            for lease in set(leases.values()):
                timer = await timers.LeaseTimeToLive(rpc.LeaseTimeToLiveRequest(ID=lease))
                if timer.TTL < 0 or timer.grantedTTL - timer.TTL > time.monotonic() - moment:
                    return False
            return True

        listed = await under(keys.AGENTS)
        while leases.keys() != listed.keys() or not await all_fresh():
            await asyncio.sleep(1)
            leases = await under(keys.ALIVE + keys.AGENTS)


async def _last_slow_answer(mesh: LocalMesh, until: float) -> float:
    request, last = registry_pb2.DiscoverRequest(), time.monotonic()
    async with open_channel(mesh.address, None) as channel:
        discover = RegistryServiceStub(channel).Discover
        while time.monotonic() < until:
            await asyncio.sleep(PROMPT_S / 2)
            with suppress(ReachError), reach_errors():
                await discover(request, metadata=bearer(mesh.admin_token), timeout=PROMPT_S)
                continue
            last = time.monotonic()
    return last


async def _restart(mesh: LocalMesh, recovery_s: float) -> str:
    """Healthy: every agent has been renewed, and no later call to the registry is slow."""

    async def all_renewed_at() -> float:
        with suppress(TimeoutError):
            await asyncio.wait_for(_renewed_since(etcd, began), recovery_s)
        return time.monotonic()

    listed, registry = await _registrations(mesh), mesh["registry"]
    etcd = registry.settings["REACH_ETCD"]
    registry.kill()
    await asyncio.sleep(DOWN_S)
    began = time.monotonic()
    registry.start()
    moments = await asyncio.gather(all_renewed_at(), _last_slow_answer(mesh, began + recovery_s))
    renewed_s, slow_s = (moment - began for moment in moments)
    if (healthy_s := max(renewed_s, slow_s)) > recovery_s - 2 * PROMPT_S:
        raise RuntimeError(f"the mesh is not healthy {recovery_s:.0f} s after a restart")
    dropped = listed.items() - (await _registrations(mesh)).items()
    return (
        f"after the registry was killed for {DOWN_S:.0f} s: healthy in {healthy_s:.0f} s "
        f"(last slow answer at {slow_s:.0f} s, all renewed by {renewed_s:.0f} s), "
        f"{len(dropped)} dropped"
    )


async def agents(
    count: int = AGENTS, idle_s: float = IDLE_S, recovery_s: float = RECOVERY_S
) -> str:
    with _mesh() as (mesh, processes), _crowd(mesh, count):
        listed = await _registrations(mesh)
        await asyncio.sleep(SETTLE_S)
        before = _cpu_seconds(processes)
        await asyncio.sleep(idle_s)
        used = _cpu_seconds(processes) - before
        if len(listed) != count or await _registrations(mesh) != listed:
            raise RuntimeError("some agents did not stay registered")
        caller = await _join(mesh, "caller")
        for number in range(0, count, math.ceil(count / SAMPLES)):
            await (await caller.invoke_skill(f"agent{number}.skill1")).wait_result()
        routable = [await _routable_ms(mesh, caller, f"late{number}") for number in range(SAMPLES)]
        megabytes = sum(each.memory_info().rss for each in processes.values()) / 2**20
        restarted = await _restart(mesh, recovery_s)
    shares = ", ".join(f"{name} {used[name] / idle_s:.1%}" for name in processes)
    return (
        f"{count:,} idle agents: {used.total() / idle_s:.1%} of a core ({shares}) "
        f"and {megabytes:,.0f} MiB; from register() to a first result: "
        f"median {median(routable):.0f} ms, slowest of {SAMPLES} {max(routable):.0f} ms; "
        f"{restarted}"
    )


async def watched() -> str:
    release, started = asyncio.Event(), asyncio.Semaphore(0)

    async def hold(**payload: Any) -> Any:
        await release.wait()
        return payload

    async def watch(task: AsyncTask) -> None:
        async for event in task.events():
            if event.kind == "attempt":
                started.release()

    with _mesh() as (mesh, processes):
        worker, caller = (
            await _join(mesh, "worker", hold, max_concurrency=0),
            await _join(mesh, "caller"),
        )
        await worker.register()
        calls = (
            caller.invoke_skill("worker.skill0", {"n": n}, sync_wait_ms=0)
            for n in range(WATCHED_TASKS)
        )
        watchers = asyncio.gather(*map(watch, await asyncio.gather(*calls)))
        for _ in range(WATCHED_TASKS):
            await started.acquire()
        await asyncio.sleep(2)  # Each watcher's next read is on its way.
        megabytes = processes["executor"].memory_info().rss / 2**20
        release.set()
        await watchers
        await asyncio.gather(worker.close(), caller.close())
    return f"{WATCHED_TASKS:,} running tasks, each watched: the executor holds {megabytes:.0f} MiB"


async def queries(database: str | None = None, count: int = RECORDS) -> str:
    with _mesh(database) as (mesh, _):
        times = await history.time_queries(mesh, await history.fill(mesh, count))
    slowest = sorted(times, key=times.__getitem__, reverse=True)
    shown = slowest[:1] + [name for name in slowest[1:] if times[name] >= QUERY_TARGET_MS]
    store = "PostgreSQL" if database else "SQLite"
    return (
        f"{len(times)} queries among {count:,} tasks and audit records in {store}: "
        f"median {median(times.values()):.0f} ms; slowest:"
    ) + "".join(f"\n  {times[name]:.0f} ms {name}" for name in shown)


async def queries_on_postgres() -> str:
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=TOOLS) as folder,
        Postgres(Path(folder)) as postgres,
    ):
        return await queries(postgres.create_database())


def _seconds_until(command: list[str], word: bytes) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=PIPE) as process:
        assert process.stdout is not None
        if not any(word in line for line in process.stdout):
            raise ChildProcessError(f"{command} ended without printing {word!r}")
        took = time.perf_counter() - began
        process.terminate()
    return took


async def start_up() -> str:
    """Medians of five, with the interpreter's own start. `reach dev` is as a user runs it."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=TOOLS) as folder:
        commands = {
            "reach dev": (["-m", "reach_cli", "dev", "--dir", folder, "--port", "0"], b"is ready"),
            "reach --help": (["-m", "reach_cli", "--help"], b"Commands"),
            "import agent_reach_sdk": (["-c", "import agent_reach_sdk; print('in')"], b"in"),
        }
        times = {
            name: median(_seconds_until(*how) for _ in range(5)) for name, how in commands.items()
        }
    return "; ".join(f"{name}: {seconds:.2f} s" for name, seconds in times.items())


MEASUREMENTS: dict[str, Callable[[], Awaitable[str]]] = {
    "start-up": start_up,
    "watched": watched,
    "agents": agents,
    "queries": queries,
    "queries-postgres": queries_on_postgres,
}


async def main(names: list[str]) -> None:
    for name in names:
        async with asyncio.timeout(PATIENCE_S):
            print(await MEASUREMENTS[name](), flush=True)
    os._exit(0)  # The agents that are left would take long to find that their mesh has gone.


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - MEASUREMENTS.keys():
        sys.exit(f"unknown {min(unknown)!r}; choose from {', '.join(MEASUREMENTS)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(main(sys.argv[1:] or list(MEASUREMENTS)))
