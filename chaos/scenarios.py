"""Single faults whose recovery is timed."""

import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from agent_reach_sdk import Agent, Chunk, Task
from agentreach.v1.executor_pb2 import SubmitRequest
from agentreach.v1.executor_pb2_grpc import ExecutorServiceStub
from agentreach.v1.router_pb2 import PreviewRequest
from agentreach.v1.router_pb2_grpc import RouterServiceStub
from agentreach.wire import jsontext
from agentreach.wire.channels import bearer
from agentreach.wire.limits import HEARTBEATS_PER_LEASE
from chaos import evidence, faults, run
from chaos.checker import judge
from chaos.cluster import RPC_TIMEOUT_S, Cluster, channel_to
from chaos.history import read_notes
from chaos.measurement import Measurement
from chaos.processes import PATIENCE_S, wait_for
from chaos.proxy import Proxy
from chaos.roles import HEARTBEAT_S
from chaos.workload import KINDS
from reach_cli.local.process import ServiceProcess

LEASE_S = HEARTBEAT_S * HEARTBEATS_PER_LEASE
ROUNDS = 3
TAKEOVER_TARGET_S = 5.0
TAKEOVER_TASKS = 50
OUTAGE_S = 60.0
OUTAGE_PER_SECOND = 100
# etcd looks for lapsed leases twice a second, and the news then passes the registry and router.
EVICTION_TARGET_S = LEASE_S + 1.5


def takeover(cluster: Cluster) -> Iterator[Measurement]:
    """The owner of streaming writes is killed and stays down. A watcher times their next chunks."""
    cluster.start_agent("worker", "worker")
    cluster.wait_registered()
    token, slowest = cluster.mesh.token("caller"), 0.0
    with Agent("caller").connect(cluster.door.address, token=token) as caller:
        for turn in range(ROUNDS):
            cluster.wait_ready()
            owner = cluster.replicas("executor")[turn % 2]
            with ThreadPoolExecutor(TAKEOVER_TASKS) as watchers:
                tasks = list(watchers.map(caller.get_task, _start_streams(owner, token)))
                watching = [watchers.submit(_chunk_times, task) for task in tasks]
                next(event for event in tasks[-1].events() if isinstance(event, Chunk))
                killed_at = time.time()
                with cluster.supervisor.down(owner):
                    dead_at = time.time()
                    for watched in watching:
                        moved_at = min(seen for made, seen in watched.result() if made > dead_at)
                        slowest = max(slowest, moved_at - killed_at)
    what = f"the last of {ROUNDS * TAKEOVER_TASKS} tasks of a killed executor moved again after"
    yield Measurement(what, slowest, TAKEOVER_TARGET_S, "s")


def _start_streams(executor: ServiceProcess, token: str) -> list[str]:
    payload = jsontext.dumps({"operation": "takeover", "work_s": 8})
    request = SubmitRequest(skill="dictate", payload_json=payload)
    with channel_to(executor.address) as channel:
        submit = ExecutorServiceStub(channel).Submit.future
        replies = [submit(request, PATIENCE_S, bearer(token)) for _ in range(TAKEOVER_TASKS)]
        return [reply.result().task.task_id for reply in replies]


def _chunk_times(task: Task) -> list[tuple[float, float]]:
    """When the mesh took in each chunk, and when it arrived here. Raises if the task fails."""
    chunks = (event for event in task.events() if isinstance(event, Chunk))
    times = [(chunk.happened_at_ms / 1000, time.time()) for chunk in chunks]
    task.wait_result()
    return times


def outage(cluster: Cluster) -> Iterator[Measurement]:
    """etcd and every registry, router and audit replica are killed under mixed traffic."""

    def all_have_worked() -> bool:
        # An executor knows only the skills that a caller has used there, and sessions stay put.
        served = [each for each in read_notes(cluster.directory).operations if each.served]
        used = {(each.id.rpartition("-")[0], each.kind) for each in served}
        return len(used) == run.CALLERS * len(KINDS)

    # An agent outside the network is relayed by a registry, so this outage cuts it off.
    with run.traffic(cluster, 0, OUTAGE_PER_SECOND, outsider=False):
        wait_for("every kind of call to work", all_have_worked)
        agents = {agent.role.agent_id for agent in cluster.providers}
        with ExitStack() as away:
            for process in cluster.replicas(*faults.CONTROL_PLANE):
                away.enter_context(cluster.supervisor.down(process))
            away.enter_context(faults.etcd_down(cluster))
            before = len(read_notes(cluster.directory).operations)
            time.sleep(OUTAGE_S)
            during = len(read_notes(cluster.directory).operations) - before
        cluster.wait_ready(cluster.mesh["registry"])
        back_at = time.monotonic()
        cluster.wait_registered()
        registered_s = time.monotonic() - back_at
        # A listing outlasts an outage by one lease, so only staying listed shows a renewal.
        time.sleep(3 * LEASE_S)
        dropped = len(agents - cluster.registered())
    history = evidence.collect(cluster)
    dropped += sum(record.outcome.state == "expired" for record in history.audit)
    failed = sum(not operation.served for operation in history.operations)
    slowest = max(operation.took_s for operation in history.operations)
    # Calls that only waited for the outage to end would fall short of this.
    minimum = run.minimum(0, round(0.9 * OUTAGE_S * OUTAGE_PER_SECOND), 0)
    findings = sum(map(len, judge(history, minimum).values()))
    yield Measurement(f"calls that failed, with {during:,} made in {OUTAGE_S:g} s down", failed, 0)
    yield Measurement("the slowest call took", slowest, OUTAGE_S / 6, "s")
    yield Measurement("every agent was registered again after", registered_s, HEARTBEAT_S, "s")
    yield Measurement("agents dropped in the next three leases", dropped, 0)
    yield Measurement("findings of the checker", findings, 0)


def eviction(cluster: Cluster) -> Iterator[Measurement]:
    """Times an agent from its death until the router no longer offers it."""
    with Proxy(cluster.door.address) as link, channel_to(cluster.door.address) as channel:
        agent = cluster.start_agent("mortal", "worker", address=link.address, outside=True)

        def is_routed() -> bool:
            request = PreviewRequest(skill="look")
            preview = RouterServiceStub(channel).Preview(request, RPC_TIMEOUT_S, cluster.admin)
            return any(not candidate.left_out_because for candidate in preview.candidates)

        deaths: dict[str, Callable[[], AbstractContextManager[None]]] = {
            "was killed": partial(cluster.supervisor.down, agent, signal.SIGKILL),
            "was frozen": partial(cluster.supervisor.frozen, agent),
            "had its packets dropped": link.silent,
        }
        # A registry that has just started gives every agent one more lease.
        time.sleep(LEASE_S)
        for how, death in deaths.items():
            slowest = 0.0
            for _ in range(ROUNDS):
                wait_for("the agent to be routed to", is_routed)
                died_at = time.monotonic()
                with death():
                    wait_for("the agent to leave routing", lambda: not is_routed())
                    slowest = max(slowest, time.monotonic() - died_at)
            what = f"an agent with a lease of {LEASE_S:g} s that {how} left routing after"
            yield Measurement(what, slowest, EVICTION_TARGET_S, "s")


SCENARIOS = {scenario.__name__: scenario for scenario in (takeover, eviction, outage)}
