"""Scores name matching: `python -m tools.names FILE`.

FILE is JSON with `catalogue` (names), `should_resolve` (each `variant` and `resolves_to`),
and `must_not_confuse` and `exact_must_win` (pairs `a` and `b`).
"""

import json
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from agentreach.v1 import common_pb2, registry_pb2
from reach_model.identity import Caller
from reach_router.catalogue import Catalogue
from reach_router.planner import Planner

TIMED_SKILLS = 10_000


def catalogue_of(names: Iterable[str]) -> Catalogue:
    everyone = common_pb2.CallerList(callers=["*"])
    skills = [
        common_pb2.Skill(name=name, scope=common_pb2.SCOPE_READ_ONLY, allowed_callers=everyone)
        for name in dict.fromkeys(names)
    ]
    agent = common_pb2.Agent(agent_id="provider", skills=skills)
    catalogue = Catalogue()
    catalogue.apply([(None, registry_pb2.Entry(key="provider", agent=agent))])
    return catalogue


def resolve(catalogue: Catalogue, name: str) -> str:
    return Planner(catalogue, Caller("caller")).plan(name).skill


def report(what: str, outcomes: list[tuple[str, str, str]]) -> None:
    wrong = [(asked, wanted, got) for asked, wanted, got in outcomes if wanted != got]
    print(f"{what}: {len(outcomes) - len(wrong)} of {len(outcomes)}")
    for asked, wanted, got in wrong:
        print(f"  {asked!r} gave {got!r}, not {wanted!r}")


def main(path: Path) -> None:
    data = json.loads(path.read_bytes())
    names = data["catalogue"]
    variants = [(case["variant"], case["resolves_to"]) for case in data["should_resolve"]]
    whole = catalogue_of(names)
    report("variants resolved", [(asked, to, resolve(whole, asked)) for asked, to in variants])

    def both_ways(key: str) -> list[tuple[str, str]]:
        return [(pair[x], pair[y]) for pair in data[key] for x, y in ("ab", "ba")]

    apart = [(a, "", resolve(catalogue_of([b]), a)) for a, b in both_ways("must_not_confuse")]
    report("pairs kept apart, both ways", apart)
    exact = [(a, a, resolve(catalogue_of([a, b]), a)) for a, b in both_ways("exact_must_win")]
    report("exact names won", exact)

    copies = range(TIMED_SKILLS // len(names) + 1)
    large = catalogue_of([f"{name}{n or ''}" for n in copies for name in names][:TIMED_SKILLS])
    resolve(large, "warm up")
    took_ms = []
    for asked, _ in variants:
        started = time.thread_time()
        resolve(large, asked)
        took_ms.append((time.thread_time() - started) * 1000)
    median, slowest = statistics.median(took_ms), max(took_ms)
    print(f"among {TIMED_SKILLS:,} skills: median {median:.2f} ms, slowest {slowest:.2f} ms of CPU")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
