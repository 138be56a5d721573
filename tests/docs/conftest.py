import os
import sys
from pathlib import Path

import pytest

from tests.cli.programs import REACH, ROOT, Program
from tests.docs.reader import Reader, Shell


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Where `reach dev` and the greeter run. The pages' names are fixed, so no area shares it."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REACH_DEV_DIR", str(home / ".agent-reach/dev"))
        with Program([REACH, "dev", "--port", "0"], home / "dev.log") as dev:
            dev.wait_for("Ctrl-C stops it")
            greeter = [sys.executable, ROOT / "examples/quickstart/greeter.py"]
            with Program(greeter, home / "greeter.log") as program:
                program.wait_for("greeter is ready")
                yield home


@pytest.fixture
def reader(home, tmp_path, monkeypatch):
    """In a folder that has what the pages use of a clone."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = os.pathsep.join([str(Path(REACH).parent), os.environ["PATH"]])
    with Reader(Shell(tmp_path / "shell.log", {"HOME": str(home), "PATH": path})) as reader:
        yield reader
