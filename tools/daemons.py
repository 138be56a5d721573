"""Runs another project's server so that it cannot outlive the process that started it."""

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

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

    def check(self) -> None:
        """Raises, with the end of its log, unless it is running."""
        if self._child is None or self._child.poll() is not None:
            log = self._log.read_text(errors="replace")[-2000:]
            raise ChildProcessError(f"{self._command[0]} has ended:\n{log}")

    def stop(self) -> None:
        if self._child is not None:
            self._child.send_signal(self._signal)
            self._child.communicate()
            self._child = None
