"""Runs the two halves of a stream, or any jobs that stand and fall together."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def first_to_end(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one ends, stops the others, and raises what that one raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
