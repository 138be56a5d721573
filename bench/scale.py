"""Measures a large mesh and start-up times: `python -m bench.scale [NAME ...]`."""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import uvloop

from agent_reach_sdk import AsyncAgent, AsyncTask
from bench.systems.mesh import SERVICES
from reach_cli.local.mesh import WITHOUT_MODEL, LocalMesh
from tools.programs import TOOLS
from tools.servers import Etcd

AGENTS = 5_000  # with two skills each
IDLE_S = 20.0
WATCHED_TASKS = 10_000
AT_ONCE = 50
PATIENCE_S = 600


@contextmanager
def _mesh() -> Iterator[tuple[LocalMesh, dict[str, psutil.Process]]]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir=TOOLS) as folder,
        Etcd(Path(folder)) as etcd,
        LocalMesh(
            Path(folder), etcd=etcd.address, services=SERVICES, settings=WITHOUT_MODEL
        ) as mesh,
    ):
        pids = {"etcd": etcd.pids[0]} | {each.service: each.pid for each in mesh.processes}
        yield mesh, {name: psutil.Process(pid) for name, pid in pids.items()}


async def _join(
    mesh: LocalMesh, name: str, *handlers: Callable[..., Any], **options: Any
) -> AsyncAgent:
    agent = AsyncAgent(agent_id=name, **options)
    for number, handler in enumerate(handlers):
        agent.skill(f"{name}.skill{number}", scope="read_only", allowed_callers=["*"])(handler)
    await agent.connect(mesh.address, token=mesh.token(name, provides=["*"]))
    if handlers:
        await agent.register()
    return agent


async def _echo(**payload: Any) -> Any:
    return payload


async def agents() -> str:
    """SDK agents, each with its own connections, that do nothing."""
    with _mesh() as (mesh, processes):
        joined: list[AsyncAgent] = []
        for first in range(0, AGENTS, AT_ONCE):
            names = (f"agent{number}" for number in range(first, first + AT_ONCE))
            joined += await asyncio.gather(*(_join(mesh, name, _echo, _echo) for name in names))
        before = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
        await asyncio.sleep(IDLE_S)
        used = {name: sum(each.cpu_times()[:2]) - before[name] for name, each in processes.items()}
        routable_ms = []
        for number in range(9):
            late = await _join(mesh, f"late{number}")
            late.skill(f"late{number}", scope="read_only", allowed_callers=["*"])(_echo)
            began = time.perf_counter()
            await late.register()
            await (await joined[0].invoke_skill(f"late{number}")).wait_result()
            routable_ms.append(1000 * (time.perf_counter() - began))
        mesh.kill()
    shares = ", ".join(f"{name} {seconds / IDLE_S:.0%}" for name, seconds in used.items())
    return (
        f"{AGENTS:,} idle agents: {sum(used.values()) / IDLE_S:.0%} of a core ({shares}); "
        f"from register() to a first result: {median(routable_ms):.0f} ms"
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


def _seconds_until(command: list[str], word: bytes) -> float:
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as process:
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
}


async def main(names: list[str]) -> None:
    for name in names:
        async with asyncio.timeout(PATIENCE_S):
            print(await MEASUREMENTS[name](), flush=True)
    os._exit(0)  # Thousands of agents would take long to find that their mesh has gone.


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - MEASUREMENTS.keys():
        sys.exit(f"unknown {min(unknown)!r}; choose from {', '.join(MEASUREMENTS)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(main(sys.argv[1:] or list(MEASUREMENTS)))
