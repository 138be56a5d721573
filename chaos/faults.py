"""The faults. Each returns what it hit, and only once it has taken effect and been undone."""

import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import grpc
from aetcd import rpc

from chaos.cluster import ETCD_MEMBERS, RPC_TIMEOUT_S, Cluster, channel_to
from chaos.history import Fault
from chaos.processes import POLL_S, Process, name_of, wait_for
from reach_cli.local.process import ServiceProcess

INTERVAL_S = 1.4  # at least, between the starts of two faults
# Longer than an agent's lease (3 s in a run), an executor's (3 s) and a listing's (5 s).
PAST_THE_LEASE_S = (4.0, 5.0)
PAST_THE_LISTING_S = (5.5, 6.5)
CONTROL_PLANE = ("registry", "router", "audit")


def _service(cluster: Cluster, chance: Random, *services: str) -> ServiceProcess:
    process = chance.choice(cluster.replicas(*services))
    cluster.wait_ready(process)
    return process


def _executor(cluster: Cluster, chance: Random) -> Process:
    cluster.wait_ready(*cluster.replicas("executor"))
    return _service(cluster, chance, "executor")


def _control(cluster: Cluster, chance: Random) -> Process:
    return _service(cluster, chance, *CONTROL_PLANE)


def _worker(cluster: Cluster, chance: Random) -> Process:
    cluster.wait_registered()
    return chance.choice([agent for agent in cluster.providers if agent.role.part == "worker"])


def _provider(cluster: Cluster, chance: Random) -> Process:
    cluster.wait_registered()
    return chance.choice(cluster.providers)


Choose = Callable[[Cluster, Random], Process]


def end(choose: Choose, number: signal.Signals, cluster: Cluster, chance: Random) -> str:
    """It is back at once, or only after its peers have given it up."""
    with cluster.supervisor.down(process := choose(cluster, chance), number):
        time.sleep(chance.choice((0, 0, 3.5)))
    return name_of(process)


def freeze(choose: Choose, span_s: tuple[float, float], cluster: Cluster, chance: Random) -> str:
    with cluster.supervisor.frozen(process := choose(cluster, chance)):
        time.sleep(chance.uniform(*span_s))
    return name_of(process)


def roll(services: tuple[str, ...], cluster: Cluster, chance: Random) -> str:
    service = chance.choice(services)
    for process in cluster.replicas(service):
        cluster.wait_ready(*cluster.replicas(service))
        with cluster.supervisor.down(process, signal.SIGTERM):
            pass
    return service


def isolate_executor(cluster: Cluster, chance: Random) -> str:
    """It still hears its callers and agents, and its last statements arrive late."""
    process = _service(cluster, chance, "executor")
    with cluster.database_link(process).silent():
        time.sleep(chance.uniform(*PAST_THE_LEASE_S))
    return name_of(process)


def cut(cluster: Cluster, chance: Random) -> str:
    def cut_any() -> str | None:
        name = chance.choice(sorted(cluster.proxies))
        return name if cluster.proxies[name].cut() else None

    return wait_for("a connection to cut", cut_any)


def cut_executor(cluster: Cluster, chance: Random) -> str:
    process = _service(cluster, chance, "executor")
    wait_for("a connection to cut", cluster.front(process).cut)
    return name_of(process)


def lose_commit_reply(service: str, cluster: Cluster, chance: Random) -> str:
    def lose() -> str | None:
        process = chance.choice(cluster.replicas(service))
        return name_of(process) if cluster.database_link(process).lose_commit_reply(1) else None

    return wait_for("a commit", lose)


def restart_postgres(cluster: Cluster, chance: Random) -> str:
    cluster.postgres.stop()
    time.sleep(chance.uniform(0, 1))
    cluster.postgres.start()
    return "postgres"


def _at_leader(cluster: Cluster, act: Callable[[grpc.Channel, Any], object]) -> int:
    """Runs `act` with the leader's channel and status, and returns which member that is."""

    def try_each() -> list[int]:
        for member, address in enumerate(cluster.etcd.address.split(",")):
            with channel_to(address) as channel, suppress(grpc.RpcError):
                status = rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), RPC_TIMEOUT_S)
                if status.leader == status.header.member_id:
                    act(channel, status)
                    return [member]
        return []

    return wait_for("etcd's leader", try_each)[0]


def move_etcd_leader(cluster: Cluster, chance: Random) -> str:
    def move(channel: grpc.Channel, status: Any) -> None:
        listed = rpc.ClusterStub(channel).MemberList(rpc.MemberListRequest(), RPC_TIMEOUT_S)
        heir = chance.choice([each.ID for each in listed.members if status.leader != each.ID])
        rpc.MaintenanceStub(channel).MoveLeader(rpc.MoveLeaderRequest(targetID=heir), RPC_TIMEOUT_S)

    return f"etcd-{_at_leader(cluster, move)}"


