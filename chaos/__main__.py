"""`python -m chaos faults|scenarios|soak`. Exits with 1 if a promise or a target is not met."""

import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from chaos import run, soaking
from chaos.checker import judge
from chaos.cluster import Cluster
from chaos.history import Fault
from chaos.measurement import Measurement
from chaos.scenarios import SCENARIOS
from reach_cli.local.signals import interrupt_on_stop_signals

FINDINGS_SHOWN = 5

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _workplace() -> Iterator[Path]:
    """Kept after a failure, with every log."""
    interrupt_on_stop_signals()
    directory = Path(tempfile.mkdtemp(prefix="reach-chaos-"))
    try:
        yield directory
    except BaseException:
        typer.echo(f"FAILED; the logs are in {directory}")
        raise
    shutil.rmtree(directory)


@app.command()
def faults(
    seed: int = 1,
    tasks: Annotated[int, typer.Option(min=1)] = 100_000,
    faults: Annotated[int, typer.Option(min=0)] = 200,
    limit: Annotated[float, typer.Option(help="Seconds after which no more is started.")] = 1800,
) -> None:
    """Mixed traffic under seeded faults, judged from its history."""

    def show(fault: Fault) -> None:
        typer.echo(f"{fault.at_s:6.1f} s  {fault.kind}: {fault.target} ({fault.took_s:.1f} s)")

    started = time.monotonic()
    with _workplace() as directory:
        with Cluster(directory) as cluster:
            history = run.run(cluster, seed, tasks, faults, limit, show)
        typer.echo("\n".join(run.summary(history)))
        findings = judge(history, run.minimum(seed, tasks, faults))
        for check, found in findings.items():
            typer.echo("\n  ".join([f"{check}: {len(found):,}", *found[:FINDINGS_SHOWN]]))
        typer.echo(f"seed {seed}, {time.monotonic() - started:.0f} s")
        if findings:
            (directory / "history.json").write_bytes(msgspec.json.encode(history))
            raise typer.Exit(1)
    typer.echo("every promise held")


@app.command()
def scenarios(
    only: Annotated[str, typer.Option(help=f"One of {', '.join(SCENARIOS)}.")] = "",
) -> None:
    """Times how the mesh recovers, each against its target."""
    if only and only not in SCENARIOS:
        raise typer.BadParameter(f"there is no scenario {only!r}", param_hint="--only")
    for name in [only] if only else SCENARIOS:
        with _workplace() as directory, Cluster(directory, gateways=False) as cluster:
            _report(SCENARIOS[name](cluster))


@app.command()
def soak(
    seconds: Annotated[float, typer.Option(min=10)] = 600,
    stored: Annotated[int, typer.Option(min=0, help="Go on until this many tasks.")] = 1_000_000,
    postgres: Annotated[bool, typer.Option(help="In place of SQLite.")] = False,
) -> None:
    """Full load without faults: each service's memory, and throughput as the store fills."""
    with _workplace() as directory:
        _report(soaking.soak(directory, seconds, stored, postgres=postgres, show=typer.echo))


def _report(measurements: Iterable[Measurement]) -> None:
    all_met = True
    for measurement in measurements:
        typer.echo(measurement)
        all_met &= measurement.met
    if not all_met:
        raise typer.Exit(1)


app()
