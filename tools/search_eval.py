"""Measures skill search through the Search RPC of a throw-away mesh: `make eval DATA=DIR`.

DIR holds a folder for each set, or is one, with tools.jsonl (name, description and optionally
category and input_schema) and queries.jsonl (query, and the `relevant` names).
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import grpc

from agentreach.v1 import common_pb2, registry_pb2, router_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire.channels import CLIENT_OPTIONS, bearer
from agentreach.wire.errors import ReachError
from reach_cli.local.mesh import LocalMesh
from reach_model.documents import Route, to_document
from reach_model.schemas import compile_schema

TOP_K = 5
SKILLS_PER_AGENT = 200
INDEXING_LIMIT_S = 1800
PROBE = "is the index ready"
TIMED_QUERIES = 250  # of each set, roughly, spread evenly through it
NARROW_SKILLS = 100
_TYPE_NAMES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string"}
_TYPE_NAMES |= {"list": "array", "dict": "object"}

Row = dict[str, Any]


class Bench:
    def __init__(self, mesh: LocalMesh, registry: grpc.Channel, router: grpc.Channel) -> None:
        self._mesh = mesh
        self._registry, self._router = RegistryServiceStub(registry), RouterServiceStub(router)
        self._admin = bearer(mesh.admin_token)
        self._callers = {who: bearer(mesh.token(who)) for who in ("wide", "narrow")}

    def load(self, tools: Sequence[Row]) -> None:
        """The caller "wide" may find all the tools, and "narrow" a few. Waits for their vectors."""
        for start in range(0, len(tools), SKILLS_PER_AGENT):
            agent = common_pb2.Agent(
                agent_id=f"provider-{start}",
                heartbeat_interval_ms=600_000,
                skills=map(skill_of, tools[start : start + SKILLS_PER_AGENT]),
            )
            token = bearer(self._mesh.token(agent.agent_id, provides=["*"]))
            self._registry.Register(registry_pb2.RegisterRequest(agent=agent), metadata=token)
        few = tools[:: max(1, len(tools) // NARROW_SKILLS)]
        grants = [("wide", "*"), *(("narrow", tool["name"]) for tool in few)]
        routes = (
            to_document("route", Route(name=f"route-{number}", source=who, target_skill=skill))
            for number, (who, skill) in enumerate(grants)
        )
        self._registry.Apply(registry_pb2.ApplyRequest(documents=routes), metadata=self._admin)
        _wait_until(lambda: not self.search(PROBE, "wide").indexing, "the skills")
        if notice := self.search(PROBE, "wide").notice:
            print(notice)

    def wait_for_words(self) -> None:
        """Until a model's vocabulary is embedded, searches give the same results more slowly."""
        router = self._mesh["router"]
        if (loaded := router.logged("search_model_loaded")) and loaded["words"]:
            _wait_until(lambda: router.logged("search_words_embedded"), "the model's words")

    def search(self, query: str, who: str) -> router_pb2.SearchResponse:
        request = router_pb2.SearchRequest(query=query, top_k=TOP_K)
        return self._router.Search(request, metadata=self._callers[who], timeout=120)

    def time_ms(self, query: str, who: str) -> float:
        started = time.perf_counter()
        self.search(query, who)
        return (time.perf_counter() - started) * 1000


