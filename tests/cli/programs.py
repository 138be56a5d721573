"""Runs `reach` and agents as real processes, and knows what they started."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import until

ROOT = Path(__file__).resolve().parents[2]
REACH = str(Path(sys.executable).with_name("reach"))


class Program:
    """Its stdout and stderr go to one file. Leaving the block kills it."""

    def __init__(self, command, log, env=None, **options):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
                **options,
            )
        self.descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        until(lambda: text in self.output or self.process.poll() is not None, 120)
        assert text in self.output, self.output
        self._note_descendants()

    def wait(self):
        until(lambda: self._note_descendants() or self.process.poll() is not None, 150)
        return self.process.returncode

    def survivors(self):
        return [process for process in self.descendants if _is_running(process)]

    def _note_descendants(self):
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            if self.process.poll() is None:
                self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))
                self.process.wait(0.2)  # Listing processes is too costly to do without a pause.


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
