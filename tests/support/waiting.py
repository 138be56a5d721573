"""Waits for a condition with a deadline, never for a fixed time."""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager


def until(condition, timeout=30):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout} s; last value {value!r}"
        time.sleep(0.02)
    return value


async def eventually(condition, timeout=30):
    """The same in a coroutine; `condition` may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"not true within {timeout} s; last value {value!r}"
        await asyncio.sleep(0.02)


def revive(processes):
    """Starts the services that a test left stopped, and waits until all are ready."""
    for process in processes:
        if not process.alive:
            process.start()
    for process in processes:
        process.wait_ready()


@asynccontextmanager
async def running(job):
    task = asyncio.create_task(job)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
