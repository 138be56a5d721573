"""Agent-Reach through AsyncAgent, on real etcd, with authentication, durability and audit on.

Options: `skills` and `routes` in the mesh, how many skills are `called` in turn, and `postgres`.
`route` has further fields of the routes. With `steps`, each call goes to a chain of that many.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc
from prometheus_client.parser import text_string_to_metric_families

from agent_reach_sdk import AsyncAgent
from agentreach.v1 import audit_pb2, registry_pb2
from agentreach.v1.audit_pb2_grpc import AuditServiceStub
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import CLIENT_OPTIONS, bearer
from bench.load import FIELDS
from bench.systems import Client, Config, Payload, Site
from reach_cli.local.mesh import WITHOUT_MODEL, LocalMesh
from reach_model.files import parse_documents
from tools.daemons import ask_http
from tools.servers import Etcd, Postgres

AUDIT_TIMEOUT_S = 120.0
AUDIT_POLL_S = 0.005
SKILL = "team0.echo0"  # the first, and usually the only one
CHAIN = "team0.chain"
SERVICES = ("registry", "router", "executor", "audit")


def _skills(config: Config) -> list[str]:
    routes = config.get("routes", 1)
    return [f"team{n % routes}.echo{n // routes}" for n in range(config.get("skills", 1))]


def _chain(config: Config) -> str:
    """Each step gets every field of the output before it. The manifest is for the check."""
    skill, count = _skills(config)[0], config["steps"]
    sources = ["input", *(f"steps.s{n}" for n in range(count - 1))]
    steps = [
        {
            "name": f"s{n}",
            "skill": skill,
            "inputs": {field: f"{source}.{field}" for field in FIELDS},
        }
        for n, source in enumerate(sources)
    ]
    manifest = {"name": skill, "scope": "read_only"}
    return json.dumps([{"skill": manifest}, {"chain": {"name": CHAIN, "steps": steps}}])


def deploy(site: Site) -> None:
    etcd = site.cleanup.enter_context(Etcd(site.directory))
    site.pids["etcd"], database = etcd.pids[0], None
    if site.config.get("postgres"):
        postgres = site.cleanup.enter_context(Postgres(site.directory))
        site.pids["postgres"], database = postgres.pid, postgres.create_database()
    mesh = site.cleanup.enter_context(
        LocalMesh(
            site.directory,
            etcd=etcd.address,
            database=database,
            services=(*SERVICES, "gateway") if "through" in site.config else SERVICES,
            settings=WITHOUT_MODEL,
        )
    )
    site.pids |= {process.service: process.pid for process in mesh.processes}
    site.config |= {
        "address": mesh.address,
        "executor": mesh["executor"].address,
        "gateway": mesh.http_url,
        "audit_metrics": mesh["audit"].metrics_address,
        "worker_token": mesh.token("worker", provides=["*"]),
        "caller_token": mesh.token("caller"),
    }
    terms = {"source": "caller", **site.config.get("route", {})}
    routes = "\n---\n".join(
        json.dumps({"route": {"name": f"team{n}", "target_skill": f"team{n}.*", **terms}})
        for n in range(site.config.get("routes", 1))
    )
    if "steps" in site.config:
        routes += f"\n---\n{_chain(site.config)}"
    admin = bearer(mesh.admin_token)
    with (
        grpc.insecure_channel(mesh.address, CLIENT_OPTIONS) as registry,
        grpc.insecure_channel(mesh["audit"].address, CLIENT_OPTIONS) as audit,
    ):
        request = registry_pb2.ApplyRequest(documents=parse_documents(routes, "routes.yaml"))
        RegistryServiceStub(registry).Apply(request, metadata=admin)
        # The registration is the last record of the set-up, so all that follow are calls'.
        query = audit_pb2.QueryRequest(kind="registration")
        site.start_worker().wait_until(
            lambda: (
                (site.directory / "registered").exists()
                and AuditServiceStub(audit).Query(query, metadata=admin).records
            )
        )


async def serve(config: Config) -> None:
    async def echo(**payload: Any) -> Payload:
        return payload

    await offer(config, echo)


async def offer(config: Config, handler: Callable[..., Any]) -> None:
    agent = AsyncAgent(agent_id="worker", max_concurrency=max(config["in_flight"]))
    for name in _skills(config):
        agent.skill(name, scope="read_only")(handler)
    await agent.connect(config["address"], token=config["worker_token"])
    await agent.register()
    await mark_registered(config)
    await agent.serve()


async def mark_registered(config: Config) -> None:
    await asyncio.to_thread(Path(config["directory"], "registered").touch)


class Audited:
    """Counts the records that calls are due to leave, and waits until audit holds them all."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.due = _records_stored(config)

    async def settle(self) -> None:
        async with asyncio.timeout(AUDIT_TIMEOUT_S):
            while (stored := _records_stored(self._config)) < self.due:  # noqa: ASYNC110
                await asyncio.sleep(AUDIT_POLL_S)
        if stored > self.due:
            raise RuntimeError(f"audit holds {stored - self.due} records more than the calls")


@asynccontextmanager
async def caller(config: Config) -> AsyncIterator[AsyncAgent]:
    async with AsyncAgent(agent_id="caller") as agent:
        yield await agent.connect(config["address"], token=config["caller_token"])


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    skills = [CHAIN] if "steps" in config else _skills(config)[: config.get("called")]
    records_a_call, audited = 1 + config.get("steps", 0), Audited(config)

    async def echo(payload: Payload) -> Any:
        audited.due += records_a_call
        task = await agent.invoke_skill(skills[audited.due % len(skills)], payload)
        return await task.wait_result()

    async with caller(config) as agent:
        yield Client(echo, audited.settle, priming_calls=len(skills))


def _records_stored(config: Config) -> int:
    """The audit service counts a record after its commit."""
    families = text_string_to_metric_families(
        (ask_http(config["audit_metrics"], "/metrics") or b"").decode()
    )
    [stored] = (family for family in families if family.name == "reach_audit_records")
    return int(stored.samples[0].value)
