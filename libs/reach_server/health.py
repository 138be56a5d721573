"""What is wrong with this process, told alike to `reach status` and to Prometheus."""

from collections.abc import Callable

from prometheus_client import Gauge

from agentreach.v1 import replica_pb2 as pb
from agentreach.v1.replica_pb2_grpc import ReplicaServiceStub
from agentreach.wire.channels import bearer
from agentreach.wire.errors import ReachError
from agentreach.wire.retry import is_outage
from agentreach.wire.status import reach_errors
from reach_model.identity import Caller
from reach_server.peers import Peers
from reach_server.rpc import current_token

PEER_TIMEOUT_S = 5.0

_PROBLEM = Gauge("reach_problem", "1 while the replica has this problem.", ["problem"])
_checks: dict[str, Callable[[], str | None]] = {}


def watch(name: str, check: Callable[[], str | None]) -> None:
    """`check` describes the problem while it lasts. It is called from any thread."""
    _checks[name] = check
    _PROBLEM.labels(name).set_function(lambda: bool(check()))


class ReplicaApi:
    def __init__(self, replica_id: str, not_ready: Callable[[], str | None]) -> None:
        self._replica_id = replica_id
        self._not_ready = not_ready
        self.peers: Peers | None = None  # set by a service that answers for the others

    async def check_replica(
        self, request: pb.CheckReplicaRequest, caller: Caller
    ) -> pb.CheckReplicaResponse:
        caller.require_role("check a replica", "admin", "auditor")
        if request.replica_id not in ("", self._replica_id):
            return await self._ask_peer(request.replica_id)
        if why := self._not_ready():
            return pb.CheckReplicaResponse(problems=[why])
        problems = filter(None, (check() for check in _checks.values()))
        return pb.CheckReplicaResponse(ready=True, problems=problems)

    async def _ask_peer(self, replica_id: str) -> pb.CheckReplicaResponse:
        if not (self.peers and (replica := self.peers.replicas.get(replica_id))):
            raise ReachError("NOT_FOUND", "that replica is not listed here")
        stub = ReplicaServiceStub(self.peers.channel(replica.address))
        try:
            with reach_errors():
                return await stub.CheckReplica(
                    pb.CheckReplicaRequest(),
                    metadata=bearer(current_token.get()),
                    timeout=PEER_TIMEOUT_S,
                )
        except ReachError as error:
            if not is_outage(error):
                raise
            message = f"it does not answer the registry ({error.message.rpartition(': ')[2]})"
            raise ReachError("UNAVAILABLE", message, retryable=True) from None
