"""`reach demo`."""

import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, closing, redirect_stderr
from pathlib import Path
from typing import Annotated

import typer

from reach_agents.environment import forget_mesh
from reach_cli import options
from reach_cli.demo.stage import Analyst, throwaway_etcd
from reach_cli.demo.story import Story
from reach_cli.local.mesh import WITHOUT_MODEL, LocalMesh
from reach_cli.local.signals import interrupt_on_stop_signals
from reach_cli.output import elapsed
from reach_cli.terminal import Styled, say

ANALYSTS = ("analyst-1", "analyst-2", "analyst-3")


def demo(
    etcd_program: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Start this etcd, instead of using the embedded store."),
    ] = None,
) -> None:
    """It runs on loopback, and leaves no process or file behind."""
    program = None
    if etcd_program is not None and not (program := shutil.which(etcd_program)):
        raise options.invalid(f"--etcd-program: {etcd_program!r} is not a program")
    forget_mesh()
    interrupt_on_stop_signals()
    say(Styled("Agent-Reach:", "bold"), "agents ask for a skill, and the mesh finds who does it.")
    started = time.monotonic()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-demo-")))
        etcd = program and stack.enter_context(throwaway_etcd(Path(program), directory))
        mesh = LocalMesh(directory, etcd=etcd, settings=WITHOUT_MODEL)
        stack.callback(mesh.kill)
        analysts = {}
        for name in ANALYSTS:
            analyst = Analyst(name, mesh.address, mesh.token(name, provides=["sales.*"]), directory)
            analysts[name] = stack.enter_context(closing(analyst))
        mesh.start()
        services = ", ".join(process.service for process in mesh.processes)
        store = f"etcd at {etcd}" if etcd else "the embedded store"
        took = elapsed((time.monotonic() - started) * 1000)
        say(Styled(f"Started {services} on {store} in {took}.", "dim"))
        os.environ.update(mesh.env)
        with chdir(directory), redirect_stderr(sys.stdout):
            Story(analysts).tell()
    say()
    say("That mesh is gone again.", Styled("reach dev", "cyan"), "starts one for your own agents.")
