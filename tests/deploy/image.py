"""Runs the Dockerfile's steps in folders, as far as they go without a container engine."""

import os
import shlex
import shutil
import subprocess
import sys

from tests.deploy.manifests import ROOT
from tools.programs import TOOLS

PREFIX = "/opt/reach"


def instructions():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


def build(directory):
    """Returns the variables of the last stage."""
    context, source = directory / "context", directory / "src"
    _copy_context(context)
    source.mkdir()
    for verb, text in instructions():
        words = shlex.split(text.replace(PREFIX, str(directory / "reach")))
        if verb == "FROM":
            env = {}
        elif verb == "ENV":
            env |= dict(word.replace("$PATH", os.defpath).split("=", 1) for word in words)
        elif verb == "COPY" and not words[0].startswith("--from"):
            subprocess.run(["cp", "-R", *words[:-1], source / words[-1]], cwd=context, check=True)
        elif verb == "RUN" and words[0] == "uv":
            # `make setup` has installed uv, and this Python stands in for the image's.
            here = {"UV_PYTHON": sys._base_executable, "UV_COMPILE_BYTECODE": "false"}
            command = [TOOLS / "uv/bin/uv", "--quiet", *words[1:]]
            subprocess.run(command, cwd=source, env=os.environ | env | here, check=True)
        elif verb == "RUN":
            assert text == "pip install --no-cache-dir uv", "a step that this test cannot run"
    # The last stage has no source.
    shutil.rmtree(source)
    return env


def _copy_context(context):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    everything, *kept, caches = [line for line in lines if not line.startswith("#")]
    assert (everything, caches) == ("*", "**/__pycache__")
    context.mkdir()
    for name in (line.removeprefix("!") for line in kept):
        if (ROOT / name).is_file():
            shutil.copy(ROOT / name, context)
        elif (ROOT / name).exists():
            shutil.copytree(ROOT / name, context / name, ignore=lambda *_: ["__pycache__"])
