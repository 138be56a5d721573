"""`reach dev`."""

import fcntl
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from agentreach.wire.credentials import dev_dir
from reach_cli import options
from reach_cli.local.keys import write_private
from reach_cli.local.mesh import PORT_COUNT, LocalMesh
from reach_cli.local.ports import first_in_use, free_block
from reach_cli.local.process import STOP_TIMEOUT_S
from reach_cli.local.signals import interrupt_on_stop_signals
from reach_cli.output import print_facts, print_table
from reach_cli.terminal import Styled, note, say

DEFAULT_PORT = 7700
# A client takes the lock for an instant, to learn whether the mesh is running.
LOCK_PATIENCE_S = 0.5
STORE_PATIENCE_S = 3.0  # for an etcd that was started a moment before
WATCH_INTERVAL_S = 0.2
RESTART_INTERVAL_S = 5.0  # for a service that keeps dying


def dev(
    directory: Annotated[
        Path | None,
        typer.Option("--dir", metavar="D", help="Its data and logs. Default: ~/.agent-reach/dev."),
    ] = None,
    etcd: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use this etcd, not the embedded store.")
    ] = None,
    database: Annotated[
        str | None, typer.Option(metavar="URL", help="Use this PostgreSQL instead of SQLite.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65536 - PORT_COUNT,
            metavar="N",
            help=f"The first of {PORT_COUNT} ports; 0 picks free ones. "
            f"Default: as last time, else {DEFAULT_PORT}.",
        ),
    ] = None,
) -> None:
    """It listens on loopback only, keeps its data between runs, and stops with Ctrl-C."""
    directory = (directory or dev_dir()).expanduser().resolve()
    env_file = directory / "env"
    _prepare(directory, env_file)
    interrupt_on_stop_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.enter_context(_holding(directory / "lock", LOCK_PATIENCE_S))
        env_file.unlink(missing_ok=True)
        # The services inherit this one, so those of a killed `reach dev` are waited for.
        running = stack.enter_context(_holding(directory / "services.lock", STOP_TIMEOUT_S))
        first_port = _choose_port(port, directory / "first-port")
        mesh = LocalMesh(directory, etcd=etcd, database=database, first_port=first_port)
        for process in mesh.processes:
            process.inherited_fds = (running,)
        stack.callback(mesh.stop)
        mesh.start(STORE_PATIENCE_S)
        write_private(directory / "first-port", b"%d\n" % first_port)
        stack.callback(env_file.unlink, missing_ok=True)
        write_private(env_file, _exports(mesh).encode())
        _welcome(mesh, env_file)
        _keep_alive(mesh)


def _prepare(directory: Path, env_file: Path) -> None:
    """A folder that holds other things keeps its mode, and none of them is replaced."""
    os.umask(0o077)
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        directory.chmod(0o700)
    if env_file.exists() and not (
        env_file.is_file() and b"REACH_ADDRESS=" in env_file.read_bytes()
    ):
        raise options.invalid(f"{env_file} was not written by `reach dev`; choose another --dir")


@contextmanager
def _holding(path: Path, patience_s: float) -> Iterator[int]:
    deadline = time.monotonic() + patience_s
    with path.open("ab") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                message = f"`reach dev` is already running in {path.parent}"
                raise options.invalid(f"{message}; stop it, or give this one its own --dir")
            time.sleep(0.02)
        yield lock.fileno()


def _choose_port(asked: int | None, record: Path) -> int:
    """Prefers the last run's ports, so that its agents find the mesh again."""
    try:
        last = int(record.read_text())
    except FileNotFoundError, ValueError:
        last = 0
    if asked == 0:
        return last if last and not first_in_use(last, PORT_COUNT) else free_block(PORT_COUNT)
    first = asked or last or DEFAULT_PORT
    if busy := first_in_use(first, PORT_COUNT):
        raise options.invalid(
            f"port {busy} is in use or not permitted, and the mesh needs {first} to "
            f"{first + PORT_COUNT - 1}; choose others with --port N, or --port 0 for free ones"
        )
    return first


def _exports(mesh: LocalMesh) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in mesh.env.items())


def _welcome(mesh: LocalMesh, env_file: Path) -> None:
    say(Styled("Agent-Reach is ready.", "green"))
    print_facts({"  gRPC": mesh.address, "  HTTP": mesh.http_url, "  data": str(mesh.directory)})
    source = f"source {shlex.quote(str(env_file))}"
    steps = {
        "python my_agent.py": "an agent that calls connect() finds this mesh",
        "reach get skills": "see what is on offer",
        "reach call SKILL --payload '{}'": "call it",
    }
    say()
    if mesh.directory == dev_dir().resolve():
        say("Next, in another terminal:")
        steps[source] = "for curl and other languages"
    else:
        say("Next, in another terminal, run", Styled(source, "cyan"), "and then:")
    print_table((), ((Styled(f"  {step}", "cyan"), why) for step, why in steps.items()))
    say()
    say("The console; this link signs you in for a day:")
    say(Styled(f"  {mesh.console_link}", "dim"))
    say()
    say(Styled("Ctrl-C stops it. Documents, tasks and the audit trail are kept.", "dim"))


def _keep_alive(mesh: LocalMesh) -> NoReturn:
    not_before = dict.fromkeys(mesh.processes, 0.0)
    while True:
        time.sleep(WATCH_INTERVAL_S)
        for process in mesh.processes:
            if not process.alive and time.monotonic() >= not_before[process]:
                not_before[process] = time.monotonic() + RESTART_INTERVAL_S
                why = process.failure()
                process.start()
                note(Styled(f"restarting the {process.service}:", "yellow"), why.message)