def kill_etcd_leader(cluster: Cluster, chance: Random) -> str:
    cluster.etcd.kill(leader := _at_leader(cluster, lambda *_: None))
    time.sleep(chance.uniform(1, 2))
    cluster.etcd.start(leader)
    return f"etcd-{leader}"


def compact_etcd(cluster: Cluster, chance: Random) -> str:
    """Then the registries must resume their watches from revisions that are gone."""

    def compact(channel: grpc.Channel, _: Any) -> None:
        store = rpc.KVStub(channel)
        for _ in range(2):
            written = store.Put(rpc.PutRequest(key=b"/chaos/filler"), RPC_TIMEOUT_S)
        store.Compact(rpc.CompactionRequest(revision=written.header.revision), RPC_TIMEOUT_S)

    _at_leader(cluster, compact)
    for member in range(ETCD_MEMBERS):
        cluster.proxies[f"etcd-{member}"].cut()
    return "etcd"


@contextmanager
def etcd_down(cluster: Cluster) -> Iterator[None]:
    for member in range(ETCD_MEMBERS):
        cluster.etcd.kill(member)
    yield
    for member in range(ETCD_MEMBERS):
        cluster.etcd.start(member)


def etcd_outage(cluster: Cluster, chance: Random) -> str:
    with etcd_down(cluster):
        time.sleep(chance.uniform(*PAST_THE_LEASE_S))
    return "etcd"


@dataclass(frozen=True)
class Kind:
    lane: str  # Faults of one lane follow each other, and those of different lanes overlap.
    inject: Callable[[Cluster, Random], str]
    weight: int = 1  # More of those whose effect depends on the instant that they hit.


KINDS = {
    "kill executor": Kind("executors", partial(end, _executor, signal.SIGKILL)),
    "roll executors": Kind("executors", partial(roll, ("executor",))),
    "freeze executor": Kind("executors", partial(freeze, _executor, PAST_THE_LEASE_S)),
    "isolate executor": Kind("executors", isolate_executor),
    "kill service": Kind("services", partial(end, _control, signal.SIGKILL)),
    "roll service": Kind("services", partial(roll, CONTROL_PLANE)),
    "freeze service": Kind("services", partial(freeze, _control, PAST_THE_LISTING_S)),
    "kill agent": Kind("agents", partial(end, _worker, signal.SIGKILL)),
    "stop agent": Kind("agents", partial(end, _worker, signal.SIGTERM)),
    "freeze agent": Kind("agents", partial(freeze, _provider, PAST_THE_LEASE_S)),
    "cut any link": Kind("network", cut, 3),
    "cut executor links": Kind("network", cut_executor, 2),
    "lose executor commit reply": Kind("postgres", partial(lose_commit_reply, "executor"), 3),
    "lose audit commit reply": Kind("postgres", partial(lose_commit_reply, "audit"), 2),
    "restart postgres": Kind("postgres", restart_postgres),
    "move etcd leader": Kind("etcd", move_etcd_leader),
    "kill etcd leader": Kind("etcd", kill_etcd_leader),
    "compact etcd": Kind("etcd", compact_etcd),
    "etcd outage": Kind("etcd", etcd_outage),
}


def schedule(seed: int, count: int) -> list[str]:
    """Every kind comes once before any comes again."""
    chance = Random(seed)
    deck = [name for name, kind in KINDS.items() for _ in range(kind.weight)]
    kinds = chance.sample(list(KINDS), len(KINDS))
    while len(kinds) < count:
        kinds += chance.sample(deck, len(deck))
    return kinds[:count]


def inject_all(
    cluster: Cluster,
    seed: int,
    count: int,
    deadline: float,
    is_due: Callable[[int], bool],
    on_fault: Callable[[Fault], object],
) -> None:
    """Each waits until `is_due(its number)`. None starts after the deadline (`time.monotonic`)."""
    began = time.monotonic()

    def inject(number: int, kind: str) -> None:
        if (started := time.monotonic()) < deadline:
            target = KINDS[kind].inject(cluster, Random(f"{seed} {number}"))
            on_fault(Fault(kind, target, started - began, time.monotonic() - started))

    with ExitStack() as stack:
        lanes = {kind.lane: ThreadPoolExecutor(1) for kind in KINDS.values()}
        for lane in lanes.values():
            stack.callback(lane.shutdown, cancel_futures=True)
        injected: list[Future[None]] = []
        for number, kind in enumerate(schedule(seed, count)):
            while not is_due(number) and time.monotonic() < deadline:
                time.sleep(POLL_S)
                _raise_any_failure(injected)
            injected.append(lanes[KINDS[kind].lane].submit(inject, number, kind))
            time.sleep(INTERVAL_S if time.monotonic() < deadline else 0)
            _raise_any_failure(injected)
        for future in injected:
            future.result()


def _raise_any_failure(futures: list[Future[None]]) -> None:
    for future in filter(Future.done, futures):
        future.result()