def _wait_until(embedded: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + INDEXING_LIMIT_S
    while not embedded():
        if time.monotonic() > deadline:
            raise SystemExit(f"{what} were not embedded in {INDEXING_LIMIT_S} s")
        time.sleep(0.5)


@contextmanager
def bench_of(tools: Sequence[Row]) -> Iterator[Bench]:
    with (
        TemporaryDirectory() as directory,
        LocalMesh(Path(directory), services=("registry", "router")) as mesh,
        grpc.insecure_channel(mesh.address, CLIENT_OPTIONS) as registry,
        grpc.insecure_channel(mesh["router"].address, CLIENT_OPTIONS) as router,
    ):
        bench = Bench(mesh, registry, router)
        bench.load(tools)
        yield bench


def skill_of(tool: Row) -> common_pb2.Skill:
    schema = json.dumps(_with_json_types(tool.get("input_schema") or {}), ensure_ascii=False)
    try:
        compile_schema(schema)
    except (ValueError, ReachError) as error:
        print(f"{tool['name']}: indexed without its parameters: {error}")
        schema = ""
    return common_pb2.Skill(
        name=tool["name"],
        description=tool.get("description", ""),
        category=tool.get("category", ""),
        input_schema_json=schema,
    )


def _with_json_types(schema: Any) -> Any:
    """Public sets give some types their Python names, which the registry refuses."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: _TYPE_NAMES.get(value, value)
        if key == "type" and isinstance(value, str)
        else _with_json_types(value)
        for key, value in schema.items()
    }


def recall(found: Sequence[str], relevant: set[str]) -> float:
    return len(relevant.intersection(found)) / len(relevant)


def ndcg(found: Sequence[str], relevant: set[str]) -> float:
    gains = [1 / math.log2(place + 2) for place in range(TOP_K)]
    gained = sum(gain for gain, name in zip(gains, found, strict=False) if name in relevant)
    return gained / sum(gains[: len(relevant)])


def read(path: Path) -> list[Row]:
    lines = path.read_text("utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def report_quality(folder: Path) -> None:
    tools, queries = read(folder / "tools.jsonl"), read(folder / "queries.jsonl")
    with bench_of(tools) as bench:
        answers = [bench.search(row["query"], "wide") for row in queries]
    judged = [
        ([skill.name for skill in answer.skills], set(row["relevant"]))
        for answer, row in zip(answers, queries, strict=True)
    ]
    hybrid = sum(answer.mode == router_pb2.SEARCH_MODE_HYBRID for answer in answers)
    print(f"{folder.name}: {len(tools):,} skills, {len(queries):,} queries, {hybrid:,} hybrid")
    for label, part in (("all", judged), ("odd lines", judged[::2]), ("even lines", judged[1::2])):
        if part:
            print(
                f"  {label:<11} recall@{TOP_K} {mean(recall(*each) for each in part):.3f}"
                f"  nDCG@{TOP_K} {mean(ndcg(*each) for each in part):.3f}",
                flush=True,
            )


def report_latency(folders: Sequence[Path], size: int) -> None:
    """The sets' tools are pooled, and repeated under other names to make up the number."""
    pool = [tool for folder in folders for tool in read(folder / "tools.jsonl")]
    tools, names = [], set()
    for tool in islice(cycle(pool), size):
        name = tool["name"]
        while name in names:
            name += "_"
        names.add(name)
        tools.append(tool | {"name": name})
    with bench_of(tools) as bench:
        bench.wait_for_words()
        print(f"milliseconds for one search at a time among {size:,} skills")
        for folder in folders:
            rows = read(folder / "queries.jsonl")
            queries = [row["query"] for row in rows[:: max(1, len(rows) // TIMED_QUERIES)]]
            for who in ("wide", "narrow"):
                times = [bench.time_ms(query, who) for query in queries]
                p50, p95 = median(times), quantiles(times * 2, n=20)[-1]
                print(
                    f"  {folder.name:<14} {who:<6} rights  p50 {p50:.1f}  p95 {p95:.1f}", flush=True
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("quality", "latency"))
    parser.add_argument("--skills", type=int, default=10_000, help="for the latency run")
    arguments = parser.parse_args()
    folders = sorted(path.parent for path in arguments.data.resolve().rglob("queries.jsonl"))
    if not folders:
        parser.error(f"no queries.jsonl under {arguments.data}")
    if arguments.only != "latency":
        for folder in folders:
            report_quality(folder)
    if arguments.only != "quality":
        report_latency(folders, arguments.skills)


if __name__ == "__main__":
    main()
