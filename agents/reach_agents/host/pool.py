"""Worker processes, kept warm for the handler that each has loaded."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from agentreach.wire.errors import ReachError
from reach_agents.host.process import Process
from reach_agents.host.tree import Code

MAX_IDLE_WORKERS = 32
MAX_IDLE_S = 600.0


class Pool:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.imports: Sequence[str] = ()  # what a new worker imports before it is needed
        self._wanted: set[Code] = set()
        # Longest idle first.
        self._idle: dict[Process, tuple[Code, float]] = {}
        self._spare: asyncio.Task[Process] | None = None
        self._all: set[Process] = set()
        self._starting: set[asyncio.Task[Process]] = set()
        # Still loading for a call that has ended.
        self._unclaimed: dict[asyncio.Task[Process], Code] = {}

    async def blank(self) -> Process:
        """A worker that has loaded nothing. The next one is started at once, to be warm."""
        taken, self._spare = self._spare, asyncio.create_task(self._start())
        process = await taken if taken else None
        return process if process and process.alive else await self._start()

    @asynccontextmanager
    async def worker(self, code: Code) -> AsyncIterator[Process]:
        """Kills the worker if the block fails or is cancelled."""
        process = self._take(code) or await self._prepared(code)
        try:
            yield process
        except BaseException:
            process.kill()
            raise
        self._keep(process, code)

    def serve_only(self, codes: set[Code]) -> None:
        """Running calls end on the code that they began with."""
        self._wanted = codes
        self.trim()

    def trim(self) -> None:
        too_old = time.monotonic() - MAX_IDLE_S
        for process, (code, since) in list(self._idle.items()):
            if code not in self._wanted or since < too_old or len(self._idle) > MAX_IDLE_WORKERS:
                del self._idle[process]
                process.kill()

    async def close(self) -> None:
        pending = [*self._starting, *filter(None, [self._spare])]
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for process in self._all:
            process.kill()
        await asyncio.gather(*(process.ended for process in self._all))

    def _take(self, code: Code) -> Process | None:
        for process, (loaded, _) in reversed(self._idle.items()):
            if loaded == code and process.alive:
                del self._idle[process]
                return process
        return None

    def _keep(self, process: Process, code: Code) -> None:
        if process.alive and code in self._wanted:
            self._idle[process] = (code, time.monotonic())
        else:
            process.kill()

    async def _start(self) -> Process:
        process = await Process.start(self.imports)
        self._all.add(process)
        process.ended.add_done_callback(lambda _: self._all.discard(process))
        return process

    async def _prepared(self, code: Code) -> Process:
        async def prepare() -> Process:
            process = await self.blank()
            try:
                await process.load(self.root, code)
            except ReachError:
                process.kill()
                raise
            return process

        def keep(task: asyncio.Task[Process]) -> None:
            if self._unclaimed.pop(task, None) and not (task.cancelled() or task.exception()):
                self._keep(task.result(), code)

        if starting := next((task for task, its in self._unclaimed.items() if its == code), None):
            del self._unclaimed[starting]
        else:
            self._starting.add(starting := asyncio.create_task(prepare()))
            starting.add_done_callback(self._starting.discard)
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            # Otherwise a handler that imports for longer than its timeout could never run.
            self._unclaimed[starting] = code
            starting.add_done_callback(keep)
            raise
