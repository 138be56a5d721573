"""What lets plain threads use code that lives on an event loop."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

from agentreach.wire.errors import ReachError

_starting = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_forked = False


def background_loop() -> asyncio.AbstractEventLoop:
    """The one loop of all `Agent`s. With several, gRPC wakes each for the others' events."""
    global _loop
    with _starting:
        if _loop is None:
            if sys.platform == "win32":
                _loop = asyncio.new_event_loop()
            else:
                import uvloop

                _loop = uvloop.new_event_loop()
                os.register_at_fork(after_in_child=_note_fork)
            threading.Thread(target=_loop.run_forever, name="agent-reach", daemon=True).start()
        return _loop


def _note_fork() -> None:
    global _forked
    _forked = True


def check_may_block(loop: asyncio.AbstractEventLoop) -> None:
    """Refuses a wait that could never end."""
    if _forked:
        message = "gRPC does not survive fork; start processes with the 'spawn' method"
        raise ReachError("INVALID_ARGUMENT", message)
    if asyncio._get_running_loop() is loop:
        message = "an `async def` handler cannot make blocking calls; await ctx.invoke_skill(...)"
        raise ReachError("INVALID_ARGUMENT", message)


def run[T](loop: asyncio.AbstractEventLoop, job: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine on the loop and waits for it. Ctrl-C cancels it."""
    try:
        check_may_block(loop)
        future = asyncio.run_coroutine_threadsafe(job, loop)
    except BaseException:
        job.close()
        raise
    try:
        return future.result()
    finally:
        future.cancel()


class Latch[T]:
    """A future for one waiting thread, at a fraction of the cost of the standard one."""

    __slots__ = ("_abandoned", "_lock", "_value")

    def __init__(self) -> None:
        self._abandoned = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def done(self) -> bool:
        return self._abandoned

    def set_result(self, value: T, /) -> None:
        self._value = value
        self._lock.release()

    def result(self) -> T:
        try:
            self._lock.acquire()
        finally:
            self._abandoned = True
        return self._value


class Threads:
    """A thread for every job at once, used from the loop alone.

    ThreadPoolExecutor has a fixed size, which handlers that wait for nested calls would
    exhaust, and its threads hold up the exit of the process.
    """

    def __init__(self, spare: int) -> None:
        """Keeps up to `spare` idle threads."""
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._idle = 0
        self._spare = spare

    def start(self, job: Callable[[], object]) -> None:
        if self._idle:
            self._idle -= 1
        else:
            threading.Thread(target=self._work, name="agent-reach-handler", daemon=True).start()
        self._jobs.put(job)

    def job_ended(self) -> None:
        if self._idle < self._spare:
            self._idle += 1
        else:
            self._jobs.put(None)

    def close(self) -> None:
        for _ in range(self._idle):
            self._jobs.put(None)
        self._idle = self._spare = 0

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # An idle thread must not keep a payload alive.
