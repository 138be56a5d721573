"""The processes of the demo. None of them outlives it, even if it is killed."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentreach.wire.errors import ReachError
from reach_cli.local.ports import free_block

# etcd cannot watch its stdin as our own programs do, so a shell does that for it.
_UNTIL_STDIN_ENDS = '"$@" & read -r _; kill -9 $!; wait'


@contextmanager
def throwaway_etcd(program: Path, directory: Path) -> Iterator[str]:
    """Gives its address at once; the registry waits for it to answer."""
    port = free_block(2)
    client, peer = (f"http://127.0.0.1:{number}" for number in (port, port + 1))
    flags = {
        "data-dir": directory / "etcd",
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    command = [str(program), *(f"--{flag}={value}" for flag, value in flags.items())]
    with subprocess.Popen(
        ["sh", "-c", _UNTIL_STDIN_ENDS, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield f"127.0.0.1:{port}"


class Analyst:
    """Starts loading at once, beside the mesh, and registers when told to."""

    def __init__(self, agent_id: str, address: str, token: str, directory: Path) -> None:
        self.agent_id = agent_id
        self._log = directory / f"{agent_id}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "reach_cli.demo.analyst", agent_id],
                env={**os.environ, "REACH_ADDRESS": address, "REACH_TOKEN": token},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                # Ctrl-C passes its own group by, and if we die the system ends a frozen one.
                process_group=0,
            )

    def register(self) -> None:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        if self.process.poll() is None:
            self.process.stdin.write(b"\n")
        if not self.process.stdout.readline():
            last_words = self._log.read_text().strip().rpartition("\n")[2]
            raise ReachError("INTERNAL", f"{self.agent_id} did not register: {last_words}")

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
