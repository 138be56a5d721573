"""The router's end of the search process.

Loading a model, indexing and ranking would hold Python's lock, and so delay plans, if they ran in
a thread. The process ends when its stdin closes, so it cannot outlive the router.
"""

import asyncio
import os
import sys
from contextlib import suppress
from itertools import count

import msgspec

from agentreach.wire.errors import ReachError
from reach_router.search.messages import LENGTH, Answer, Query, Setup, Update, frame

_ENVIRONMENT = {
    # One small product of matrices is quicker without a pool of spinning threads.
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def restarting() -> ReachError:
    return ReachError("UNAVAILABLE", "search is restarting", retryable=True)


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self.pid = process.pid
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[Answer]] = {}

    @classmethod
    async def start(cls, setup: Setup) -> Child:
        inherited = {name: value for name, value in os.environ.items() if name[:6] != "REACH_"}
        child = cls(
            await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "reach_router.search.worker"),
                env=inherited | _ENVIRONMENT,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
            )
        )
        child._send(setup)
        return child

    def update(self, skills: dict[int, bytes | None]) -> None:
        if skills:
            self._send(Update(skills))

    async def drain(self) -> None:
        with suppress(ConnectionError):  # `listen` reports its end.
            await self._input.drain()

    async def ask(self, text: str, top_k: int, slots: bytes) -> Answer:
        if self._input.is_closing():
            raise restarting()
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self._send(Query(number, text, top_k, slots))
        return await self._waiting[number]

    @property
    def backlog(self) -> int:
        """Searches that are not answered yet, whether or not their callers still wait."""
        return len(self._waiting)

    async def listen(self) -> None:
        """Hands out answers until the process ends."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = LENGTH.unpack(await self._output.readexactly(LENGTH.size))
                answer = msgspec.msgpack.decode(await self._output.readexactly(length), type=Answer)
                if not (waiting := self._waiting.pop(answer.number)).done():
                    waiting.set_result(answer)

    def stop(self) -> None:
        self._input.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_exception(restarting())

    def _send(self, message: Setup | Update | Query) -> None:
        if not self._input.is_closing():
            self._input.write(frame(message))
