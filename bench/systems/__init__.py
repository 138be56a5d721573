"""The systems that are measured. Each module has the three functions of `System`."""

import importlib
import json
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

from tools.daemons import Daemon

ROOT = Path(__file__).resolve().parents[2]
CHUNK = "token "

Config = dict[str, Any]
Payload = dict[str, Any]


@dataclass
class Site:
    """One deployment. `config` starts as the row's options, and reaches the worker and caller."""

    directory: Path
    config: Config
    cleanup: ExitStack
    # The processes whose CPU time counts, with their children.
    pids: dict[str, int | None] = field(default_factory=dict)

    def run(self, name: str, *command: str | Path, **popen_options: Any) -> Daemon:
        daemon = Daemon(command, self.directory / f"{name}.log", **popen_options)
        self.pids[name] = self.cleanup.enter_context(daemon).pid
        return daemon

    def start_worker(self) -> Daemon:
        return self.run("worker", *self.command("worker"), cwd=ROOT)

    def command(self, role: str) -> list[str]:
        # In a file, because the config holds tokens and a command line is public.
        path = self.directory / f"{role}.json"
        path.write_text(json.dumps(self.config | {"pids": self.pids}))
        return [sys.executable, "-m", "bench.process", role, str(path)]


@dataclass
class Client:
    echo: Callable[[Payload], Any]  # a coroutine function, unless it `blocks`
    # Returns once the system has done all the work of the calls so far. The clock runs meanwhile.
    settle: Callable[[], Awaitable[None]] | None = None
    # Calls to make before the warm-up, where it takes that many to touch everything.
    priming_calls: int = 0
    blocks: bool = False
    payload_bytes: int = 250


class System(Protocol):
    def deploy(self, site: Site) -> None:
        """Starts the servers and the worker, and returns when calls can be made."""

    async def serve(self, config: Config) -> None:
        """The worker process."""

    def connect(self, config: Config) -> AbstractAsyncContextManager[Client]:
        """In the caller process."""


def load(name: str) -> System:
    return cast(System, importlib.import_module(f"{__name__}.{name}"))
