"""`reach status`."""

import asyncio
from dataclasses import dataclass

import typer

from agentreach.v1 import registry_pb2, replica_pb2
from agentreach.wire.errors import ReachError
from reach_cli import options
from reach_cli.connection import Mesh, connect
from reach_cli.output import print_json, print_table
from reach_cli.terminal import Styled

WITHOUT = {
    "registry": "no registry is listed: agents cannot register and rules cannot change",
    "router": "no router is running: only recent callers and skills get through",
    "executor": "no executor is running: no task starts or moves on",
    "audit": "no audit service is running: records wait, and tasks are refused once too many do",
    "gateway": "no gateway is running: HTTP clients cannot connect",
}
_STYLES = {"ready": "green", "listed": "green", "degraded": "yellow"}


@dataclass(frozen=True)
class Health:
    service: str
    replica_id: str | None
    address: str | None
    state: str
    problems: list[str]


async def status(as_json: options.AsJson = False) -> None:
    """Needs admin or auditor. The exit status is 1 if anything is wrong."""
    async with connect() as mesh:
        (await mesh.caller()).require_role("see the mesh's status", "admin", "auditor")
        listed = (await mesh.ask(mesh.registry.Discover, registry_pb2.DiscoverRequest())).replicas
        checked = await asyncio.gather(*(_check(mesh, replica) for replica in listed))
    rows: list[Health] = []
    for service, effect in WITHOUT.items():
        replicas = [health for health in checked if health.service == service]
        rows += replicas or [Health(service, None, None, "missing", [effect])]
    healthy = not any(row.problems for row in rows)
    if as_json:
        print_json({"healthy": healthy, "replicas": rows})
    else:
        print_table(
            ("SERVICE", "ADDRESS", "STATE", "WHAT IS WRONG"),
            (
                (
                    row.service,
                    row.address or "",
                    Styled(row.state, _STYLES.get(row.state, "red")),
                    "; ".join(row.problems),
                )
                for row in rows
            ),
        )
    if not healthy:
        raise typer.Exit(1)


async def _check(mesh: Mesh, replica: registry_pb2.Replica) -> Health:
    who = (replica.service, replica.replica_id, replica.address)
    # It holds nothing that could go wrong but its stream to the registry, which lists it.
    if replica.service == "gateway":
        return Health(*who, "listed", [])
    request = replica_pb2.CheckReplicaRequest(replica_id=replica.replica_id)
    try:
        answer = await mesh.ask(mesh.replica.CheckReplica, request)
    except ReachError as error:
        return Health(*who, "unreachable", [error.message])
    state = "not_ready" if not answer.ready else "degraded" if answer.problems else "ready"
    return Health(*who, state, list(answer.problems))
