"""The closed loop: each of N callers sends its next task when its last is answered."""

import asyncio
import itertools
import json
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psutil

from bench.systems import Client, Payload

STALL_LIMIT_S = 120.0

_numbers = itertools.count(10**9)


@dataclass(frozen=True)
class Sample:
    in_flight: int
    tasks_per_s: float
    p50_ms: float
    p99_ms: float
    cpu_us_per_task: dict[str, float]


def _payload(text: str) -> Payload:
    """No two are alike, so that an answer to another call is a wrong answer."""
    return {"number": next(_numbers), "region": "south", "weeks": [1, 2, 3], "text": text}


FIELDS = tuple(_payload(""))
_EMPTY_BYTES = len(json.dumps(_payload(""), separators=(",", ":")))


def _check(payload: Payload, answer: object) -> None:
    if answer != payload:
        raise RuntimeError(f"sent {payload!r:.300}, and got {answer!r:.300}")


async def drive(client: Client, in_flight: int, more: Callable[[], bool]) -> list[float]:
    """Returns each call's latency in seconds, once the system has settled."""
    latencies: list[float] = []
    text = "x" * (client.payload_bytes - _EMPTY_BYTES)

    def call_from_thread() -> None:
        while more():
            payload, sent = _payload(text), time.perf_counter()
            answer = client.echo(payload)
            latencies.append(time.perf_counter() - sent)
            _check(payload, answer)

    async def call_in_turn() -> None:
        while more():
            payload, sent = _payload(text), time.perf_counter()
            answer = await client.echo(payload)
            latencies.append(time.perf_counter() - sent)
            _check(payload, answer)

    if client.blocks:
        with ThreadPoolExecutor(in_flight) as threads:
            started = [threads.submit(call_from_thread) for _ in range(in_flight)]
            await asyncio.gather(*map(asyncio.wrap_future, started))
    else:
        await asyncio.gather(*(call_in_turn() for _ in range(in_flight)))
    if client.settle:
        await client.settle()
    return latencies


async def prime(client: Client, in_flight: int) -> None:
    calls = itertools.count()
    async with asyncio.timeout(STALL_LIMIT_S):
        await drive(client, in_flight, lambda: next(calls) <= client.priming_calls)


async def measure(
    client: Client, in_flight: int, seconds: float, pids: Mapping[str, int]
) -> Sample:
    cpu_before = {name: _cpu_s(pid) for name, pid in pids.items()}
    started = time.perf_counter()
    async with asyncio.timeout(seconds + STALL_LIMIT_S):
        latencies = await drive(client, in_flight, lambda: time.perf_counter() < started + seconds)
    elapsed, count = time.perf_counter() - started, len(latencies)
    cpu = {name: (_cpu_s(pid) - cpu_before[name]) * 1e6 / count for name, pid in pids.items()}
    latencies.sort()
    p50_ms, p99_ms = (1000 * latencies[math.ceil(share * count) - 1] for share in (0.5, 0.99))
    return Sample(in_flight, count / elapsed, p50_ms, p99_ms, cpu)


def _cpu_s(pid: int) -> float:
    """User and system time, with that of its children, running or ended."""
    root, total = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
