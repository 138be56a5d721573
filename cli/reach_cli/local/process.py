"""One service as a child process that cannot outlive its parent."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentreach.wire.errors import ReachError

START_TIMEOUT_S = 60.0
STOP_TIMEOUT_S = 12.0


class ServiceProcess:
    def __init__(self, service: str, port: int, settings: Mapping[str, str], log: Path) -> None:
        self.service = service
        self.address = f"127.0.0.1:{port}"
        self.metrics_address = f"127.0.0.1:{port + 1}"
        self.log = log
        self.settings = {"REACH_PORT": str(port), "REACH_METRICS_PORT": str(port + 1), **settings}
        # Files that the process keeps open, such as a lock that says it is still running.
        self.inherited_fds: tuple[int, ...] = ()
        self._child: subprocess.Popen[bytes] | None = None
        self._log_offset = 0

    @property
    def pid(self) -> int:
        assert self._child is not None
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def start(self) -> None:
        """Returns at once. Call it again to restart a process that has ended."""
        self.wait_stopped()
        with self.log.open("ab") as log:
            self._log_offset = log.tell()
            self._child = subprocess.Popen(
                # -P: a file in the user's folder must not shadow a module.
                [sys.executable, "-P", "-m", f"reach_{self.service}"],
                env={**os.environ, **self.settings, "REACH_EXIT_WITH_STDIN": "true"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self.inherited_fds,
                # Ctrl-C reaches only the parent, which stops the services in order.
                start_new_session=True,
            )

    def wait_ready(self) -> None:
        wait_until_ready([self])

    def logged(self, name: str) -> dict[str, Any] | None:
        return next((event for event in self.events() if event["event"] == name), None)

    def failure(self) -> ReachError:
        """Why it has ended, or is not ready."""
        if event := self.logged("fatal") or (self.alive and self.logged("store_lost")):
            reason = event.get("reason", "STORE_UNAVAILABLE")
            return ReachError(reason, f"the {self.service} service: {event['message']}")
        what = "is not ready" if self.alive else "has ended"
        last_line = self.log.read_bytes()[self._log_offset :].rstrip().rpartition(b"\n")[2]
        if last_line and not last_line.startswith(b"{"):  # It crashed before it could log.
            what += f" ({last_line.decode(errors='replace')})"
        return ReachError("UNAVAILABLE", f"the {self.service} service {what}; see {self.log}")

    def events(self) -> Iterator[dict[str, Any]]:
        """What it has logged since it last started."""
        with self.log.open("rb") as log:
            log.seek(self._log_offset)
            for line in log:
                if line.startswith(b'{"time"') and line.endswith(b"\n"):
                    yield json.loads(line)

    def terminate(self) -> None:
        if self._child is not None:
            self._child.terminate()

    def wait_stopped(self) -> None:
        """Kills it if it takes too long."""
        if self._child is None:
            return
        try:
            self._child.communicate(timeout=STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.communicate()
        self._child = None

    def stop(self) -> None:
        self.terminate()
        self.wait_stopped()

    def kill(self) -> None:
        if self._child is not None:
            self._child.kill()
        self.wait_stopped()


def wait_until_ready(
    processes: Sequence[ServiceProcess], store_patience_s: float = START_TIMEOUT_S
) -> None:
    """Fails as soon as one ends, or has gone `store_patience_s` without reaching its store."""
    deadlines = dict.fromkeys(processes, time.monotonic() + START_TIMEOUT_S)
    while deadlines:
        time.sleep(0.02)
        for process, deadline in list(deadlines.items()):
            if process.logged("ready"):
                del deadlines[process]
            elif not process.alive or time.monotonic() > deadline:
                raise process.failure()
            elif process.logged("store_lost") and not process.logged("store_found"):
                deadlines[process] = min(deadline, time.monotonic() + store_patience_s)
