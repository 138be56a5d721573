"""Worker processes, kept warm for the handler that each has loaded."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_agents.host import frames
from reach_agents.host.frames import Frame
from reach_agents.host.tree import Code

LOAD_TIMEOUT_S = 60.0
MAX_IDLE_WORKERS = 32
MAX_IDLE_S = 600.0


class Process:
    """The leader of a process group, which is killed as a whole."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        lifeline: int,
    ) -> None:
        self._process = process
        self._reader, self._writer = streams
        self._lifeline = lifeline
        self.alive = True
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, imports: Sequence[str]) -> Self:
        ours, theirs = socket.socketpair()
        their_end, lifeline = os.pipe()
        # Without an address or `reach dev`'s folder, the SDK finds no stored token either.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("REACH_")}
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "reach_agents.host.worker"),
                *(str(theirs.fileno()), str(their_end), *imports),
                stdin=asyncio.subprocess.DEVNULL,
                env=environment | {"REACH_DEV_DIR": os.devnull},
                pass_fds=(theirs.fileno(), their_end),
                start_new_session=True,
            )
            streams = await asyncio.open_connection(sock=ours, limit=frames.MAX_FRAME_BYTES)
        except BaseException:
            ours.close()
            os.close(lifeline)
            raise
        finally:
            theirs.close()
            os.close(their_end)
        return cls(process, streams, lifeline)

    def send(self, frame: Frame) -> None:
        if self.alive:
            self._writer.write(jsontext.dumps(frame).encode() + b"\n")

    async def receive(self) -> Frame:
        try:
            return frames.decode(await self._reader.readuntil())
        except (EOFError, OSError):
            await asyncio.wait([self.ended], timeout=1)
        self.kill()
        status = await asyncio.shield(self.ended)
        how = f"by signal {-status}" if status < 0 else f"with status {status}"
        raise ReachError("SKILL_ERROR", f"the handler's process ended {how} before it answered")

    async def load(self, root: Path, code: Code) -> Frame:
        """Returns the skill's name and what each operation's signature declares."""
        order = {"root": str(root), "file": str(code.file), "name": code.name}
        self.send(
            {"load": order | {"operations": code.operations, "from_config": code.from_config}}
        )
        try:
            async with asyncio.timeout(LOAD_TIMEOUT_S):
                reply = await self.receive()
        except (TimeoutError, ReachError) as error:
            self.kill()
            late = f"importing it took over {LOAD_TIMEOUT_S:.0f} s"
            cause = error.message if isinstance(error, ReachError) else late
            raise ReachError("SKILL_ERROR", f"{code.file}: {cause}") from None
        loaded: Frame = outcome(reply)
        return loaded

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _watch(self) -> int:
        try:
            return await self._process.wait()
        finally:
            self.kill()  # What it started may still hold its socket open.
            self._writer.close()
            os.close(self._lifeline)


def outcome(frame: Frame) -> Any:
    if "failed" in frame:
        raise ReachError(**frame["failed"])
    return frame["done"]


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
