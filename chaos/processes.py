"""The processes of a run, and a supervisor that restarts them as Kubernetes would."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec

from chaos.roles import Role
from reach_cli.local.mesh import LocalMesh
from reach_cli.local.process import ServiceProcess
from tools.daemons import Daemon

PATIENCE_S = 180.0
POLL_S = 0.05


def wait_for[T](
    what: str,
    condition: Callable[[], T | None],
    timeout_s: float = PATIENCE_S,
    poll_s: float = POLL_S,
) -> T:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:.0f} s for {what}")
        time.sleep(poll_s)
    return value


class AgentProcess(Daemon):
    def __init__(self, mesh: LocalMesh, role: Role) -> None:
        agent_id = role.agent_id or role.name
        token = mesh.token(agent_id, provides=["*"])
        self.role = msgspec.structs.replace(role, agent_id=agent_id, token=token)
        self.log = mesh.directory / "logs" / f"{role.name}.log"
        role_file = mesh.directory / f"{role.name}.json"
        role_file.write_bytes(msgspec.json.encode(self.role))
        command = [sys.executable, "-m", "chaos.agent", str(role_file)]
        super().__init__(command, self.log, cwd=Path(__file__).parent.parent)


Process = ServiceProcess | AgentProcess


def name_of(process: Process) -> str:
    return process.log.stem


def send(process: Process, number: signal.Signals) -> None:
    if process.alive and (pid := process.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Supervisor:
    """Restarts what ends by itself. A process is left alone while a fault has hold of it."""

    def __init__(self) -> None:
        self._holds: dict[Process, threading.Lock] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def keep(self, process: Process) -> None:
        self._holds[process] = threading.Lock()

    @contextmanager
    def holding(self, process: Process) -> Iterator[None]:
        """The process runs at the start, and is running or starting again at the end."""
        with self._holds[process]:
            _revive(process)
            yield
            _revive(process)

    @contextmanager
    def down(self, process: Process, number: signal.Signals = signal.SIGKILL) -> Iterator[None]:
        with self.holding(process):
            send(process, number)
            wait_for(f"{name_of(process)} to end", lambda: not process.alive)
            yield

    @contextmanager
    def frozen(self, process: Process) -> Iterator[None]:
        with self.holding(process):
            send(process, signal.SIGSTOP)
            try:
                yield
            finally:
                send(process, signal.SIGCONT)

    def _watch(self) -> None:
        while not self._stopping.wait(2 * POLL_S):
            for process, hold in list(self._holds.items()):
                if hold.acquire(blocking=False):
                    try:
                        _revive(process)
                    finally:
                        hold.release()


def _revive(process: Process) -> None:
    if not process.alive:
        process.start()
