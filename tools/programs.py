"""Finds the servers that tests and benchmarks run, unpacking a missing one into .tools/.

`python -m tools.programs NAME` prints the program's path. Nothing is installed system-wide.
"""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(__file__).resolve().parent.parent / ".tools"
INSTALL_TIMEOUT_S = 600


class ProgramMissing(Exception):
    pass


@dataclass(frozen=True)
class Program:
    debian: str = ""
    conda: str = ""
    npm: str = ""
    # For an npm package of JavaScript: the script that Node.js runs.
    script: str = ""
    # Where its Debian package puts it.
    folder: str = "usr/bin"
    # Programs that must be beside it. They tell a server from a client or a shim of that name.
    beside: tuple[str, ...] = ()
    # An argument with which it succeeds at once.
    version: str = "--version"


PROGRAMS = {
    "chromium": Program(debian="chromium", folder="usr/lib/chromium"),
    "etcd": Program(debian="etcd-server", conda="etcd"),
    "etcdctl": Program(debian="etcd-client", conda="etcd", version="version"),
    "go": Program(conda="go-nocgo>=1.27", version="version"),
    "grpcurl": Program(conda="grpcurl"),
    "javac": Program(conda="openjdk=25", beside=("java",)),
    "mcp-conformance": Program(
        npm="@modelcontextprotocol/conformance@0.2.0-alpha.12", script="conformance"
    ),
    "mcp-server-everything": Program(
        npm="@modelcontextprotocol/server-everything@2026.8.31",
        script="mcp-server-everything",
        version="stdio",
    ),
    "mvn": Program(conda="maven>=3.10 openjdk=25"),
    "node": Program(conda="nodejs>=26", beside=("npm",)),
    "kube-apiserver": Program(
        conda="--no-deps kubernetes-server=1.34 kubernetes-client=1.34", beside=("kubectl",)
    ),
    "pg_dump": Program(
        debian="postgresql-client",
        conda="postgresql",
        folder="usr/lib/postgresql/*/bin",
        beside=("pg_restore",),
    ),
    "postgres": Program(
        debian="postgresql",
        conda="postgresql",
        folder="usr/lib/postgresql/*/bin",
        beside=("initdb",),
    ),
    "prometheus": Program(debian="prometheus", conda="prometheus", beside=("promtool",)),
    "redis-server": Program(debian="redis-server", conda="redis-server"),
    "restate-server": Program(npm="@restatedev/restate-server"),
    "weed": Program(conda="seaweedfs", version="version"),
}


def find(name: str) -> Path:
    if name not in PROGRAMS:
        raise ProgramMissing(f"{name!r} is not one of {', '.join(PROGRAMS)}")
    if path := _present(name):
        return path
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _present(name) or _install(name)


def _present(name: str) -> Path | None:
    for path in _candidates(name):
        if all(path.with_name(other).exists() for other in (name, *PROGRAMS[name].beside)):
            return path
    return None


def _candidates(name: str) -> Iterator[Path]:
    if on_path := shutil.which(name):
        yield Path(on_path)
        yield Path(on_path).resolve()
    yield from sorted(Path("/").glob(f"{PROGRAMS[name].folder}/{name}"), reverse=True)
    if (TOOLS / name / "complete").exists():
        yield TOOLS / name / "bin" / name


def _install(name: str) -> Path:
    program, home = PROGRAMS[name], TOOLS / name
    sources: list[tuple[str, str, Callable[[str, Path], None]]] = [
        (program.debian, "apt-get", _from_debian),
        (program.conda, "micromamba", _from_conda_forge),
        (program.npm, "npm", _from_npm),
    ]
    problems = []
    for package, client, unpack in sources:
        if not package:
            continue
        print(f"Fetching {package} into {home} with {client}", file=sys.stderr)
        shutil.rmtree(home, ignore_errors=True)
        try:
            unpack(name, home)
            _run(home / "bin" / name, program.version, first_on_path=home / "bin")
        except (OSError, subprocess.TimeoutExpired, ProgramMissing) as problem:
            problems.append(f"\n  with {client}: {problem}")
        else:
            (home / "complete").touch()
            return home / "bin" / name
    raise ProgramMissing(f"cannot get {name}; install it and put it on PATH{''.join(problems)}")


def _from_debian(name: str, home: Path) -> None:
    program, root = PROGRAMS[name], home / "root"
    root.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        # Its own lists and cache: the system's may be missing, and only root can refresh them.
        for folder in ("lists", "archives"):
            Path(scratch, folder, "partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", "-oDebug::NoLocking=1"]
        apt += [f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
        _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--no-install-recommends", program.debian)
        for package in Path(scratch, "archives").glob("*.deb"):
            _run("dpkg-deb", "--extract", package, root)
    # Launchers point at the unpacked libraries by relative paths, so the folder can be copied.
    folders = [*root.glob("**/lib/*-linux-*"), *root.glob("**/lib/*-linux-*/pulseaudio")]
    libraries = ":".join(f"$root/{folder.relative_to(root)}" for folder in folders)
    (home / "bin").mkdir()
    for each in (name, *program.beside):
        for binary in root.glob(f"{program.folder}/{each}"):
            launcher = home / "bin" / each
            launcher.write_text(
                '#!/bin/sh\nroot="$(dirname "$0")/../root"\n'
                f'export LD_LIBRARY_PATH="{libraries}"\n'
                f'exec "$root/{binary.relative_to(root)}" "$@"\n'
            )
            launcher.chmod(0o755)


def _from_conda_forge(name: str, home: Path) -> None:
    channel = ("--override-channels", "--channel", "conda-forge")
    _run("micromamba", "create", "--yes", "--prefix", home, *channel, *PROGRAMS[name].conda.split())


def _from_npm(name: str, home: Path) -> None:
    # Install scripts would report the download to the package's makers.
    install = ("install", "--prefix", home, "--ignore-scripts", "--no-audit", PROGRAMS[name].npm)
    _run("npm", *install, first_on_path=find("node").parent)
    (home / "bin").mkdir()
    if PROGRAMS[name].script:
        node = shlex.quote(str(find("node")))
        script = f"../node_modules/.bin/{PROGRAMS[name].script}"
        launcher = home / "bin" / name
        launcher.write_text(f'#!/bin/sh\nexec {node} "$(dirname "$0")/{script}" "$@"\n')
        launcher.chmod(0o755)
    # The binary itself, not its Node.js launcher, so that signals and CPU times are the server's.
    for binary in home.glob(f"node_modules/{PROGRAMS[name].npm}-*/bin/{name}"):
        (home / "bin" / name).symlink_to(os.path.relpath(binary, home / "bin"))


def _run(*command: str | Path, first_on_path: Path | None = None) -> None:
    """A launcher, such as Maven's or npm's, looks for what it launches on PATH."""
    path = [str(first_on_path)] if first_on_path else []
    env = {**os.environ, "PATH": os.pathsep.join([*path, *os.get_exec_path()])}
    done = subprocess.run(
        command, env=env, input="", capture_output=True, text=True, timeout=INSTALL_TIMEOUT_S
    )
    if done.returncode:
        raise ProgramMissing(f"`{shlex.join(map(str, command))}` failed: {done.stderr[-1000:]}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: python -m tools.programs {'|'.join(PROGRAMS)}")
    try:
        print(find(sys.argv[1]))
    except ProgramMissing as missing:
        sys.exit(str(missing))
