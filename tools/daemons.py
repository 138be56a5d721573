"""Runs another project's server so that it cannot outlive the process that started it."""

import http.client
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

START_TIMEOUT_S = 90.0

# The shell becomes the server, and leaves behind a watcher that signals the process group when
# standard input closes. That happens however the parent ends, SIGKILL included.
_WATCHED = 'exec 3<&0; (read -r _ <&3; kill -s "$0" 0) & exec "$@" 3<&- </dev/null'


class Daemon:
    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        stop_signal: signal.Signals = signal.SIGKILL,
        **popen_options: Any,
    ) -> None:
        self._command = command
        self._log = log
        self._signal = stop_signal
        self._options = popen_options
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    @property
    def alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def start(self) -> None:
        self.stop()
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                ["sh", "-c", _WATCHED, self._signal.name.removeprefix("SIG"), *self._command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._options,
            )

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Raises, with the end of the log, if the server ends or takes too long."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.alive and time.monotonic() < deadline:
            if ready():
                return
            time.sleep(0.02)
        log = self._log.read_text(errors="replace")[-2000:]
        raise ChildProcessError(f"{self._command[0]} did not become ready:\n{log}")

    def stop(self) -> None:
        if self._child is not None:
            self._child.send_signal(self._signal)
            self._child.communicate()
            self._child = None


def ask_http(address: str, path: str, post_json: str | None = None) -> bytes | None:
    """The body of a successful answer from HOST:PORT, else None. It never uses a proxy."""
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        try:
            method = "GET" if post_json is None else "POST"
            connection.request(method, path, post_json, {"content-type": "application/json"})
            response = connection.getresponse()
            return response.read() if response.status < 300 else None
        except OSError, http.client.HTTPException:
            return None


def accepts(loopback_port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", loopback_port)) == 0
