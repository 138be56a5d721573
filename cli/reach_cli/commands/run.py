"""`reach run`."""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
import watchfiles

from reach_cli import options
from reach_cli.local.signals import interrupt_on_stop_signals
from reach_cli.terminal import Styled, note

TICK_MS = 100


class _Generation:
    """One run of the file. It drains and ends when told to, or when this process dies."""

    def __init__(self, file: Path) -> None:
        self._ready, ready = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._stopping = False
        self.process = subprocess.Popen(
            # -B: bytecode is dated to the second, and would hide a second save within it.
            [sys.executable, "-P", "-B", "-m", "reach_cli.runner", file, str(ready), str(lifeline)],
            stdin=subprocess.DEVNULL,
            pass_fds=(ready, lifeline),
            start_new_session=True,
        )
        os.close(ready)
        os.close(lifeline)

    @property
    def is_serving(self) -> bool:
        if self._stopping or not select.select([self._ready], [], [], 0)[0]:
            return False
        return os.read(self._ready, 1) != b""

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            os.close(self._ready)
            os.close(self._lifeline)


def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Python that defines an Agent.")],
    reload: Annotated[
        bool, typer.Option("--reload", help="Start afresh when Python in its folder changes.")
    ] = False,
) -> None:
    """On a reload the old code finishes its tasks, and serves until the new code has registered."""
    if not file.is_file():
        raise options.invalid(f"{file} is not a file; `reach init` writes one to start from")
    interrupt_on_stop_signals()
    generations = [_Generation(file)]
    try:
        with suppress(KeyboardInterrupt):
            if not reload:
                raise typer.Exit(generations[0].process.wait() and 1)
            _reload_on_change(file, generations)
    finally:
        for generation in generations:
            generation.stop()
        for generation in generations:
            generation.process.wait()


def _reload_on_change(file: Path, generations: list[_Generation]) -> None:
    serving: _Generation | None = None
    starting: _Generation | None = generations[0]
    for changed in _saves(file.resolve().parent):
        generations[:] = [each for each in generations if each.process.poll() is None]
        if starting and starting.is_serving:
            if serving:
                serving.stop()
            serving, starting = starting, None
        elif starting and starting not in generations:
            starting.stop()
            starting = None
            still = "the last version still serves; " if serving in generations else ""
            note(Styled(f"{file} did not start:", "yellow"), f"{still}waiting for a change")
        if changed:
            note(Styled("reloading", "cyan"), str(file))
            if starting:
                starting.stop()
            generations.append(starting := _Generation(file))


def _saves(folder: Path) -> Iterator[bool]:
    """Says at every tick whether Python was saved."""
    for changes in watchfiles.watch(
        folder,
        watch_filter=watchfiles.PythonFilter(),
        rust_timeout=TICK_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        yield bool(changes)
