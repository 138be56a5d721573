"""Ports for a mesh that was given none."""

import subprocess
import sys

from reach_cli.local.ports import free_block


def test_another_process_is_not_given_ports_that_are_not_bound_yet():
    taken = free_block(10)
    script = (
        "from reach_cli.local import ports;"
        f"ports._CANDIDATES = [*range({taken}, {taken + 10})] * 100 + [*range(9000, 9010)];"
        "print(ports.free_block(1))"
    )
    given = int(subprocess.run([sys.executable, "-c", script], capture_output=True).stdout)
    assert given not in range(taken, taken + 10)
