"""One worker process, as the host sees it."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from agentreach.wire import jsontext
from agentreach.wire.errors import ReachError
from reach_agents.environment import without_mesh
from reach_agents.host import frames
from reach_agents.host.frames import Frame
from reach_agents.host.tree import Code

LOAD_TIMEOUT_S = 60.0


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
        environment = without_mesh()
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
        except EOFError, OSError:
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
