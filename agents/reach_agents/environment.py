"""Keeps the mesh that a shell is set up for, and its token, from where they do not belong."""

import os


def without_mesh() -> dict[str, str]:
    """The environment for a child process that runs somebody else's code."""
    return {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}


def forget_mesh() -> None:
    """For a process that starts a mesh of its own, which no other's settings may steer."""
    for name in os.environ.keys() - without_mesh().keys():
        del os.environ[name]
