import io
import json
import os
import sys
from typing import NamedTuple

import pytest

from reach_cli.main import run
from tests.cli.programs import ROOT, Program


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def reach(capsys, monkeypatch):
    """Runs a command in this process, and checks its exit status unless that is None."""

    def command(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        result = Result(run([str(argument) for argument in arguments]), *capsys.readouterr())
        assert status in (None, result.status), result
        return result

    return command


@pytest.fixture
def as_admin(mesh, monkeypatch):
    for name, value in mesh.env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def provider(mesh, tmp_path_factory):
    """The id of a running provider.py, which is also the prefix of its skills."""
    name = f"cli_{os.urandom(4).hex()}"
    command = [sys.executable, ROOT / "tests/cli/provider.py", name]
    with Program(command, tmp_path_factory.mktemp("provider") / "log", mesh.env) as program:
        program.wait_for("registered")
        yield name
        program.process.terminate()
        program.wait()
