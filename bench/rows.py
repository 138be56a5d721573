"""What is measured, and the targets that it is held to."""

from dataclasses import dataclass, field
from typing import Literal

from bench.systems import Config


@dataclass(frozen=True)
class Row:
    # A module of bench.systems, and the options that it reads.
    system: str
    options: Config = field(default_factory=dict)
    by_default: bool = True


@dataclass(frozen=True)
class Target:
    """The ratio of a row's figure to the best of those that it is `against`."""

    row: str
    figure: Literal["tasks_per_s", "p50_ms"]
    in_flight: int
    against: tuple[str, ...]
    ratio: float


_LARGE = {"skills": 10_000, "routes": 1000}
ROWS = {
    "mesh": Row("mesh"),
    "taskiq": Row("taskiq_redis"),
    "restate": Row("restate_server"),
    "grpc": Row("bare_grpc"),
    # Three calls in a row, each given the output of the last, count as one task.
    "mesh-chain": Row("mesh", {"steps": 3}),
    "restate-chain": Row("restate_server", {"steps": 3}),
    # Calls go to every skill in turn, or to just one of them.
    "mesh-10k": Row("mesh", _LARGE),
    "mesh-10k-one": Row("mesh", _LARGE | {"called": 1}, by_default=False),
    "mesh-postgres": Row("mesh", {"postgres": True}, by_default=False),
}

DURABLE_PEERS = ("taskiq", "restate")
TARGETS = (
    Target("mesh", "tasks_per_s", 256, DURABLE_PEERS, 2.0),
    Target("mesh", "p50_ms", 1, DURABLE_PEERS, 1.0),
    Target("mesh-chain", "tasks_per_s", 256, ("restate-chain",), 2.0),
    Target("mesh-10k", "tasks_per_s", 256, ("mesh",), 0.8),
    Target("mesh-10k-one", "tasks_per_s", 256, ("mesh",), 0.8),
    Target("mesh-postgres", "tasks_per_s", 256, DURABLE_PEERS, 1.5),
)
