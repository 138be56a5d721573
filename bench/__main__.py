"""Runs the rows in interleaved rounds, and prints the medians and their ratios to the targets.

Each row is deployed afresh in each round, so nothing else runs while it is measured.
"""

import argparse
import json
import math
import os
import platform
import random
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from agentreach.wire.errors import ReachError
from bench import systems
from bench.load import Sample
from bench.report import report
from bench.rows import ROWS, Row
from reach_agents.environment import forget_mesh
from tools.programs import TOOLS, ProgramMissing


def run_row(row: Row, settings: systems.Config, parent: Path) -> list[Sample]:
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=parent))
        config = {"system": row.system, "directory": directory, **settings, **row.options}
        site = systems.Site(Path(directory), config, cleanup)
        systems.load(row.system).deploy(site)
        caller = subprocess.run(site.command("caller"), stdout=subprocess.PIPE, cwd=systems.ROOT)
        if caller.returncode:
            logs = (
                f"{log.name}:\n{log.read_text(errors='replace')[-1000:]}"
                for log in site.directory.rglob("*.log")
                if log.parent.name in (site.directory.name, "logs")
            )
            raise ChildProcessError("\n".join(("the caller failed", *logs)))
    return [Sample(**json.loads(line)) for line in caller.stdout.splitlines()]


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (number := kind(text)) < math.inf:
            raise ValueError(text)
        return number

    return positive


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    usual = [name for name, row in ROWS.items() if row.by_default]
    add("--rows", nargs="+", choices=ROWS, default=usual, metavar="ROW", help=", ".join(ROWS))
    add("--in-flight", nargs="+", type=_positive(int), default=[1, 64, 256], help="open calls")
    add("--rounds", type=_positive(int), default=3, help="of every row")
    add("--seconds", type=_positive(float), default=1.5, help="of each measurement")
    add("--warm-up", type=_positive(float), default=0.5, help="seconds before each measurement")
    # Not the temporary folder, which is often in memory and makes fsync free.
    add("--dir", type=Path, default=TOOLS, help="a folder on the disk to measure")
    return parser.parse_args()


def main() -> None:
    given = _arguments()
    given.dir.mkdir(parents=True, exist_ok=True)
    forget_mesh()
    settings = {"in_flight": given.in_flight, "seconds": given.seconds, "warm_up": given.warm_up}
    results: defaultdict[tuple[str, int], list[Sample]] = defaultdict(list)
    for number in range(1, given.rounds + 1):
        # A row leaves work for the disk and the kernel, which must not always fall on the same one.
        for name in random.Random(number).sample(given.rows, len(given.rows)):
            os.sync()
            samples = run_row(ROWS[name], settings, given.dir.resolve())
            for sample in samples:
                results[name, sample.in_flight].append(sample)
            rates = ", ".join(f"{sample.tasks_per_s:,.0f}" for sample in samples)
            print(f"round {number} of {given.rounds}: {name}: {rates} tasks/s", file=sys.stderr)
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"\n{machine}; medians of {given.rounds} rounds of {given.seconds:g} s\n")
    print(report(results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        main()
    except (OSError, ProgramMissing, ReachError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
