"""Generates the stubs of the Go, TypeScript and Java examples, and builds them for the tests.

`python -m tools.examples [LANGUAGE...]` generates the stubs in place.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tools.programs import INSTALL_TIMEOUT_S, TOOLS, ProgramMissing, find

ROOT = TOOLS.parent
_NOT_SOURCES = {"bin", "dist", "gen", "node_modules", "target"}
# Short runs spend more on optimising than they gain by it.
_QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
_JAVA = f"java {_QUICK_JVM} @{{}}/options -cp {{}}/target/example.jar"
_QUICK_BUILDS = {
    "CGO_ENABLED": "0",
    "GOFLAGS": "'-gcflags=all=-N -l -dwarf=false' -ldflags=-w -tags=grpcnotrace -buildvcs=false",
    "GOGC": "400",
    "MAVEN_OPTS": f"{_QUICK_JVM} {os.environ.get('MAVEN_OPTS', '')}",
}


@dataclass(frozen=True)
class Example:
    """Commands run in the example's folder. In the last two, `{}` stands for that folder."""

    programs: tuple[str, ...]
    stubs: tuple[str, ...]
    build: tuple[str, ...]
    agent: str
    caller: str


EXAMPLES = {
    "go": Example(
        programs=("go",),
        # Otherwise the two plugins, which buf starts at once, each compile what they share.
        stubs=("go build tool", "buf generate"),
        build=("go build tool", "buf generate", "go build -o bin/ ./agent ./caller"),
        agent="{}/bin/agent",
        caller="{}/bin/caller",
    ),
    "typescript": Example(
        programs=("node",),
        stubs=(_NPM := "npm ci --ignore-scripts --no-audit --no-fund", "buf generate"),
        build=(_NPM, "buf generate", "npm run build"),
        agent="node {}/dist/agent.js",
        caller="node {}/dist/caller.js",
    ),
    "java": Example(
        programs=("javac", "mvn"),
        stubs=("mvn --batch-mode --quiet generate-sources",),
        # The jar names its libraries by path, so they are kept with it.
        build=(
            f"mvn --batch-mode --quiet -Dmaven.repo.local={shlex.quote(f'{TOOLS}/m2')} compile",
        ),
        agent=f"{_JAVA} Counter",
        caller=f"{_JAVA} Caller",
    ),
}


def built(language: str) -> dict[str, list[str]]:
    """The commands of its agent and its caller. Builds once for each state of the sources."""
    example, builds = EXAMPLES[language], TOOLS / "examples" / language
    sources = {
        path.relative_to(ROOT): path.read_bytes()
        for folder in (ROOT / "protos", ROOT / "examples" / language)
        for path in sorted(folder.rglob("*"))
        if _NOT_SOURCES.isdisjoint(path.relative_to(folder).parts) and path.is_file()
    }
    home = builds / hashlib.sha256(repr((example, sources)).encode()).hexdigest()[:16]
    folder = home / "examples" / language
    builds.parent.mkdir(parents=True, exist_ok=True)
    with builds.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "complete").exists():
            shutil.rmtree(builds, ignore_errors=True)
            for path, content in sources.items():
                (home / path).parent.mkdir(parents=True, exist_ok=True)
                (home / path).write_bytes(content)
            _run(example, example.build, folder)
            (home / "complete").touch()
    commands = {}
    for role, line in (("agent", example.agent), ("caller", example.caller)):
        program, *arguments = (word.format(folder) for word in line.split())
        commands[role] = [shutil.which(program, path=_path(example)) or program, *arguments]
    return commands


def _path(example: Example) -> str:
    usual = os.get_exec_path()
    folders = (str(find(program).parent) for program in example.programs)
    off_path = [folder for folder in folders if folder not in usual]
    return os.pathsep.join([*off_path, str(Path(sys.executable).parent), *usual])


def _run(example: Example, commands: tuple[str, ...], folder: Path) -> None:
    env = {**os.environ, **_QUICK_BUILDS, "PATH": _path(example)}
    for command in commands:
        words = shlex.split(command)
        subprocess.run(words, cwd=folder, env=env, check=True, timeout=INSTALL_TIMEOUT_S)


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= EXAMPLES.keys():
        sys.exit(f"usage: python -m tools.examples [{'|'.join(EXAMPLES)}]...")
    try:
        for name in sys.argv[1:] or EXAMPLES:
            _run(EXAMPLES[name], EXAMPLES[name].stubs, ROOT / "examples" / name)
            print(f"Generated the stubs of examples/{name}")
    except (ProgramMissing, subprocess.SubprocessError) as problem:
        sys.exit(str(problem))
