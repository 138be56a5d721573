"""Three etcd members, PostgreSQL and two replicas of each service, with a proxy on every link."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc
import sqlalchemy as sa

from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import CLIENT_OPTIONS, bearer
from agentreach.wire.jsontext import dumps
from chaos.processes import PATIENCE_S, AgentProcess, Supervisor, name_of, wait_for
from chaos.proxy import LOOPBACK, Proxy
from chaos.roles import Part, Role
from reach_cli.local.mesh import SERVICES, LocalMesh
from reach_cli.local.process import ServiceProcess
from reach_model.files import parse_documents
from tools.daemons import ask_http
from tools.servers import Etcd, Postgres

REPLICAS = 2
ETCD_MEMBERS = 3
RPC_TIMEOUT_S = 5.0


def is_ready(process: ServiceProcess) -> bool:
    return process.alive and ask_http(process.metrics_address, "/readyz") is not None


@contextmanager
def channel_to(address: str) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(address, CLIENT_OPTIONS) as channel:
        yield channel


class Cluster:
    def __init__(self, directory: Path, *, gateways: bool = True) -> None:
        self._services = [each for each in SERVICES if gateways or each != "gateway"]
        self.directory = directory
        self.supervisor = Supervisor()
        self.providers: list[AgentProcess] = []
        self.proxies: dict[str, Proxy] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        with self._undo:
            self._start()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _start(self) -> None:
        undo = self._undo
        self.etcd = undo.enter_context(Etcd(self.directory / "etcd", ETCD_MEMBERS))
        self.postgres = undo.enter_context(Postgres(self.directory))
        self.database = self.postgres.create_database()
        members = enumerate(self.etcd.address.split(","))
        etcd = ",".join(self._proxy(f"etcd-{n}", address).address for n, address in members)
        self.mesh = LocalMesh(self.directory, etcd=etcd, services=())
        self.admin = bearer(self.mesh.admin_token)
        self._agents = undo.enter_context(ExitStack())
        undo.callback(self.mesh.kill)
        # The one address that agents are given.
        self.door = self._proxy("door")
        self.mesh.address = self.door.address
        fronts = {service: [Proxy() for _ in range(REPLICAS)] for service in self._services}
        registries = ",".join(front.address for front in fronts["registry"])
        for service, proxies in fronts.items():
            for front in proxies:
                self._add_replica(service, undo.enter_context(front), registries)
        self.door.upstreams = [process.address for process in self.replicas("registry")]
        undo.enter_context(self.supervisor)
        self.wait_ready()

    def _proxy(self, name: str, *upstreams: str) -> Proxy:
        self.proxies[name] = self._undo.enter_context(Proxy(*upstreams))
        return self.proxies[name]

    def _add_replica(self, service: str, front: Proxy, registries: str) -> None:
        settings = {"REACH_ADDRESS": registries, "REACH_ADVERTISE_PORT": str(front.port)}
        to_database = None
        if service in ("executor", "audit"):
            to_database = self._undo.enter_context(Proxy(f"{LOOPBACK}:{self.postgres.port}"))
            settings["REACH_DATABASE"] = str(sa.make_url(self.database).set(port=to_database.port))
        process = self.mesh.add_replica(service, **settings)
        front.upstreams = [process.address]
        self.proxies[name_of(process)] = front
        if to_database:
            self.proxies[f"{name_of(process)} to postgres"] = to_database
        self.supervisor.keep(process)

    def replicas(self, *services: str) -> list[ServiceProcess]:
        return [process for process in self.mesh.processes if process.service in services]

    def front(self, process: ServiceProcess) -> Proxy:
        return self.proxies[name_of(process)]

    def database_link(self, process: ServiceProcess) -> Proxy:
        return self.proxies[f"{name_of(process)} to postgres"]

    def wait_ready(self, *processes: ServiceProcess) -> None:
        for process in processes or self.mesh.processes:
            wait_for(f"{name_of(process)} to be ready", partial(is_ready, process))

    def start_agent(self, name: str, part: Part, **fields: Any) -> AgentProcess:
        fields.setdefault("address", self.door.address)
        role = Role(name, part, directory=str(self.directory), **fields)
        agent = self._agents.enter_context(AgentProcess(self.mesh, role))
        if part in ("worker", "endpoint"):
            self.providers.append(agent)
            self.supervisor.keep(agent)
        return agent

    def apply(self, document: dict[str, Any]) -> None:
        request = registry_pb2.ApplyRequest(documents=parse_documents(dumps(document), "chaos"))
        with channel_to(self.door.address) as channel:
            RegistryServiceStub(channel).Apply(request, metadata=self.admin, timeout=PATIENCE_S)

    def registered(self) -> set[str]:
        """The ids of the listed agents; none while no registry answers."""
        with channel_to(self.door.address) as channel:
            try:
                listed = RegistryServiceStub(channel).ListAgents(
                    registry_pb2.ListAgentsRequest(), metadata=self.admin, timeout=RPC_TIMEOUT_S
                )
            except grpc.RpcError:
                return set()
        return {agent.agent_id for agent in listed.agents if not agent.not_ready}

    def wait_registered(self) -> None:
        wanted = {agent.role.agent_id for agent in self.providers}
        wait_for("the agents to register", lambda: wanted <= self.registered())
