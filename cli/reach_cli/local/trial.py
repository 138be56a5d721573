"""A local mesh as one test sees it."""

from contextlib import ExitStack, suppress
from pathlib import Path

import grpc

from agent_reach_sdk import Agent
from agentreach.v1 import registry_pb2
from agentreach.v1.registry_pb2_grpc import RegistryServiceStub
from agentreach.wire.channels import CLIENT_OPTIONS, bearer
from agentreach.wire.errors import ReachError
from reach_cli.local.mesh import LocalMesh
from reach_model.files import load_documents, parse_documents


class TrialMesh:
    def __init__(self, mesh: LocalMesh, cleanup: ExitStack) -> None:
        self.address = mesh.address
        self.http_url = mesh.http_url
        self.admin_token = mesh.admin_token
        self._cleanup = cleanup
        channel = cleanup.enter_context(grpc.insecure_channel(mesh.address, CLIENT_OPTIONS))
        self._registry = RegistryServiceStub(channel)
        self._admin = bearer(mesh.admin_token)

    def serve(self, agent: Agent) -> Agent:
        """Connects and registers the agent, until the test ends."""
        self._connect(agent).register()
        return agent

    def caller(self, agent_id: str) -> Agent:
        """A connected agent that only calls."""
        return self._connect(Agent(agent_id=agent_id))

    def apply(self, documents: str | Path) -> None:
        """Takes YAML text, or the Path of a file or folder."""
        if isinstance(documents, Path):
            parsed = load_documents(documents)
        else:
            parsed = parse_documents(documents, "the documents")
        try:
            self._registry.Apply(registry_pb2.ApplyRequest(documents=parsed), metadata=self._admin)
        except grpc.RpcError as refusal:
            raise ReachError("INVALID_DOCUMENT", refusal.details() or "") from None
        for document in parsed:
            self._cleanup.callback(self._delete, document.kind, document.name)

    def _connect(self, agent: Agent) -> Agent:
        agent.connect(self.address, token=self.admin_token)
        self._cleanup.callback(agent.close, drain_timeout=0)
        return agent

    def _delete(self, kind: str, name: str) -> None:
        request = registry_pb2.DeleteDocumentRequest(kind=kind, name=name)
        with suppress(grpc.RpcError):  # The test may have deleted it, or applied it twice.
            self._registry.DeleteDocument(request, metadata=self._admin)
