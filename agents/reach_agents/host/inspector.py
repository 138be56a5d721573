"""Imports every handler once, to check it and to read what it declares."""

import asyncio
from collections import deque
from pathlib import Path

from agentreach.wire.errors import ReachError
from reach_agents.host.frames import Frame
from reach_agents.host.pool import Pool
from reach_agents.host.process import Process
from reach_agents.host.tree import Code

PATIENCE_S = 2.0  # An import that takes longer goes on in the background.
MAX_IMPORTERS = 4


class Inspector:
    """One process takes the handlers in turn, since a tree may have hundreds.

    Another starts only when that one is held up.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # By file: the last that loaded, which stands in while a newer one is being imported.
        self.loaded: dict[Path, tuple[Code, Frame]] = {}
        # Tried again only once saved again.
        self.broken: dict[Code, str] = {}
        self.has_news = False  # since `inspect` last returned
        self._waiting: deque[Code] = deque()
        self._importing: dict[Code, Process] = {}
        self._importers: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._importing)

    async def inspect(self, codes: list[Code]) -> None:
        """Returns when all are imported, or only slow ones are left."""
        wanted, files = set(codes), {code.file for code in codes}
        self.loaded = {file: each for file, each in self.loaded.items() if file in files}
        self.broken = {code: why for code, why in self.broken.items() if code in wanted}
        for code in self._importing.keys() - wanted:
            self._importing.pop(code).kill()
        known = {*self.broken, *self._importing, *(code for code, _ in self.loaded.values())}
        self._waiting = deque(code for code in codes if code not in known)
        if not all(code.from_config for code in codes):
            self._pool.imports = ["agent_reach_sdk._schemas"]
        while self._waiting and len(self._importers) < MAX_IMPORTERS:
            self._importers.add(importer := asyncio.create_task(self._import_in_turn()))
            importer.add_done_callback(self._importers.discard)
            left = None
            while not importer.done() and left != (left := len(self._waiting)):
                await asyncio.wait([importer], timeout=PATIENCE_S)
            if importer.done():
                importer.result()
        self.has_news = False

    async def finish(self) -> None:
        await asyncio.gather(*self._importers)

    async def close(self) -> None:
        for importer in self._importers:
            importer.cancel()
        await asyncio.gather(*self._importers, return_exceptions=True)

    async def _import_in_turn(self) -> None:
        process: Process | None = None
        try:
            while self._waiting:
                if process and process.alive:
                    await self._import(process, self._waiting.popleft())
                else:
                    process = await self._pool.blank()
        finally:
            if process:
                process.kill()

    async def _import(self, process: Process, code: Code) -> None:
        self._importing[code] = process
        result: Frame | ReachError
        try:
            result = await process.load(self._pool.root, code)
        except ReachError as error:
            result = error
        if self._importing.get(code) is not process:  # It was saved again meanwhile.
            return
        del self._importing[code]
        self.has_news = True
        if isinstance(result, ReachError):
            self.broken[code] = result.message
            self.loaded.pop(code.file, None)
        else:
            self.loaded[code.file] = (code, result)
