"""Real etcd and PostgreSQL on free loopback ports. They end with the process that made them."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import psycopg

from reach_cli.local.ports import free_block
from tools.daemons import Daemon, ask_http
from tools.programs import TOOLS, find


class Etcd:
    """`tls` is (CA file, certificate file, key file); clients must then show a certificate."""

    def __init__(
        self, directory: Path, members: int = 1, tls: tuple[Path, Path, Path] | None = None
    ) -> None:
        first = free_block(3 * members)
        clients, peers, self._health = (
            [f"127.0.0.1:{first + 3 * member + offset}" for member in range(members)]
            for offset in range(3)
        )
        self.address = ",".join(clients)
        cluster = ",".join(f"m{member}=http://{peer}" for member, peer in enumerate(peers))
        scheme, security = "http", []
        if tls:
            ca, certificate, key = tls
            scheme = "https"
            security = [f"--trusted-ca-file={ca}", "--client-cert-auth"]
            security += [f"--cert-file={certificate}", f"--key-file={key}"]
        self._members = [
            Daemon(
                [
                    find("etcd"),
                    f"--name=m{member}",
                    f"--data-dir={directory}/m{member}",
                    f"--listen-client-urls={scheme}://{clients[member]}",
                    f"--advertise-client-urls={scheme}://{clients[member]}",
                    f"--listen-peer-urls=http://{peers[member]}",
                    f"--initial-advertise-peer-urls=http://{peers[member]}",
                    f"--listen-metrics-urls=http://{self._health[member]}",
                    f"--initial-cluster={cluster}",
                    *security,
                ],
                Path(directory, f"m{member}.log"),
            )
            for member in range(members)
        ]

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.push(self)
            for member in range(len(self._members)):
                self.start(member)
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for member in self._members:
            member.stop()

    @property
    def pids(self) -> list[int | None]:
        """One for each member; None for one that is down."""
        return [member.pid for member in self._members]

    def kill(self, member: int = 0) -> None:
        self._members[member].stop()

    def start(self, member: int = 0) -> None:
        """Waits until the running members serve, if they are enough for a quorum."""
        self._members[member].start()
        running = [index for index, pid in enumerate(self.pids) if pid]
        if len(running) > len(self._members) / 2:
            for index in running:
                self._members[index].wait_until(partial(self._healthy, index))

    def _healthy(self, member: int) -> bool:
        return b'"true"' in (ask_http(self._health[member], "/health") or b"")


def postgres_in(home: Path) -> tuple[list[str], Path]:
    """The prefix of a PostgreSQL command that works in `home`, and the folder of its programs.

    It refuses to run as root. Root therefore gives `home` to `nobody`, with a copy of any unpacked
    programs, since no other user may be able to reach the checkout.
    """
    programs = find("postgres").parent
    if os.geteuid() != 0:
        return [], programs
    if programs.is_relative_to(TOOLS):
        if not (home / "programs").exists():
            shutil.copytree(programs.parent, home / "programs", symlinks=True)
        programs = home / "programs" / "bin"
    subprocess.run(["chown", "-R", "nobody", home], check=True)
    nobody = pwd.getpwnam("nobody")
    # Popen's `user` would fork this process, which gRPC can crash.
    ids = [f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
    return [shutil.which("setpriv") or "setpriv", *ids], programs


class Postgres:
    def __init__(self, directory: Path) -> None:
        self._directory = Path(directory)
        self._numbers = itertools.count(1)
        self.port = free_block(1)

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            home = self._directory
            if os.geteuid() == 0:  # `nobody` may be unable to reach `directory`.
                home = Path(undo.enter_context(tempfile.TemporaryDirectory("-pg", dir="/tmp")))
            account, programs = postgres_in(home)
            data = f"--pgdata={home}/data"
            options = ["--username=reach", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            initdb: list[str | Path] = [*account, programs / "initdb", data, "--no-sync", *options]
            subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, cwd=home)
            command = [f"{programs}/postgres", "-D", f"{home}/data", "-h", "127.0.0.1", "-k", ""]
            command += ["-p", str(self.port), "--max_connections=300", "--fsync=on"]
            # SIGQUIT is a crash to its clients and its data, but frees its shared memory.
            self._server = Daemon(
                [*account, *command], self._directory / "postgres.log", signal.SIGQUIT, cwd=home
            )
            undo.callback(self.stop)
            self.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def pid(self) -> int | None:
        return self._server.pid

    def start(self) -> None:
        self._server.start()
        self._server.wait_until(self._accepts)

    def stop(self) -> None:
        self._server.stop()

    def create_database(self) -> str:
        """The URL of a new, empty database."""
        name = f"reach_{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database: str) -> str:
        return f"postgresql://reach@127.0.0.1:{self.port}/{database}"

    def _accepts(self) -> bool:
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
