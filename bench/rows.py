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


def _sized(payload_bytes: int) -> Config:
    return {"payload_bytes": payload_bytes, "in_flight": [1]}


_SIZES = {"100b": 100, "64k": 2**16, "1m": 2**20, "16m": 2**24}
_CHUNKS = {"chunks": 2_000, "in_flight": [1]}
_CONDITION = 'context.mode == "read_only" && context.request > 0'
_LARGE = {"skills": 10_000, "routes": 1000}
ROWS = {
    "mesh": Row("mesh"),
    "taskiq": Row("taskiq_redis"),
    "restate": Row("restate_server"),
    "grpc": Row("bare_grpc"),
    # Three calls in a row, each given the output of the last, count as one task.
    "mesh-chain": Row("mesh", {"steps": 3}),
    "restate-chain": Row("restate_server", {"steps": 3}),
    "mesh-http": Row("mesh_gateway", {"through": "http"}),
    "mesh-mcp": Row("mesh_gateway", {"through": "mcp"}),
    "mcp": Row("bare_mcp"),
    # Calls go to every skill in turn, or to just one of them.
    "mesh-10k": Row("mesh", _LARGE),
    "mesh-10k-one": Row("mesh", _LARGE | {"called": 1}, by_default=False),
    "mesh-postgres": Row("mesh", {"postgres": True}, by_default=False),
    "mesh-threads": Row("mesh_threads", {"in_flight": [64]}, by_default=False),
    "mesh-stubs": Row("mesh_stubs", by_default=False),
    "mesh-varied": Row("mesh_varied", {"route": {"condition": _CONDITION}}, by_default=False),
    "mesh-chunks": Row("mesh_chunks", _CHUNKS, by_default=False),
    "grpc-chunks": Row("bare_grpc", _CHUNKS, by_default=False),
    **{
        f"mesh-{name}": Row("mesh", _sized(size), by_default=False) for name, size in _SIZES.items()
    },
    "grpc-1m": Row("bare_grpc", _sized(_SIZES["1m"]), by_default=False),
}

DURABLE_PEERS = ("taskiq", "restate")
TARGETS = (
    Target("mesh", "tasks_per_s", 256, DURABLE_PEERS, 3.0),
    Target("mesh", "p50_ms", 1, DURABLE_PEERS, 0.9),
    Target("mesh-chain", "tasks_per_s", 256, ("restate-chain",), 2.0),
    Target("mesh-http", "tasks_per_s", 256, ("restate",), 1.0),
    Target("mesh-mcp", "tasks_per_s", 256, ("mcp",), 0.5),
    Target("mesh-10k", "tasks_per_s", 256, ("mesh",), 0.8),
    Target("mesh-10k-one", "tasks_per_s", 256, ("mesh",), 0.8),
    Target("mesh-postgres", "tasks_per_s", 256, DURABLE_PEERS, 1.5),
    Target("mesh-threads", "tasks_per_s", 64, DURABLE_PEERS, 1.5),
    Target("mesh-stubs", "tasks_per_s", 256, DURABLE_PEERS, 0.7),
    Target("mesh-varied", "tasks_per_s", 256, ("mesh",), 0.85),
    Target("mesh-chunks", "tasks_per_s", 1, ("grpc-chunks",), 2.0),
    Target("mesh-1m", "p50_ms", 1, ("grpc-1m",), 15.0),
)
