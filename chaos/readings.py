"""What a process's metrics and log say of it."""

import json
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from reach_cli.local.process import ServiceProcess
from tools.daemons import ask_http

_FENCED = "a peer has adopted its tasks"


def total(process: ServiceProcess, metric: str) -> float:
    """The sum of a metric over its labels."""
    text = (ask_http(process.metrics_address, "/metrics") or b"").decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return sum(sample.value for sample in samples if sample.name == metric)


def tasks_ended(executor: ServiceProcess) -> int:
    return int(total(executor, "reach_task_duration_seconds_count"))


def crashes(log: Path) -> Iterator[str]:
    """What a log shows that no fault excuses.

    By design a fenced executor ends, and so does a service that finds no database at its start.
    """
    for number, line in enumerate(log.read_text(errors="replace").splitlines(), 1):
        if line.startswith('{"time"') and line.endswith("}"):
            event = json.loads(line)
            by_design = event.get("reason") == "STORE_UNAVAILABLE" or _FENCED in line
            if event["level"] == "error" or (event["event"] == "fatal" and not by_design):
                yield f"{log.name}:{number}: {line[:300]}"
        elif "Traceback (most recent call last)" in line:
            yield f"{log.name}:{number}: a traceback"
